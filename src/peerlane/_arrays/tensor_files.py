"""Finds the tensors of a safetensors file, or says what is wrong with it. It needs no PyTorch."""

import contextlib
import json
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import safetensors
from safetensors import SafetensorError, safe_open

from peerlane._errors import PeerlaneError

_DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_AGAIN = "download or export it again"
_LOOKALIKES = {  # by their first bytes
    b"version https://git-lfs": "a Git LFS pointer; fetch the weights with `git lfs pull`",
    b"<": "a web page; download the raw file instead",
    b"{": "JSON; a sharded model is loaded by its folder, or its *.safetensors.index.json",
    b"PK\x03\x04": "a zip archive; unpack it, or if torch.save wrote it, use torch.load",
    b"\x80\x02": "a pickle; if torch.save wrote it, use torch.load",
    b"\x1f\x8b": "compressed with gzip; unpack it",
    b"GGUF": "a GGUF model; get the safetensors version",
}
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the format's limit


class BadFileError(PeerlaneError, ValueError):
    """A file is damaged, or is not a safetensors file."""


@dataclass(frozen=True)
class Entry:
    name: str
    code: str
    """The format's name for its type."""
    shape: tuple[int, ...]
    offset: int
    """From the start of the file."""
    nbytes: int

    @property
    def dtype_name(self) -> str | None:
        """The name of its type in NumPy and PyTorch, or None for a type of less than a byte."""
        return _DTYPES.get(self.code)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[BinaryIO, list[Entry]]]:
    """The file, and its tensors in the order of their bytes. Raises `BadFileError` or `OSError`."""
    check_regular(path)
    with path.open("rb") as file:
        try:
            # The library checks the header, but does not tell where the tensors lie.
            with safe_open(path, "numpy"):
                entries = _entries(file)
        except (SafetensorError, ValueError, TypeError) as error:
            raise BadFileError(f"{path} {_diagnosis(file, error)}") from None
        yield file, entries


def check_regular(path: Path) -> None:
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe could hang
        raise BadFileError(f"{path} is not a regular file; give the path of a .safetensors file")


def _entries(file: BinaryIO) -> list[Entry]:
    file.seek(0)
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    header: dict[str, Any] = json.loads(file.read(length))
    entries = []
    for name, fields in header.items():
        if name != "__metadata__":
            begin, end = fields["data_offsets"]
            offset = _LENGTH_BYTES + length + begin
            entries.append(
                Entry(name, fields["dtype"], tuple(fields["shape"]), offset, end - begin)
            )
    return sorted(entries, key=lambda entry: entry.offset)


def _diagnosis(file: BinaryIO, error: Exception) -> str:
    size, start = os.fstat(file.fileno()).st_size, os.pread(file.fileno(), 256, 0)
    header_length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if not size:
        return f"is empty; {_AGAIN}"
    if header_length > _LONGEST_HEADER or not start[_LENGTH_BYTES:].lstrip().startswith(b"{"):
        for magic, kind in _LOOKALIKES.items():
            if start.lstrip().startswith(magic):
                return f"is not a safetensors file, but {kind}"
        return f"is not a safetensors file, or its start is damaged; {_AGAIN}"
    if size < _LENGTH_BYTES + header_length:
        return f"is truncated: it ends inside its header, after {size:,} bytes; {_AGAIN}"
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        promised = max(entry.offset + entry.nbytes for entry in _entries(file))
        if size != promised:
            fault = "is truncated" if size < promised else "is too long"
            return f"{fault}: it has {size:,} bytes, and its header says {promised:,}; {_AGAIN}"
    if unknown := re.search(r"unknown variant `(\w+)`, expected", str(error), re.ASCII):
        return (
            f"holds the type {unknown[1]}, which safetensors {safetensors.__version__} does not "
            "know; upgrade safetensors"
        )
    # The library's words may quote the file.
    return f"has a malformed header ({str(error)!r}); {_AGAIN}"
