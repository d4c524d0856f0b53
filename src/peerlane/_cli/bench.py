"""Moves a model's tensors to every device and back, timing each way and checking every byte."""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from peerlane._arguments import GIB
from peerlane._cli.placing import bytes_of, give_back, place
from peerlane._cli.weights import Tensor
from peerlane._devices import system
from peerlane._devices.device import Device
from peerlane._fabric import Fabric

ROUNDS = 3

_NUMPY_NEW = "numpy copy"
_NUMPY_EXISTING = "numpy copyto"

Arrays: TypeAlias = list[NDArray[Any]]


@dataclass(frozen=True)
class Rate:
    name: str
    gb_per_s: float
    peer: str | None
    """The name of the rate at which NumPy does the same work, if it can."""

    @property
    def is_numpys(self) -> bool:
        return self.name in (_NUMPY_NEW, _NUMPY_EXISTING)


class Bench:
    def __init__(self, fabric: Fabric, tensors: list[Tensor]) -> None:
        self._fabric, self._tensors = fabric, tensors
        self.nbytes = sum(tensor.nbytes for tensor in tensors)
        self.steps = self.nbytes * (ROUNDS + 1) * len(fabric.devices)
        self._on_host = all(device.capabilities.host_accessible for device in fabric.devices)
        self.damaged: list[str] = []
        """The tensors that came back changed, and from where."""
        self._seconds: dict[tuple[str, str | None], dict[int, float]] = {}

    def first_batch(self) -> Arrays:
        return [tensor.load() for tensor in next(iter(self._batches()))]

    def run(self, advance: Callable[[int], None]) -> list[Rate]:
        """Runs the benchmark, and tells `advance` of its progress while nothing is being timed."""
        for batch in self._batches():
            originals = [tensor.load() for tensor in batch]
            returned = [array.copy() for array in originals]
            for device in self._fabric.devices:
                for turn in range(ROUNDS + 1):  # the first one warms the pools
                    self._numpy(originals, returned, device, turn)
                    self._round_trip(batch, originals, returned, device, turn)
                    advance(sum(tensor.nbytes for tensor in batch))
                give_back(self._fabric)
        return [
            Rate(
                name,
                self.nbytes / statistics.median(seconds.values()) / 1e9,
                peer if self._on_host else None,
            )
            for (name, peer), seconds in sorted(self._seconds.items(), key=_row_order)
        ]

    def _batches(self) -> Iterator[list[Tensor]]:
        """A model need not fit in memory: four copies of one batch are alive at a time."""
        sizes = [device.capabilities.memory_bytes for device in self._fabric.devices]
        most = min(GIB, min(system.memory_headroom()[0], *sizes) // 8)
        batch: list[Tensor] = []
        nbytes = 0
        for tensor in self._tensors:
            if batch and nbytes + tensor.nbytes > most:
                yield batch
                batch, nbytes = [], 0
            batch.append(tensor)
            nbytes += tensor.nbytes
        yield batch

    def _numpy(self, originals: Arrays, returned: Arrays, device: Device, turn: int) -> None:
        if device != self._fabric.devices[0] or not turn or not self._on_host:
            return
        with self._timed(_NUMPY_NEW, None, turn):
            copies = [array.copy() for array in originals]
        with self._timed(_NUMPY_EXISTING, None, turn):
            for target, source in zip(returned, copies, strict=True):
                np.copyto(target, source)

    def _round_trip(
        self, batch: list[Tensor], originals: Arrays, returned: Arrays, device: Device, turn: int
    ) -> None:
        """Host to `device`, on to the next device and from there back to the host."""
        fabric, scheduler, devices = self._fabric, self._fabric.scheduler, self._fabric.devices
        onward = devices[(devices.index(device) + 1) % len(devices)]
        for ends in (("cpu:0", device), (device, onward), (onward, "cpu:0")):
            fabric.buffers.connect(*ends)
        for target, source in zip(returned, originals, strict=True):
            np.invert(bytes_of(source), out=bytes_of(target))  # so a byte that is not copied shows
        with self._timed(f"host -> {device}" + ("" if turn else ", cold pool"), _NUMPY_NEW, turn):
            there = place(fabric, originals, device)
        beyond = place(fabric, returned, onward)
        with self._timed(f"{device} -> {onward}", _NUMPY_EXISTING, turn, counts=turn > 0):
            for transfer in list(map(scheduler.schedule, there, beyond)):
                transfer.result()
        for transfer in list(map(scheduler.schedule, returned, there)):  # nor stays in the pool
            transfer.result()
        with self._timed(f"{onward} -> host", _NUMPY_EXISTING, turn, counts=turn > 0):
            for transfer in list(map(scheduler.schedule, beyond, returned)):
                transfer.result()
        self.damaged += [
            f"{tensor.name} (by way of {device} and {onward})"
            for tensor, sent, back in zip(batch, originals, returned, strict=True)
            if not np.array_equal(bytes_of(sent), bytes_of(back))
        ]

    @contextlib.contextmanager
    def _timed(
        self, name: str, peer: str | None, turn: int, *, counts: bool = True
    ) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if counts:
            elapsed = time.perf_counter() - start
            self._seconds.setdefault((name, peer), defaultdict(float))[turn] += elapsed


def _row_order(row: tuple[tuple[str, str | None], object]) -> tuple[bool, bool]:
    """Each of NumPy's rates, followed by those that are compared with it."""
    (name, peer), _ = row
    return (peer or name) == _NUMPY_EXISTING, peer is not None
