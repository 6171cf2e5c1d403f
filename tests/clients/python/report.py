"""Submits numbered jobs for ever, and prints the outcome of each for the driver."""

import itertools
import time
from collections.abc import Callable


def run(
    submit: Callable[[int], object],
    rest: float = 0.05,
    timeouts: tuple[type[Exception], ...] = (),
) -> None:
    for job in itertools.count():
        try:
            submit(job)
        except timeouts:
            print(f"timeout {job}", flush=True)
        except Exception as error:  # noqa: BLE001 (the driver judges every kind)
            print(f"error {type(error).__name__} {str(error)!r}", flush=True)
        else:
            print(f"ok {job}", flush=True)
        time.sleep(rest)
