"""Copies on GPUs, against PyTorch: `python -m benchmarks.gpu`.

On the stand-in driver, or with a PyTorch that cannot use the GPU, each case runs once at a small
size. That checks the cases, and shows no speed.
"""

import itertools
import os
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
BLOCKS, SIDE = (10_000, 4096) if IS_REAL else (100, 256)

Call = Callable[[], object]


class Race(NamedTuple):
    work: str
    ours: Call
    peer: str
    theirs: Call
    nbytes: int | None
    target: float | None
    rivals: tuple[tuple[str, Call], ...] = ()
    """Further ways of the peer's. The fastest counts."""

    def measure(self) -> Row:
        seconds = race({"ours": self.ours, self.peer: self.theirs, **dict(self.rivals)}, rounds=7)
        ours = seconds.pop("ours")
        return against_fastest(self.work, ours, seconds, nbytes=self.nbytes, at_least=self.target)


class Pair:
    """The same bytes twice, each in the memory that its own library gives."""

    def __init__(
        self, fabric: pl.Fabric, contents: np.ndarray, place: str, *, for_kernels: bool = False
    ) -> None:
        """The stand-in has few of PyTorch's kernels, so there a tensor for those is on the host."""
        pinned, on_gpu = place == "pinned", place.startswith("cuda")
        self.ours = fabric.buffers.create(contents, place if on_gpu else "cpu:0", pinned=pinned)
        self.theirs = torch.tensor(
            contents, device=_torch_device(place if IS_REAL or not for_kernels else "cpu")
        )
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


def blocks(fabric: pl.Fabric, kib: int, way: str, here: str, there: str) -> Iterator[Race]:
    """Half of the blocks of one cache go to random places in another."""
    sent = _random(2 * BLOCKS * kib * KIB).reshape(2 * BLOCKS, -1)
    expected, rng = np.zeros_like(sent), np.random.default_rng(1)
    source, target, gathered, arrived = (
        Pair(fabric, contents, place, for_kernels=True)
        for contents, place in (
            (sent, here),
            (expected, there),
            (sent[:BLOCKS], here),
            (sent[:BLOCKS], there),
        )
    )
    taken, placed = (rng.permutation(2 * BLOCKS)[:BLOCKS] for _ in range(2))
    rows = [(source.theirs[i], target.theirs[j]) for i, j in zip(taken, placed, strict=True)]
    # PyTorch gets its indices and its buffers ready-made.
    selected = torch.tensor(taken, device=source.theirs.device)
    places = torch.tensor(placed, device=target.theirs.device)

    def ours() -> None:
        fabric.scheduler.schedule_blocks(source.ours, target.ours, taken, placed).result()

    def loop() -> None:
        for row, place in rows:
            place.copy_(row, non_blocking=True)
        _finish(here, there)

    def dense() -> None:
        arrived.theirs.copy_(gathered.theirs, non_blocking=True)
        _finish(here, there)

    def indexed() -> None:
        torch.index_select(source.theirs, 0, selected, out=gathered.theirs)
        arrived.theirs.copy_(gathered.theirs, non_blocking=there != "pinned")
        target.theirs.index_copy_(0, places, arrived.theirs)
        _finish(here, there)

    work, nbytes = f"10,000 scattered {kib} KiB blocks {way}", sent.nbytes // 2
    has_targets = (kib, here) == (4, "pinned")
    best, rivals = "`index_select`, `copy_`, `index_copy_`", (("a loop of `copy_`", loop),)
    yield Race(work, ours, best, indexed, nbytes, 2 if has_targets else None, rivals)
    if has_targets:
        yield Race(work, ours, "a dense `copy_`", dense, nbytes, 0.7)
    if (kib, here) == (32, "pinned"):
        yield Race(work, ours, *rivals[0], nbytes, 3)
    expected[placed] = sent[taken]
    assert target.holds(expected)


def strides(fabric: pl.Fabric, way: str, there: str) -> Iterator[Race]:
    """Views of a square matrix of 16-bit numbers on the GPU go to dense arrays."""
    sent = _random(2 * SIDE * SIDE).view(np.int16).reshape(SIDE, SIDE)
    source = Pair(fabric, sent, "cuda:0", for_kernels=True)
    for name, pick in (
        ("a transposed 4096 x 4096 matrix", lambda matrix: matrix.T),
        ("512 columns of it", lambda matrix: matrix[:, : SIDE // 8]),
    ):
        target = Pair(fabric, np.zeros(pick(sent).shape, sent.dtype), there, for_kernels=True)
        views = _StridedArray(source.ours, pick(sent)), pick(source.theirs)

        def ours(view: object = views[0], target: Pair = target) -> None:
            fabric.scheduler.schedule(view, target.ours).result()

        def theirs(view: torch.Tensor = views[1], target: Pair = target) -> None:
            target.theirs.copy_(view, non_blocking=True)
            _finish("cuda:0", there)

        yield Race(f"{name}, {way}", ours, "`copy_`", theirs, pick(sent).nbytes, 0.9)
        assert target.holds(pick(sent))


class _StridedArray:
    """Shows the start of a GPU's buffer with the shape and the strides of a NumPy array."""

    def __init__(self, buffer: pl.P2PBuffer, like: np.ndarray) -> None:
        self._buffer, layout = buffer, {"shape": like.shape, "strides": like.strides}
        self.__cuda_array_interface__ = buffer.__cuda_array_interface__ | layout


def short_runs(fabric: pl.Fabric) -> Iterator[Race]:
    ways = [("to a GPU", "pinned", "cuda:0"), ("from a GPU", "cuda:0", "pinned")]
    ways += [("between two GPUs", "cuda:0", "cuda:1")] * (len(fabric.devices) > 1)
    for way, kib in itertools.product(ways, (2, 4, 8, 16, 32)):
        yield from blocks(fabric, kib, *way)
    yield from strides(fabric, "within a GPU", "cuda:0")
    yield from strides(fabric, "to pinned memory", "pinned")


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
    for case in (pageable, model, allocate, short_runs):
        yield from case(fabric)


def report(cases: Iterator[Race]) -> None:
    for each in cases:
        if IS_REAL:
            print(each.measure(), flush=True)
        else:
            for call in each.ours, each.theirs, *dict(each.rivals).values():
                call()
            print(f"ran: {each.work}")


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
        report(races(fabric))
    os.environ["PEERLANE_KERNELS"] = "0"
    with pl.Fabric() as fabric:  # the first one keeps the routes that it has
        cases = short_runs(fabric)
        report(each._replace(work=f"{each.work}, kernels off", target=None) for each in cases)


if __name__ == "__main__":
    main()
