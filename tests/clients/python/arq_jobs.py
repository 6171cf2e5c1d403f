"""An arq worker or producer on default settings.

`enqueue_job` is a WATCH and a transaction. It takes a null EXEC for "already queued",
and returns None.
"""

import asyncio
import sys

from arq import Worker, create_pool
from arq.connections import RedisSettings
from report import run

settings = RedisSettings(host="127.0.0.1", port=int(sys.argv[1]))
loop = asyncio.new_event_loop()
asyncio.set_event_loop(loop)


async def record(context: dict, job: int) -> None:
    await context["redis"].rpush("done:arq", job)


def submit(job: int) -> None:
    if loop.run_until_complete(queue.enqueue_job("record", job)) is None:
        raise RuntimeError(f"job {job} was dropped")


if sys.argv[2] == "worker":
    Worker([record], redis_settings=settings).run()
else:
    queue = loop.run_until_complete(create_pool(settings))
    run(submit, rest=0.015)
