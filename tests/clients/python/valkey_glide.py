"""valkey-glide on its default settings, which give a request 250 ms."""

import asyncio
import sys

import glide
from report import run

address = glide.NodeAddress("127.0.0.1", int(sys.argv[1]))
loop = asyncio.new_event_loop()
client = loop.run_until_complete(
    glide.GlideClient.create(glide.GlideClientConfiguration([address]))
)


def submit(job: int) -> None:
    loop.run_until_complete(client.rpush("done:valkey-glide", [str(job)]))


# With a short rest, some request waits for nearly all of a pause.
run(submit, rest=0.005, timeouts=(glide.TimeoutError,))
