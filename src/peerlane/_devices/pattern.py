"""Sends fresh patterns over the link between two devices, and compares what arrives."""

import contextlib
import os
import time
from collections.abc import Sequence
from typing import Self

import numpy as np

from peerlane import _native
from peerlane._arguments import MIB
from peerlane._devices import registry
from peerlane._devices.device import Device, Memory
from peerlane._devices.mapping import bytes_at
from peerlane._native import View

_BYTE = np.dtype(np.uint8)
_ROUNDS = 3  # some links lose only their first copy, and some only later ones
_ROW_BYTES = 8 * 4099  # a prime number of words, so that a misplaced page shows


class Range:
    """Memory at both ends of a link, and on the host, where the patterns start and end."""

    def __init__(self, a: Device, b: Device) -> None:
        self._ends = a, b
        self._on_host = a.capabilities.host_accessible and b.capabilities.host_accessible
        self._size = 2 * MIB if self._on_host else 4 * MIB

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as undo:
            self._a, self._b, self._window = (
                allocate(device, self._size, undo, self._ends)
                for device in (*self._ends, registry.device("cpu:0"))
            )
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()
        del self._a, self._b, self._window

    def rates(self) -> list[float | None]:
        """GB/s from the first device to the second, and back. `None` where bytes were damaged."""
        there = self._rate(self._a, self._b)
        return [there, there if self._a.device == self._b.device else self._rate(self._b, self._a)]

    def _rate(self, source: View, target: View) -> float | None:
        count, seconds = self._size // _ROW_BYTES, []
        seen = bytes_at(self._window.address, count * _ROW_BYTES).view(np.uint64).reshape(count, -1)
        rows = _row_orders(source, count)
        for sent in [rows[0]] * _ROUNDS + ([] if self._on_host else rows[1:]):
            seen[:] = motif = np.frombuffer(os.urandom(_ROW_BYTES), np.uint64)
            _copy(self._window, source)
            start = time.perf_counter()
            _copy(sent, target)
            seconds.append(time.perf_counter() - start)
            seen[:] = 0
            _copy(target, self._window)
            if (seen[: sent.shape[0]] != motif).any():
                return None
        return seen.nbytes / min(seconds[:_ROUNDS]) / 1e9


def allocate(device: Device, size: int, undo: contextlib.ExitStack, ends: Sequence[Device]) -> View:
    """Allocates bytes until `undo` closes. If a GPU is among `ends`, the host's are pinned."""
    memory: Memory = device.backend.memory
    if not all(end.capabilities.host_accessible for end in ends):
        for end in ends:
            end.backend.open()
        memory = device.backend.pinned_memory or memory
    arena = memory.reserve(size)
    undo.callback(lambda: memory.discard(arena.address, size))  # which keeps it mapped
    memory.commit(arena.address, size)
    return _native.make_view(arena, device, _BYTE, arena.address, [size], [1], True, -1)


def _row_orders(memory: View, count: int) -> list[View]:
    """One for each of the driver's calls that transfers use: plain, pitched and batched."""
    last = (count - 1) * _ROW_BYTES
    return [
        memory.derive(_BYTE, offset, [rows, _ROW_BYTES], [step * _ROW_BYTES, 1])
        for offset, rows, step in ((0, count, 1), (0, count // 2, 2), (last, count, -1))
    ]


def _copy(source: View, target: View) -> None:
    ends = source.device.backend.open(), target.device.backend.open()
    if any(ends):
        _native.copy_now(*ends, target.address, source, 0, source.nbytes)
    else:
        _native.stream_copy(target.address, source.address, source.nbytes)
