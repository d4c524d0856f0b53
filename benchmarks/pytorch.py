"""`DataLoader` and `load`, against PyTorch's and safetensors' own ways."""

import ctypes
import functools
import os
import statistics
import timeit
from collections.abc import Callable, Iterator

import numpy as np
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from torch.utils.data import DataLoader, Dataset

import peerlane as pl
from benchmarks.timing import Row, against_fastest, race
from peerlane.integrations.torch import collate, load

_WORKERS, _BATCHES, _ROUNDS = 2, 24, 5
_BATCH = 64, 3, 224, 224  # of bytes: 9.6 MB
_EPOCH_BYTES = _BATCHES * int(np.prod(_BATCH))
_DEFAULT = "the default `DataLoader`"


class _Slices(Dataset):
    """Items that cost nothing to make: `count` views, in turn, of the rows of an array."""

    def __init__(self, count: int, shape: tuple[int, ...]) -> None:
        self._count = count
        self._rows = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self._rows[index % len(self._rows)], index


def _epoch(loader: DataLoader) -> int:
    """Looks at a pixel of each image, and no more: the loader is what is being timed."""
    return sum(int(images[:, -1, -1, -1].sum()) for images, _ in loader)


def _race_loaders(items: Dataset, batch_size: int | None, **ways: dict) -> dict[str, float]:
    """Seconds for an epoch. The workers persist, so that starting them is left out."""
    make = functools.partial(
        DataLoader, items, batch_size, num_workers=_WORKERS, persistent_workers=True
    )
    loaders = {_DEFAULT: make(), **{name: make(**options) for name, options in ways.items()}}
    assert len({_epoch(loader) for loader in loaders.values()}) == 1
    return race({name: functools.partial(_epoch, each) for name, each in loaders.items()}, _ROUNDS)


def data_loader(fabric: pl.Fabric) -> Iterator[Row]:
    context = {"multiprocessing_context": pl.get_context()}
    samples, batches = _Slices(_BATCHES * _BATCH[0], _BATCH), _Slices(_BATCHES, (1, *_BATCH))
    stacked = _race_loaders(
        samples, _BATCH[0], both={**context, "collate_fn": collate}, context=context
    )
    ready_made = _race_loaders(batches, None, context=context)
    for work, seconds, way, at_least in (
        ("10 MB batches, the context and `collate`", stacked, "both", 4),
        ("ready-made 10 MB batches, the context", ready_made, "context", 2),
        ("10 MB batches, the context and PyTorch's collate", stacked, "context", 1),
    ):
        peers = {_DEFAULT: seconds[_DEFAULT]}
        yield against_fastest(
            f"`DataLoader`: {work}", seconds[way], peers, nbytes=_EPOCH_BYTES, at_least=at_least
        )


def _race_second_calls(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Like `race`, but each timed call follows an untimed one.

    A virtual machine may give memory that has been free for a second or two back to its host, and
    whoever touches it next pays for that.
    """
    samples = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            samples[name].append(timeit.repeat(call, repeat=2, number=1)[1])
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def load_gpt2(fabric: pl.Fabric) -> Iterator[Row]:
    """Each rival ends with every byte in memory of its own, and then frees that.

    Cold, each gives the memory back to the system. Warm, `malloc` keeps some, as a pool does.
    """
    path = hf_hub_download("openai-community/gpt2", "model.safetensors")
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    peers = {
        "`safetensors`, `load_file` and `clone`": lambda: {
            name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()
        },
        '`safetensors`, `backend="pread"`': lambda: safetensors.torch.load_file(
            path, backend="pread"
        ),
    }

    def ours_cold() -> None:
        with pl.Fabric(["cpu:0"]) as fresh:
            load(path, "cpu:0", fabric=fresh)

    def theirs_cold(peer: Callable[[], object]) -> None:
        peer()
        ctypes.CDLL(None).malloc_trim(0)

    loaded, expected = load(path, "cpu:0", fabric=fabric), safetensors.torch.load_file(path)
    assert loaded.keys() == expected.keys()
    assert all(torch.equal(loaded[name], expected[name]) for name in expected)
    nbytes = sum(tensor.nbytes for tensor in loaded.values())
    del loaded, expected

    cold = {name: functools.partial(theirs_cold, peer) for name, peer in peers.items()}
    for memory, calls, at_least in (
        ("cold", {"ours": ours_cold, **cold}, 1),
        ("warm pool", {"ours": lambda: load(path, "cpu:0", fabric=fabric), **peers}, 2),
    ):
        seconds = _race_second_calls(calls)
        work = f"`load` of GPT-2, {memory}"
        yield against_fastest(work, seconds.pop("ours"), seconds, nbytes=nbytes, at_least=at_least)
