"""Moves scattered blocks of a KV cache from a device to the host, on to a file, and back."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from peerlane._arguments import KIB
from peerlane._cli import racing
from peerlane._cli.placing import bytes_of, give_back, place, pytorch_for
from peerlane._cli.racing import OURS, Figure, RivalError
from peerlane._devices.device import Device
from peerlane._errors import PeerlaneError
from peerlane._fabric import Fabric

LAYERS, BLOCK_BYTES = 16, 32 * KIB

_FEWEST, _MOST = 4, 128  # blocks that move in each layer
_ROUNDS = 5

Ways: TypeAlias = dict[str, Callable[[], object]]


@dataclass(frozen=True)
class _Cache:
    name: str
    layers: list[Any]
    """An array for each layer, with a row for each block."""
    blocks: NDArray[np.int64]
    """The rows that are moved."""
    fd: int | None = None
    """The file that holds the layers, one after another."""


def count_for(nbytes: int) -> int:
    """The blocks to move in each layer. They are half of a cache of up to `nbytes`."""
    return min(max(nbytes // (2 * LAYERS * BLOCK_BYTES), _FEWEST), _MOST)


def directory() -> str:
    """Where pools keep their temporary files. `/tmp` is often memory."""
    return os.environ.get("TMPDIR") or ("/var/tmp" if os.access("/var/tmp", os.W_OK) else "/tmp")


def measure(fabric: Fabric, count: int, notes: list[str]) -> list[Figure]:
    """Returns a figure for each direction. If there can be no file, `notes` gets the reason."""
    first = fabric.devices[0]
    device = fabric.devices[-1] if first.capabilities.host_accessible else first
    figures = _measure(fabric, device, count, notes)
    give_back(fabric)
    return figures


def _measure(fabric: Fabric, device: Device, count: int, notes: list[str]) -> list[Figure]:
    on_gpu, shape = not device.capabilities.host_accessible, (LAYERS, 2 * count, BLOCK_BYTES)
    rng = np.random.default_rng(0)
    words = rng.bit_generator.random_raw(LAYERS * count * BLOCK_BYTES // 8)
    contents = words.view(np.uint8).reshape(LAYERS, count, BLOCK_BYTES)
    zeros = list(np.zeros(shape, np.uint8))

    def cache(name: str, layers: list[Any], fd: int | None = None) -> _Cache:
        return _Cache(name, layers, rng.permutation(2 * count)[:count], fd)

    live = cache(device.id, place(fabric, zeros, device))
    host = cache("host", [fabric.buffers.create(each, "cpu:0", pinned=on_gpu) for each in zeros])
    for layer, blocks in zip(live.layers, contents, strict=True):
        fabric.scheduler.schedule_blocks(blocks, layer, range(count), live.blocks).result()
    torch = pytorch_for(device)
    on_device = functools.partial(_torch_ways, torch) if torch else None if on_gpu else _numpy_ways
    legs = [(live, host, on_device), (host, live, on_device)]
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.TemporaryFile(dir=directory()))  # it has no name
            fd, nbytes = file.fileno(), 2 * contents.nbytes
            os.posix_fallocate(fd, 0, nbytes)  # or a full disk would kill NumPy with SIGBUS
            mapped = fabric.pool("cpu:0").allocate_memory_mapped(nbytes, f"/proc/self/fd/{fd}")
        except (OSError, PeerlaneError) as error:
            cause = getattr(error, "strerror", None) or error
            notes.append(
                f"The disk was not measured: no file can be written in {directory()} ({cause}). "
                "Set TMPDIR to another directory."
            )
        else:
            whole = stack.enter_context(mapped).reshape(shape)
            disk = cache("disk", [whole[layer] for layer in range(LAYERS)], fd)
            legs[1:1] = (host, disk, _numpy_ways), (disk, host, _numpy_ways)
        return [
            _race(fabric, source, target, rivals(source, target) if rivals else {}, contents)
            for source, target, rivals in legs
        ]


def _race(
    fabric: Fabric, source: _Cache, target: _Cache, rivals: Ways, contents: NDArray[np.uint8]
) -> Figure:
    """All ways use the same arrays. Each one's warm-up fills a zeroed target, and is checked."""
    scheduler, blank = fabric.scheduler, np.zeros(target.layers[0].shape, np.uint8)
    expected, checked = blank.copy(), set()
    verdicts: list[bool] = []
    notes: list[str] = []

    def ours() -> None:
        scheduler.schedule_blocks(
            source.layers, target.layers, source.blocks, target.blocks
        ).result()

    def check() -> None:
        for layer, blocks in zip(target.layers, contents, strict=True):
            expected[target.blocks] = blocks
            found, wanted = (bytes_of(each).view(np.uint64) for each in (layer, expected))
            verdicts.append(np.array_equal(found, wanted))

    def run(name: str, way: Callable[[], object]) -> float:
        if name in checked:
            return racing.timed(way)
        checked.add(name)
        scheduler.schedule_many([blank] * LAYERS, target.layers).result()
        way()
        check()
        return 0

    ways = {name: functools.partial(run, name, way) for name, way in {OURS: ours, **rivals}.items()}
    seconds = racing.race(ways, notes, warm_up=1, rounds=_ROUNDS)
    check()
    name, rates = f"{source.name} -> {target.name}", racing.gb_per_s(contents.nbytes, seconds)
    return Figure(name, "GB/s", rates, all(verdicts), tuple(notes))


def _rows(cache: _Cache, layers: list[Any]) -> list[Any]:
    """The rivals get a view of each block ready-made."""
    return [layer[block] for layer in layers for block in cache.blocks.tolist()]


def _numpy_ways(source: _Cache, target: _Cache) -> Ways:
    """NumPy reaches a file through its mapping, as with `numpy.memmap`."""
    sources, targets = ([np.asarray(layer) for layer in end.layers] for end in (source, target))
    taken, placed = _rows(source, sources), _rows(target, targets)
    packed = sources[0][source.blocks]

    def indexing() -> None:
        for here, there in zip(sources, targets, strict=True):
            there[target.blocks] = np.take(here, source.blocks, 0, packed, "clip")

    def loop() -> None:
        for block, row in zip(taken, placed, strict=True):
            row[...] = block

    if source.fd is None and target.fd is None:
        return {"NumPy indexing": indexing, "NumPy loop": loop}
    disk, call, rows = (
        (source, os.preadv, placed) if target.fd is None else (target, os.pwritev, taken)
    )
    starts = np.arange(LAYERS)[:, None] * len(sources[0]) + disk.blocks
    calls: list[Any] = [
        (disk.fd, [row], int(at) * BLOCK_BYTES) for row, at in zip(rows, starts.flat, strict=True)
    ]

    def system_calls() -> None:
        for arguments in calls:
            call(*arguments)

    return {
        "memmap indexing": indexing,
        "memmap loop": loop,
        f"os.{call.__name__} loop": system_calls,
    }


def _torch_ways(torch: Any, source: _Cache, target: _Cache) -> Ways:
    """PyTorch gets its indices and its pinned buffers ready-made."""
    sources, targets = (
        [each if torch.is_tensor(each) else torch.from_numpy(each.numpy()) for each in end.layers]
        for end in (source, target)
    )
    pairs = list(zip(_rows(source, sources), _rows(target, targets), strict=True))
    gpu = next((end[0].device for end in (sources, targets) if end[0].is_cuda), None)
    taken, placed = (
        torch.from_numpy(end.blocks).to(layers[0].device)
        for end, layers in ((source, sources), (target, targets))
    )
    shape = LAYERS, len(taken), BLOCK_BYTES // 8
    gathered, arrived = (
        torch.empty(shape, dtype=torch.int64, device=t.device, pin_memory=bool(gpu) and t.is_cpu)
        for t in (taken, placed)
    )
    # Its indexing kernels work by the element, so they are fastest with the widest.
    wide = [[layer.view(torch.int64) for layer in end] for end in (sources, targets)]

    def finish() -> None:
        if gpu:
            torch.cuda.current_stream(gpu).synchronize()

    def loop() -> None:
        for block, row in pairs:
            row.copy_(block, non_blocking=True)
        finish()

    def indexing() -> None:
        try:
            for layer, packed, landed in zip(wide[0], gathered, arrived, strict=True):
                torch.index_select(layer, 0, taken, out=packed)
                landed.copy_(packed, non_blocking=True)
            if arrived.is_cpu:
                finish()
            for layer, landed in zip(wide[1], arrived, strict=True):
                layer.index_copy_(0, placed, landed)
            finish()
        except RuntimeError as error:  # as when the build has no kernels for this GPU
            cause = str(error).partition("\n")[0]
            raise RivalError(f"PyTorch's indexing was not measured: it failed ({cause}).") from None

    return {"PyTorch indexing": indexing, "PyTorch copy_ loop": loop}
