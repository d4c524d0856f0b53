"""Publishes a model's tensors, and has another process pull them into its own."""

import multiprocessing
import signal
import statistics
import time
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peerlane._fabric import Fabric
from peerlane._queues.queue import P2PMessageQueue
from peerlane._versions.board import PublisherHandle

NAME = "weight update to another process"
_WARM_UP, _ROUNDS = 2, 3
_PATIENCE_SECONDS = 120


def measure(fabric: Fabric, tensors: Sequence[NDArray[Any]]) -> tuple[float, bool]:
    """The GB/s of an `update` and its `pull`, and whether the follower has every byte."""
    with (
        fabric.coherence.publish(list(tensors), delta=False) as publisher,
        fabric.queues.create_queue("cpu:0", "cpu:0") as replies,
    ):
        kinds = [(tensor.shape, tensor.dtype) for tensor in tensors]
        process = multiprocessing.get_context("spawn").Process(
            target=_follow, args=(publisher.handle, kinds, replies), daemon=True
        )
        process.start()
        try:
            replies.get(timeout=_PATIENCE_SECONDS)
            seconds = []
            for _ in range(_WARM_UP + _ROUNDS):
                start = time.perf_counter()
                publisher.update()
                replies.get(timeout=_PATIENCE_SECONDS)
                seconds.append(time.perf_counter() - start)
            intact = replies.get(timeout=_PATIENCE_SECONDS) == _checksums(tensors)
        finally:
            process.kill()
            process.join()
        return publisher.statistics().bytes / statistics.median(seconds[_WARM_UP:]) / 1e9, intact


def _follow(handle: PublisherHandle, kinds: list[Any], replies: P2PMessageQueue) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    model = [np.zeros(shape, dtype) for shape, dtype in kinds]
    subscriber = Fabric(["cpu:0"]).coherence.subscribe(handle, model)
    for _ in range(1 + _WARM_UP + _ROUNDS):
        replies.put(subscriber.pull(_PATIENCE_SECONDS))
    replies.put(_checksums(model))


def _checksums(tensors: Sequence[NDArray[Any]]) -> list[int]:
    return [zlib.crc32(tensor.reshape(-1).view(np.uint8).data) for tensor in tensors]
