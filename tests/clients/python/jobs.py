"""A Celery worker or producer on default settings, with Redis as broker and backend."""

import sys

import redis
from celery import Celery
from report import run

port, role = int(sys.argv[1]), sys.argv[2]
url = f"redis://127.0.0.1:{port}"
app = Celery("jobs", broker=url, backend=url)
client = redis.Redis(host="127.0.0.1", port=port)


@app.task(name="record")
def record(job: int) -> None:
    client.rpush("done:celery", job)


if role == "worker":
    app.worker_main(["worker"])
else:
    run(record.delay)
