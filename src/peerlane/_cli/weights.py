"""The tensors that `peerlane bench` moves: a safetensors file's, or generated ones."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peerlane._arrays import dtypes, tensor_files
from peerlane._arrays.tensor_files import BadFileError as BadFileError


@dataclass(frozen=True)
class Tensor:
    """A tensor that takes no memory until it is loaded."""

    name: str
    nbytes: int
    load: Callable[[], NDArray[Any]]


def from_file(path: Path) -> list[Tensor]:
    try:
        with tensor_files.opened(path) as (_, entries):
            tensors = [
                Tensor(entry.name, entry.nbytes, functools.partial(_read, path, entry))
                for entry in entries
            ]
    except OSError as error:
        raise BadFileError(f"cannot read {path}: {error.strerror or error}") from None
    if not any(tensor.nbytes for tensor in tensors):
        raise BadFileError(f"{path} holds no tensor data, so there is nothing to measure")
    return tensors


def _read(path: Path, entry: tensor_files.Entry) -> NDArray[Any]:
    """NumPy reads it, since it is what Peerlane's copies are checked against."""
    raw = np.fromfile(path, np.uint8, entry.nbytes, offset=entry.offset)
    if raw.size < entry.nbytes:
        raise BadFileError(f"{path} was truncated while it was being read")
    if entry.dtype_name is None:  # types of less than a byte travel as their bytes
        return raw
    return raw.view(dtypes.resolve(entry.dtype_name)).reshape(entry.shape)


def generated(layers: int = 12, width: int = 768, vocabulary: int = 32000) -> list[Tensor]:
    """Random bits in the shapes of a transformer's bfloat16 weights."""
    shapes: dict[str, tuple[int, ...]] = {"embedding": (vocabulary, width), "norm": (width,)}
    for layer in range(layers):
        for name, shape in {
            "attention.qkv": (3 * width, width),
            "attention.out": (width, width),
            "mlp.up": (4 * width, width),
            "mlp.down": (width, 4 * width),
        }.items():
            shapes[f"layers.{layer}.{name}.weight"] = shape
            shapes[f"layers.{layer}.{name}.bias"] = shape[:1]
        for name in ("attention", "mlp"):
            shapes[f"layers.{layer}.{name}.norm"] = (width,)
    return [
        Tensor(name, 2 * math.prod(shape), functools.partial(_random, seed, shape))
        for seed, (name, shape) in enumerate(shapes.items())
    ]


def _random(seed: int, shape: tuple[int, ...]) -> NDArray[Any]:
    bits = np.random.default_rng(seed).integers(1 << 16, size=shape, dtype=np.uint16)
    return bits.view(dtypes.resolve("bfloat16"))
