"""Submits numbered jobs for ever, and prints the outcome of each for the driver."""

import itertools
import time
from collections.abc import Callable


def run(submit: Callable[[int], object]) -> None:
    for job in itertools.count():
        try:
            submit(job)
        except Exception as error:  # noqa: BLE001 (the driver judges every kind)
            print(f"error {error!r}", flush=True)
        else:
            print(f"ok {job}", flush=True)
        time.sleep(0.05)
