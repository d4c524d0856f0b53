"""Sends fresh patterns over the link between two devices, and compares what arrives."""

import contextlib
import os
import time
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
_PERIOD = 521  # words: a prime, so that a misplaced page shows


class Range:
    """Memory at both ends of a link, and on the host, where the patterns start and end."""

    def __init__(self, a: Device, b: Device) -> None:
        self._ends = a, b
        self._on_host = a.capabilities.host_accessible and b.capabilities.host_accessible
        self._size = 2 * MIB if self._on_host else 4 * MIB

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as undo:
            self._a, self._b = (self._allocate(end, undo) for end in self._ends)
            self._window = self._allocate(registry.device("cpu:0"), undo)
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
        seen, seconds = bytes_at(self._window.address, self._size).view(np.uint64), []
        for _ in range(_ROUNDS):
            motif = np.frombuffer(os.urandom(8 * _PERIOD), np.uint64)
            seen[seen.size % _PERIOD :].reshape(-1, _PERIOD)[:] = motif
            seen[:_PERIOD] = seen[_PERIOD : 2 * _PERIOD]
            _copy(self._window, source)
            start = time.perf_counter()
            _copy(source, target)
            seconds.append(time.perf_counter() - start)
            seen[:] = 0
            _copy(target, self._window)
            if (seen[-_PERIOD:] != motif).any() or (seen[_PERIOD:] != seen[:-_PERIOD]).any():
                return None
        return self._size / min(seconds) / 1e9

    def _allocate(self, device: Device, undo: contextlib.ExitStack) -> View:
        memory: Memory = device.backend.memory
        if not self._on_host:
            for end in self._ends:
                end.backend.open()
            memory = device.backend.pinned_memory or memory
        arena = memory.reserve(self._size)
        undo.callback(memory.discard, arena.address, self._size)
        memory.commit(arena.address, self._size)
        return _native.make_view(arena, device, _BYTE, arena.address, [self._size], [1], True, -1)


def _copy(source: View, target: View) -> None:
    ends = source.device.backend.open(), target.device.backend.open()
    if any(ends):
        _native.copy_now(*ends, target.address, source, 0, source.nbytes)
    else:
        _native.stream_copy(target.address, source.address, source.nbytes)
