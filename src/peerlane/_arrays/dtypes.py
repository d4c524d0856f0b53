"""Element types: NumPy's, PyTorch's and DLPack's, all as `numpy.dtype`."""

import functools
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]

_DLPACK_CODES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    "complex32": (5, 32),
    "complex64": (5, 64),
    "complex128": (5, 128),
    "bool": (6, 8),
    "float8_e3m4": (7, 8),
    "float8_e4m3": (8, 8),
    "float8_e4m3b11fnuz": (9, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
}
_DLPACK_NAMES = {(*code, 1): name for name, code in _DLPACK_CODES.items()}
FLOAT4_PAIR = "float4_e2m1fn_x2"
"""PyTorch's two 4-bit floats in a byte. NumPy has it as a record with one field of this name."""


def resolve(dtype: Any) -> DType:
    """The dtype for one of NumPy's, one of PyTorch's or a name."""
    if type(dtype).__module__ == "torch":
        return from_torch(dtype)
    resolved = _by_name(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    check_plain(resolved)
    return resolved


def check_plain(dtype: DType) -> None:
    if dtype.hasobject or not dtype.itemsize:
        raise TypeError(
            f"cannot move elements of dtype {dtype}, which are not a fixed number of plain bytes; "
            "convert them with astype()"
        )


@functools.cache
def from_torch(dtype: object) -> DType:
    name = str(dtype).removeprefix("torch.")
    return np.dtype([(name, np.uint8)]) if name == FLOAT4_PAIR else _by_name(name)


def torch_name(dtype: DType) -> str:
    return FLOAT4_PAIR if dtype.names == (FLOAT4_PAIR,) else dtype.name


def is_numpy_number(dtype: DType) -> bool:
    return dtype.kind != "V" and dtype.type.__module__ == "numpy"


def from_dlpack(code: tuple[int, int, int]) -> DType:
    if code not in _DLPACK_NAMES:
        raise TypeError(f"unsupported DLPack type {code} (code, bits, lanes); view it as uint8")
    return _by_name(_DLPACK_NAMES[code])


@functools.lru_cache(maxsize=256)
def dlpack_code(dtype: DType) -> int:
    if dtype.name not in _DLPACK_CODES or not dtype.isnative:
        raise BufferError(f"DLPack has no type for {dtype}; use .numpy() or .view('uint8')")
    return _DLPACK_CODES[dtype.name][0]


@functools.lru_cache(maxsize=256)
def has_buffer_format(dtype: DType) -> bool:
    """Whether a consumer of the buffer protocol would see this very type."""
    try:
        return bool(np.asarray(np.zeros(1, dtype).data).dtype == dtype)
    except (ValueError, RuntimeError):
        return False


def has_typestr(dtype: DType) -> bool:
    """Whether the array interfaces can name it."""
    if dtype.names:
        return all(has_typestr(dtype[name].base) for name in dtype.names)
    return dtype.type.__module__ == "numpy"


@functools.lru_cache(maxsize=256)
def _by_name(name: str) -> DType:
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and float8; slow to import)
    try:
        return np.dtype(name)
    except TypeError:
        raise TypeError(
            f"unknown dtype {name!r}; use a NumPy dtype, bfloat16 or a float8 type"
        ) from None


def unshared(dtype: DType) -> DType:
    """Returns a dtype for one array alone. Renaming its fields changes a dtype in place."""
    return dtype.newbyteorder("|") if dtype.base.names else dtype
