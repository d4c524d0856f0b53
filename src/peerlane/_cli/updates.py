"""Takes a model's weights to another process: by `update` and `pull`, and in a safetensors file."""

import contextlib
import functools
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import save_file

from peerlane._arguments import MIB
from peerlane._arrays import tensor_files
from peerlane._cli import racing
from peerlane._cli.placing import bytes_of, give_back, place, pytorch_for
from peerlane._cli.racing import OURS, PATIENCE_SECONDS, Figure, RivalError
from peerlane._devices import registry
from peerlane._devices.device import Device
from peerlane._fabric import Fabric
from peerlane._queues.queue import P2PMessageQueue
from peerlane._versions.ranks import PublisherHandle

NAME = "weight update to another process"

_WARM_UP, _ROUNDS = 2, 3  # a publisher has two snapshots to warm
_TMPFS = "/dev/shm"


def measure(fabric: Fabric, tensors: list[NDArray[Any]]) -> Iterator[Figure]:
    """Yields a figure for host memory, and one for GPUs if there are any. Changes `tensors`."""
    first, last = fabric.devices[0], fabric.devices[-1]
    with _directory(sum(tensor.nbytes for tensor in tensors)) as directory:
        yield _measure(NAME, fabric, tensors, tensors, None, directory)
        if not first.capabilities.host_accessible:
            name = f"{NAME}, {first} -> {last}"
            yield _measure(name, fabric, tensors, place(fabric, tensors, first), last, directory)
            give_back(fabric)


@contextlib.contextmanager
def _directory(nbytes: int) -> Iterator[Path | None]:
    """A temporary directory with room for the rival's file, on tmpfs if possible."""
    for parent in (_TMPFS, None):
        try:
            if shutil.disk_usage(parent or tempfile.gettempdir()).free < nbytes + MIB:
                continue
            made = tempfile.TemporaryDirectory(prefix="peerlane-bench-", dir=parent)
        except OSError:
            continue
        with made as path:
            yield Path(path)
        return
    yield None


def _measure(
    name: str,
    fabric: Fabric,
    tensors: list[NDArray[Any]],
    published: list[Any],
    gpu: Device | None,
    directory: Path | None,
) -> Figure:
    verdicts, notes = [], []
    with (
        fabric.coherence.publish(published, delta=False) as publisher,
        fabric.queues.create_queue("cpu:0", "cpu:0") as orders,
        fabric.queues.create_queue("cpu:0", "cpu:0") as replies,
    ):

        def update() -> None:
            orders.put("pull")
            publisher.update()
            replies.get(timeout=PATIENCE_SECONDS)

        def save(path: Path) -> None:
            try:
                save_file({str(n): bytes_of(each) for n, each in enumerate(published)}, path)
            except (OSError, SafetensorError) as error:
                raise RivalError(f"safetensors could not write its file ({error}).") from None
            orders.put(functools.partial(_load, path))
            replies.get(timeout=PATIENCE_SECONDS)

        def step(send: Callable[[], None], path: Path | None = None) -> float:
            """Every byte changes first, so that one that is not sent shows."""
            for each in map(bytes_of, tensors):
                each += 1
            if gpu:
                fabric.scheduler.schedule_many(tensors, published).result()
            seconds = racing.timed(send)
            if path:
                path.unlink()
            orders.put(_checksums)
            verdicts.append(_checksums(tensors) == replies.get(timeout=PATIENCE_SECONDS))
            return seconds

        ways = {OURS: functools.partial(step, update)}
        if directory is None:
            notes.append(
                f"safetensors was not measured: no room for its file in {_TMPFS} or TMPDIR."
            )
        elif not gpu or pytorch_for(gpu):
            path = directory / "weights.safetensors"
            rival = f"safetensors, {directory.parent}"
            ways[rival] = functools.partial(step, functools.partial(save, path), path)
        kinds = [(tensor.shape, tensor.dtype) for tensor in tensors]
        with racing.second_process(_work, publisher.handle, kinds, gpu and gpu.id, orders, replies):
            replies.get(timeout=PATIENCE_SECONDS)
            seconds = racing.race(ways, notes, warm_up=_WARM_UP, rounds=_ROUNDS)
        rates = racing.gb_per_s(publisher.statistics().bytes, seconds)
    return Figure(name, "GB/s", rates, all(verdicts), tuple(notes))


def _work(
    handle: PublisherHandle,
    kinds: list[Any],
    gpu: str | None,
    orders: P2PMessageQueue,
    replies: P2PMessageQueue,
) -> None:
    """The worker. It holds a model of its own, and both ways write into that."""
    fabric, zeros = Fabric(["cpu:0"]), [np.zeros(shape, dtype) for shape, dtype in kinds]
    model = place(fabric, zeros, registry.device(gpu)) if gpu else zeros
    subscriber = fabric.coherence.subscribe(handle, model)
    order: Any = "pull"
    while True:
        replies.put(subscriber.pull(PATIENCE_SECONDS) if order == "pull" else order(model))
        order = orders.get(timeout=PATIENCE_SECONDS)


def _load(path: Path, model: Sequence[Any]) -> None:
    """Maps the file, as safetensors does for PyTorch. Its loader for NumPy would copy twice."""
    with tensor_files.opened(path) as (file, entries):
        mapped = np.memmap(file, np.uint8, "c").view(np.ndarray)
    for entry in entries:
        source, target = mapped[entry.offset :][: entry.nbytes], model[int(entry.name)]
        if isinstance(target, np.ndarray):
            np.copyto(bytes_of(target), source)
        else:
            import torch

            target.reshape(-1).view(torch.uint8).copy_(torch.from_numpy(source))


def _checksums(tensors: Sequence[Any]) -> list[int]:
    return [zlib.crc32(bytes_of(tensor).data) for tensor in tensors]
