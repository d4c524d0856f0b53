"""Publishes a model's tensors, and has another process pull them into its own."""

import multiprocessing
import signal
import statistics
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peerlane._cli.placing import bytes_of, give_back, place
from peerlane._devices import registry
from peerlane._devices.device import Device
from peerlane._fabric import Fabric
from peerlane._queues.queue import P2PMessageQueue
from peerlane._versions.ranks import PublisherHandle

_NAME = "weight update to another process"
_WARM_UP, _ROUNDS = 2, 3
_PATIENCE_SECONDS = 120


def measure(fabric: Fabric, tensors: list[NDArray[Any]]) -> Iterator[tuple[str, float, bool]]:
    """Yields each way's name, its GB/s for `update` and `pull`, and whether every byte arrived."""
    yield _NAME, *_measure(fabric, tensors, tensors, None)
    first, last = fabric.devices[0], fabric.devices[-1]
    if not first.capabilities.host_accessible:
        published = place(fabric, tensors, first)
        yield f"{_NAME}, {first} -> {last}", *_measure(fabric, tensors, published, last)
        give_back(fabric)


def _measure(
    fabric: Fabric, tensors: list[NDArray[Any]], published: list[Any], gpu: Device | None
) -> tuple[float, bool]:
    with (
        fabric.coherence.publish(published, delta=False) as publisher,
        fabric.queues.create_queue("cpu:0", "cpu:0") as replies,
    ):
        kinds = [(tensor.shape, tensor.dtype) for tensor in tensors]
        process = multiprocessing.get_context("spawn").Process(
            target=_follow, args=(publisher.handle, kinds, gpu and gpu.id, replies), daemon=True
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


def _follow(
    handle: PublisherHandle, kinds: list[Any], gpu: str | None, replies: P2PMessageQueue
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    fabric, zeros = Fabric(["cpu:0"]), [np.zeros(shape, dtype) for shape, dtype in kinds]
    model = place(fabric, zeros, registry.device(gpu)) if gpu else zeros
    subscriber = fabric.coherence.subscribe(handle, model)
    for _ in range(1 + _WARM_UP + _ROUNDS):
        replies.put(subscriber.pull(_PATIENCE_SECONDS))
    replies.put(_checksums(model))


def _checksums(tensors: Sequence[Any]) -> list[int]:
    return [zlib.crc32(bytes_of(tensor).data) for tensor in tensors]
