"""Structured messages in one process, against pickling them, and what idle receivers cost."""

import multiprocessing
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import peerlane as pl
from benchmarks.peers import STEP
from benchmarks.timing import Row, against_fastest, duration, in_turns, race


def _passing(queue: Any, message: Any) -> Callable[[], object]:
    return lambda: (queue.put(message), queue.get())


def structured(fabric: pl.Fabric) -> Iterator[Row]:
    queues = {"": fabric.queues.create_queue("cpu:0", "cpu:1"), ", by `pl.Queue`": pl.Queue()}
    arrays = [np.ones(64, np.float32) for _ in range(100)]
    for name, message, at_least in ("a step", STEP, 3), ("100 arrays of 256 bytes", arrays, 4):
        calls = {way: _passing(queue, message) for way, queue in queues.items()}
        seconds = race(calls | {"pickle": lambda m=message: pickle.loads(pickle.dumps(m, 5))})
        for way in queues:
            work, peer = f"`put` and `get` of {name}{way}", {"pickling alone": seconds["pickle"]}
            yield against_fastest(work, seconds[way], peer, at_least=at_least)
    tensors = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in STEP.items()}
    ours, plain = race({n: _passing(queues[""], m) for n, m in enumerate((tensors, STEP))}).values()
    work = "`put` and `get` of a step of tensors"
    yield Row(work, duration(ours), "of NumPy arrays", duration(plain), ours / plain, at_most=2.5)


def idle_receivers(fabric: pl.Fabric) -> Iterator[Row]:
    def cpu_seconds(queue: Any, receivers: int = 128, messages: int = 300) -> float:
        threads = [
            threading.Thread(target=lambda: list(iter(queue.get, None))) for _ in range(receivers)
        ]
        for thread in threads:
            thread.start()
        time.sleep(0.3)
        start = time.process_time()
        for _ in range(messages):
            queue.put(1)
            time.sleep(0.002)
        spent = time.process_time() - start
        for _ in threads:
            queue.put(None)
        for thread in threads:
            thread.join()
        return spent / messages

    kinds = pl.Queue, multiprocessing.Queue
    timers = {kind: lambda kind=kind: cpu_seconds(kind()) for kind in kinds}
    ours, theirs = in_turns(timers, 5, warm_ups=0).values()
    work, peer = "processor time of a message to 128 idle receivers", "`multiprocessing.Queue`"
    yield Row(work, duration(ours), peer, duration(theirs), ours / theirs, at_most=1)
