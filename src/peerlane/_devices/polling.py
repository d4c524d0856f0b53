"""Waits for a GPU by polling, since Ctrl-C would not interrupt the driver's own waits."""

import math
import time
from collections.abc import Callable


def poll(ready: Callable[[], bool], seconds: float = math.inf) -> bool:
    """Returns True as soon as `ready` does, and False after `seconds`."""
    start = time.monotonic()
    while not ready():
        waited = time.monotonic() - start
        if waited >= seconds:
            return False
        time.sleep(min(waited / 16, 1e-3))
    return True
