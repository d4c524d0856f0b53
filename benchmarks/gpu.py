"""Copies on GPUs, against PyTorch: `python -m benchmarks.gpu`.

On the stand-in driver, or with a PyTorch that cannot use the GPU, each case runs once at a small
size. That checks the cases, and shows no speed.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

import peerlane as pl
from benchmarks.timing import GIB, HEADER, KIB, MIB, Row, against_fastest, race
from peerlane.integrations.torch import default_fabric, to

HAS_CUDA = torch.cuda.is_available()
IS_REAL = HAS_CUDA and "simulated" not in pl.device("cuda:0").name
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
        if pinned and HAS_CUDA:
            self.theirs = self.theirs.pin_memory()

    def holds(self, expected: np.ndarray) -> bool:
        return all(np.array_equal(each, expected) for each in (self.ours, self.theirs.cpu()))


def _torch_device(place: str) -> str:
    return place if HAS_CUDA and place.startswith("cuda") else "cpu"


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


def tensors(fabric: pl.Fabric, work: str, here: str, there: str) -> Iterator[Race]:
    """Both sides copy between PyTorch's own tensors."""
    for size, nbytes in (("1 GiB", NBYTES), ("4 KiB", 4 * KIB)):
        sent = torch.from_numpy(_random(nbytes))
        source = sent.to(_torch_device(here))
        ours, theirs = (torch.zeros_like(sent).to(_torch_device(there)) for _ in range(2))

        def schedule(source: torch.Tensor = source, target: torch.Tensor = ours) -> None:
            fabric.scheduler.schedule(source, target).result()

        def copy(source: torch.Tensor = source, target: torch.Tensor = theirs) -> None:
            target.copy_(source, non_blocking=True)
            _finish(here, there)

        shown = nbytes if nbytes > MIB else None
        yield Race(f"a {size} tensor {work}", schedule, "`copy_`", copy, shown, None)
        assert all(torch.equal(each.cpu(), sent) for each in (ours, theirs))


def model(fabric: pl.Fabric) -> Iterator[Race]:
    """Weights in a transformer's shapes go from pageable memory to new tensors."""
    layers, width = (24, 1024) if IS_REAL else (2, 64)
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    shapes += [shape[:1] for shape in shapes]
    weights = [torch.randn(shape).bfloat16() for shape in shapes * layers]
    device = _torch_device("cuda:0")

    def ours() -> list[torch.Tensor]:
        return to(weights, device)

    def theirs() -> list[torch.Tensor]:
        moved = [tensor.to(device, non_blocking=True) for tensor in weights]
        _finish("cuda:0")
        return moved

    nbytes = sum(tensor.nbytes for tensor in weights)
    yield Race("a model's tensors by `to`", ours, "`.to(device)` for each", theirs, nbytes, 1.5)
    assert all(map(torch.equal, (tensor.cpu() for tensor in ours()), weights))
    default_fabric().close()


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
    yield from tensors(fabric, "within a GPU", "cuda:0", "cuda:0")
    if len(fabric.devices) > 1:
        yield from direct(fabric, "between two GPUs", "cuda:0", "cuda:1")
        yield from tensors(fabric, "between two GPUs", "cuda:0", "cuda:1")
    for case in (pageable, model, blocks, allocate):
        yield from case(fabric)


def main() -> None:
    gpu = pl.device("cuda:0")
    with pl.Fabric() as fabric:
        if IS_REAL:
            print(f"Measured on {len(fabric.devices)} x {gpu.name}, PyTorch {torch.__version__}.")
            print("", *HEADER, sep="\n")
        else:
            print(
                f"{gpu.name}, PyTorch {torch.__version__}: checking the cases, small and untimed."
            )
        for each in races(fabric):
            if IS_REAL:
                print(each.measure(), flush=True)
            else:
                each.ours(), each.theirs()
                print(f"ran: {each.work}")


if __name__ == "__main__":
    main()
