"""Copies on GPUs, against PyTorch: `python -m benchmarks.gpu`.

Without a PyTorch that can use the GPU, as on the stand-in driver, each case runs once at a small
size, with PyTorch on the host. That checks the cases, and shows no speed.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

import peerlane as pl
from benchmarks.timing import GIB, HEADER, KIB, MIB, Row, against_fastest, race

IS_REAL = torch.cuda.is_available()
NBYTES = GIB if IS_REAL else 8 * MIB
BLOCKS = 10_000 if IS_REAL else 100

Call = Callable[[], object]


class Race(NamedTuple):
    work: str
    ours: Call
    peer: str
    theirs: Call
    nbytes: int | None
    target: float | None

    def measure(self) -> Row:
        seconds = race({"ours": self.ours, self.peer: self.theirs}, rounds=7)
        ours = seconds.pop("ours")
        return against_fastest(self.work, ours, seconds, nbytes=self.nbytes, at_least=self.target)


class Pair:
    """The same bytes twice, each in the memory that its own library gives."""

    def __init__(self, fabric: pl.Fabric, contents: np.ndarray, place: str) -> None:
        pinned, on_gpu = place == "pinned", place.startswith("cuda")
        self.ours = fabric.buffers.create(contents, place if on_gpu else "cpu:0", pinned=pinned)
        self.theirs = torch.tensor(contents, device=_torch_device(place))
        if pinned and IS_REAL:
            self.theirs = self.theirs.pin_memory()

    def holds(self, expected: np.ndarray) -> bool:
        return all(np.array_equal(each, expected) for each in (self.ours, self.theirs.cpu()))


def _torch_device(place: str) -> str:
    return place if IS_REAL and place.startswith("cuda") else "cpu"


def _finish(*places: str) -> None:
    for device in {*map(_torch_device, places)} - {"cpu"}:
        torch.cuda.current_stream(device).synchronize()


def _random(nbytes: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1, 1 << 62, nbytes // 8)


def direct(fabric: pl.Fabric, work: str, here: str, there: str) -> Iterator[Race]:
    sent = _random(NBYTES)
    source, target = Pair(fabric, sent, here), Pair(fabric, np.zeros_like(sent), there)

    def ours() -> None:
        fabric.scheduler.schedule(source.ours, target.ours).result()

    def theirs() -> None:
        target.theirs.copy_(source.theirs, non_blocking=True)
        _finish(here, there)

    yield Race(f"1 GiB {work}", ours, "`copy_(non_blocking=True)`", theirs, NBYTES, 0.97)
    assert target.holds(sent)


def pageable(fabric: pl.Fabric) -> Iterator[Race]:
    """Both sides allocate their result."""
    sent = _random(NBYTES)
    tensor, there, create = (
        torch.from_numpy(sent),
        Pair(fabric, sent, "cuda:0"),
        fabric.buffers.create,
    )

    def to_device() -> None:
        tensor.to(_torch_device("cuda:0"))
        _finish("cuda:0")

    def up() -> pl.P2PBuffer:
        return create(sent, "cuda:0")

    def down() -> pl.P2PBuffer:
        return create(there.ours, "cpu:0").wait()

    yield Race("1 GiB from pageable memory", up, "`.to(device)`", to_device, NBYTES, 1.5)
    yield Race("1 GiB to pageable memory", down, "`.cpu()`", there.theirs.cpu, NBYTES, 1.5)
    yield Race("1 GiB by `.numpy()`", there.ours.numpy, "`.cpu()`", there.theirs.cpu, NBYTES, None)
    assert all(np.array_equal(copy(), sent) for copy in (up, down))


def blocks(fabric: pl.Fabric) -> Iterator[Race]:
    """Half of the blocks of a pinned cache go to random places in one on the GPU."""
    sent = _random(2 * BLOCKS * 32 * KIB).reshape(2 * BLOCKS, -1)
    expected, rng = np.zeros_like(sent), np.random.default_rng(1)
    source, target = Pair(fabric, sent, "pinned"), Pair(fabric, expected, "cuda:0")
    taken, placed = (rng.permutation(2 * BLOCKS)[:BLOCKS] for _ in range(2))
    rows = [(source.theirs[i], target.theirs[j]) for i, j in zip(taken, placed, strict=True)]

    def ours() -> None:
        fabric.scheduler.schedule_blocks(source.ours, target.ours, taken, placed).result()

    def loop() -> None:
        for row, place in rows:
            place.copy_(row, non_blocking=True)
        _finish("cuda:0")

    work = "10,000 scattered 32 KiB blocks, host to device"
    yield Race(work, ours, "a loop of `copy_`", loop, sent.nbytes // 2, 3)
    expected[placed] = sent[taken]
    assert target.holds(expected)


def allocate(fabric: pl.Fabric) -> Iterator[Race]:
    pool, device = fabric.pool("cuda:0"), torch.device(_torch_device("cuda:0"))

    def theirs() -> None:
        torch.empty(MIB, dtype=torch.uint8, device=device)

    yield Race(
        "allocate and free 1 MiB", lambda: pool.allocate(MIB), "`torch.empty`", theirs, None, 1
    )


def races(fabric: pl.Fabric) -> Iterator[Race]:
    yield from direct(fabric, "from pinned memory", "pinned", "cuda:0")
    yield from direct(fabric, "to pinned memory", "cuda:0", "pinned")
    yield from direct(fabric, "within a GPU", "cuda:0", "cuda:0")
    if len(fabric.devices) > 1:
        yield from direct(fabric, "between two GPUs", "cuda:0", "cuda:1")
    for case in (pageable, blocks, allocate):
        yield from case(fabric)


def main() -> None:
    gpu = pl.device("cuda:0")
    with pl.Fabric() as fabric:
        if IS_REAL:
            print(f"Measured on {len(fabric.devices)} x {gpu.name}, PyTorch {torch.__version__}.")
            print("", *HEADER, sep="\n")
        else:
            print(f"This PyTorch cannot use {gpu.name}: checking the cases, small and untimed.")
        for each in races(fabric):
            if IS_REAL:
                print(each.measure(), flush=True)
            else:
                each.ours(), each.theirs()
                print(f"ran: {each.work}")


if __name__ == "__main__":
    main()
