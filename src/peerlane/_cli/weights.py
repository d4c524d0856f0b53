"""The tensors that `peerlane bench` moves: a safetensors file's, or generated ones."""

import functools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from peerlane._memory import dtypes

_DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}


class BadFileError(Exception):
    pass


@dataclass(frozen=True)
class Tensor:
    """A tensor that takes no memory until it is loaded."""

    name: str
    nbytes: int
    load: Callable[[], NDArray[Any]]


def from_file(path: Path) -> list[Tensor]:
    if not path.is_file():
        raise BadFileError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
    try:
        with path.open("rb") as file, safe_open(path, "numpy"):
            # The library has checked the header, but cannot give NumPy every type.
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except OSError as error:
        raise BadFileError(f"cannot read {path}: {error.strerror or error}") from None
    except (SafetensorError, ValueError) as error:
        raise BadFileError(
            f"{path} is truncated or not a safetensors file ({error}); download or export it again"
        ) from None
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        load = functools.partial(_read, path, start + begin, end - begin, entry)
        tensors.append(Tensor(name, end - begin, load))
    if not any(tensor.nbytes for tensor in tensors):
        raise BadFileError(f"{path} holds no tensor data, so there is nothing to measure")
    return tensors


def _read(path: Path, offset: int, nbytes: int, entry: dict[str, Any]) -> NDArray[Any]:
    raw = np.fromfile(path, np.uint8, nbytes, offset=offset)
    if raw.size < nbytes:
        raise BadFileError(f"{path} was truncated while it was being read")
    if entry["dtype"] not in _DTYPES:  # types of less than a byte travel as their bytes
        return raw
    return raw.view(dtypes.resolve(_DTYPES[entry["dtype"]])).reshape(entry["shape"])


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
