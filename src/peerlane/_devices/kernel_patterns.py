"""Copies patterns with each kernel and with the driver's copy calls, and compares the results."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from peerlane import _native
from peerlane._arguments import KIB, MIB
from peerlane._devices import pattern, registry
from peerlane._devices.cuda import gpus, kernels
from peerlane._devices.cuda.kernels import KernelName
from peerlane._devices.device import Device
from peerlane._devices.mapping import bytes_at
from peerlane._errors import DeviceError
from peerlane._native import Kernel, View

_BYTE = np.dtype(np.uint8)
_ALLOCATED, _COMPARED = 2 * MIB, 128 * KIB  # a GPU's smallest allocation, and the part in use
_BLOCKS = 2  # so few that each thread goes round its loop several times


class _Rows(NamedTuple):
    """Where an array of bytes lies."""

    offset: int
    shape: list[int]
    strides: list[int]

    def within(self, memory: View) -> View:
        return memory.derive(_BYTE, self.offset, self.shape, self.strides)


class Trial:
    """Holds what the trial of one link needs, until `undo` closes."""

    def __init__(self, a: Device, b: Device, undo: contextlib.ExitStack) -> None:
        host = registry.device("cpu:0")
        self._a, self._b, self._window, tables = (
            pattern.allocate(device, _ALLOCATED, undo, (a, b)).derive(_BYTE, 0, [size], [1])
            for device, size in ((a, _COMPARED), (b, _COMPARED), (host, _COMPARED), (host, MIB))
        )
        self._tables = _native.Tables(tables)
        # The driver compiles the PTX here, which the time limit of the copies need not cover.
        self._functions = {
            (end, name): kernels.functions(gpus.backend_of(end)).result()[name]
            for end in (a, b)
            if end.kind == "cuda"
            for name in KernelName
        }

    def fault(self) -> str | None:
        """Tries both kernels in both directions. Returns what went wrong, if anything."""
        for name in KernelName:
            try:
                if not (
                    self._agrees(name, self._a, self._b) and self._agrees(name, self._b, self._a)
                ):
                    return f"the kernel {name} gave other bytes than the driver's copy calls"
            except DeviceError as error:  # its remedy is meant for the user's own process
                return f"the kernel {name} failed: {str(error).partition(': ')[0]}"
        return None

    def _agrees(self, name: KernelName, source: View, target: View) -> bool:
        worker = source.device if source.device.kind == "cuda" else target.device
        tables = self._tables if name is KernelName.RUNS else None
        kernel = Kernel(self._functions[worker, name], _BLOCKS, tables)
        sent, background = (np.frombuffer(os.urandom(_COMPARED), _BYTE) for _ in range(2))
        self._write(source, sent)
        for taken, placed in _cases():
            results = []
            for method in (None, kernel):
                self._write(target, background)
                _copy(taken.within(source), placed.within(target), method)
                results.append(self._read(target))
            if not np.array_equal(results[0], results[1]):
                return False
        return True

    def _write(self, memory: View, contents: NDArray[np.uint8]) -> None:
        bytes_at(self._window.address, _COMPARED)[:] = contents
        _copy(self._window, memory)

    def _read(self, memory: View) -> NDArray[np.uint8]:
        _copy(memory, self._window)
        return bytes_at(self._window.address, _COMPARED).copy()


def _cases() -> Iterator[tuple[_Rows, _Rows]]:
    """Yields sources and targets that between them need each width of access at each end."""
    for width in (1, 2, 4, 8, 16):
        transposed = _Rows(width, [24, 32, width], [width, 40 * width, 1])
        dense = _Rows(48, [24 * 32 * width], [1])
        yield from ((transposed, dense), (dense, transposed))
    yield _Rows(0, [81, 1040], [1280, 1]), _Rows(80 * 1056, [81, 1040], [-1056, 1])
    for shift in (16, 8, 1):  # between the ends, whose runs start and stop out of line
        yield _Rows(3, [5, 9001], [9216, 1]), _Rows(3 + shift, [5, 9001], [9120, 1])


def _copy(source: View, target: View, kernel: Kernel | None = None) -> None:
    ends = source.device.backend.open(), target.device.backend.open()
    if any(ends):
        _native.copy_view_now(*ends, target, source, kernel)
    else:
        _native.stream_copy(target.address, source.address, source.nbytes)
