"""redis-py on its default settings: plain commands, and a script inside MULTI."""

import sys

import redis
from report import run

client = redis.Redis(host="127.0.0.1", port=int(sys.argv[1]))
push = client.register_script("return redis.call('RPUSH', KEYS[1], ARGV[1])")
DONE = "done:redis-py"


def submit(job: int) -> None:
    if job % 2:
        client.rpush(DONE, job)
    else:
        with client.pipeline() as transaction:
            push(keys=[DONE], args=[job], client=transaction)
            transaction.execute()
    client.llen(DONE)


run(submit)
