"""`Checkpoint`: the tensors of a safetensors file, or of the several files of a sharded model."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from peerlane import _native
from peerlane._arguments import extents
from peerlane._arrays import dtypes, tensor_files, views
from peerlane._arrays.tensor_files import BadFileError, Entry
from peerlane._devices import mapping
from peerlane._devices.host import host_device
from peerlane._errors import TransferError
from peerlane._native import View
from peerlane._transfer.bundles import Bundle
from peerlane._versions.boxes import Boxes
from peerlane._versions.manifest import Keys, Manifest

_BYTE = np.dtype(np.uint8)
_INDEX = ".safetensors.index.json"


class Stored(NamedTuple):
    """One tensor in its file."""

    entry: Entry
    file: int
    view: View
    """Pairs of 4-bit floats are bytes in it."""

    @property
    def dtype(self) -> dtypes.DType:
        return dtypes.from_torch(dtypes.FLOAT4_PAIR) if self.entry.code == "F4" else self.view.dtype


class Checkpoint:
    def __init__(self, path: Path) -> None:
        """Opens a file, an index, or a folder with either. Raises `BadFileError` or `OSError`."""
        self._path = path = _choose_in(path) if path.is_dir() else path
        homes = _read_index(path) if path.name.endswith(_INDEX) else {}
        self._files = list(map(_File, sorted(set(homes.values())) or [path]))
        self.tensors = {
            entry.name: Stored(entry, number, file.view(entry))
            for number, file in enumerate(self._files)
            for entry in file.entries
            if homes.get(entry.name, file.path) == file.path
        }
        """In the order of their bytes."""
        for name in (name for name in homes if name not in self.tensors):
            raise BadFileError(
                f"{path} says that {name!r} is in {homes[name].name!r}, which does not hold it; "
                "take all the files from one revision of the model"
            )

    def as_snapshot(self) -> tuple[Manifest, Bundle]:
        """Describes it as a published version, in which each file is a block."""
        stored, count = self.tensors.values(), len(self.tensors)
        types = [(each.dtype, each.view.shape) for each in stored]
        keys = Keys(
            [(name,) for name in self.tensors], types, ["torch"] * count, [True] * count, []
        )
        files = Bundle([file.whole for file in self._files])
        manifest = Manifest(
            keys,
            Boxes.whole([shape for _, shape in types]),
            aliases=np.arange(count),
            blocks=np.array([each.file for each in stored], np.int64),
            offsets=np.array([each.entry.offset for each in stored], np.int64),
            places=[view.device.id for view in files.views],
            block_sizes=files.sizes.tolist(),
        )
        return manifest, files

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Names the file in the errors of transfers."""
        try:
            yield
        except TransferError as error:
            for file in self._files:
                if os.fstat(file.whole.fd).st_size < file.whole.nbytes:
                    raise BadFileError(
                        f"{file.path} was truncated while it was being read"
                    ) from error
            raise type(error)(f"cannot load {self._path}: {error}") from None


class _File:
    def __init__(self, path: Path) -> None:
        self.path = path
        with tensor_files.opened(path) as (file, self.entries):
            # The mapping only gives the bytes addresses. The engine reads the descriptor, so no
            # page of the file is touched, and a file that shrinks is an error and not a SIGBUS.
            size = max((entry.offset + entry.nbytes for entry in self.entries), default=0)
            mapped = mapping.Mapping(os.dup(file.fileno()), size, writable=False)
        whole = _BYTE, mapped.address, [size], [1], False, mapped.fd
        self.whole = _native.make_view(mapped, host_device(0), *whole)

    def view(self, entry: Entry) -> View:
        name = dtypes.FLOAT4_PAIR if entry.code == "F4" else entry.dtype_name
        if name and not hasattr(torch, name):
            raise BadFileError(
                f"{self.path} holds {entry.name!r} as {entry.code}, which PyTorch "
                f"{torch.__version__} does not have; upgrade PyTorch"
            )
        with contextlib.suppress(ValueError):  # an empty tensor can claim any extents
            shape = extents(entry.shape)
            if entry.dtype_name:
                return views.dense(
                    self.whole, dtypes.resolve(entry.dtype_name), shape, entry.offset
                )
            if entry.code == "F4" and shape[-1] % 2 == 0:
                return views.dense(self.whole, _BYTE, (*shape[:-1], shape[-1] // 2), entry.offset)
        raise BadFileError(
            f"{self.path} holds {entry.name!r} as {entry.code} of shape {entry.shape}, which no "
            "PyTorch tensor can be; export it with another type or shape"
        )


def _choose_in(folder: Path) -> Path:
    """Returns a model's index, or else its one file."""
    for ending in _INDEX, ".safetensors":
        found = sorted(folder.glob(f"*{ending}"))
        if (usual := folder / f"model{ending}") in found:
            return usual
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(repr(each.name) for each in found[:3]) + ", ..." * (len(found) > 3)
            raise BadFileError(
                f"{folder} has several files ({names}) and no model{_INDEX}; give one of them, or "
                "download the index"
            )
    raise BadFileError(f"{folder} is a folder without a .safetensors file; give the model's folder")


def _read_index(path: Path) -> dict[str, Path]:
    """Returns the file of each tensor."""
    tensor_files.check_regular(path)
    try:
        files = json.loads(path.read_bytes())["weight_map"]
        if not files or any(Path(name).name != name for name in files.values()):
            raise ValueError("it must name files in its own folder")
        return {tensor: path.parent / name for tensor, name in files.items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise BadFileError(
            f'{path} is not JSON with a "weight_map" from tensors to files ({error!r}); download '
            "or export it again"
        ) from None
