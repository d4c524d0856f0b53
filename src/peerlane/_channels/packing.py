"""Turns a message into bytes and the arrays that travel beside them, and back."""

import functools
import io
import pickle
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from peerlane._arguments import MIB
from peerlane._arrays import forms, tensors
from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._arrays.forms import ArrayBuilder, Form, take_apart
from peerlane._channels import trees
from peerlane._native import View

BYTES, RECORD, ARRAY, PICKLE, TREE = range(5)
"""Kinds of message. A lone NumPy array is spared the pickler, and so is a small tree."""

Packed = tuple[int, bytes, list[View]]
SLOW_FROM = MIB  # bytes, whose copy or unpickling would hold up an event loop
_ATOMS = frozenset((int, float, str, bool, type(None)))


def pack(
    message: Any, with_reducers: bool, *, as_tree: bool = False, for_another_host: bool = False
) -> Packed:
    """Packs a message. `with_reducers` honours those that are registered with `multiprocessing`.

    PyTorch's reducers share memory, so they are left out `for_another_host`. `as_tree` lets small
    arrays lie in the bytes, for a receiver that wants its own copies of them, on the host.
    """
    kind = type(message)
    if kind is bytes:
        return BYTES, message, []
    if as_tree and (encoded := trees.encode(message)):
        return TREE, encoded, []
    if kind in _ATOMS:
        return PICKLE, pickle.dumps(message, 5), []
    if kind is np.ndarray and (label := forms.lone_label(message)):
        return ARRAY, label, [view_of(message)]
    if not with_reducers and (taken := forms.take_apart_tensor(message)):
        return PICKLE, _pickled_alone(taken[1]), [taken[0]]
    try:
        pickler = _idle_picklers.pop()
    except IndexError:
        pickler = _Pickler()
    packed = pickler.pack(message, with_reducers, with_reducers and not for_another_host)
    _idle_picklers.append(pickler)  # making one takes longer than most messages
    return packed


def unpack(kind: int, payload: Any, builders: Sequence[ArrayBuilder]) -> Any:
    if kind == ARRAY:
        return forms.rebuild_ndarray(builders[0], bytes(payload), False)
    if kind == TREE:
        return trees.decode(bytes(payload))
    if len(payload) < SLOW_FROM:
        return pickle.loads(payload, buffers=builders) if kind == PICKLE else bytes(payload)
    file = io.BufferedReader(_Payload(payload))
    return pickle.load(file, buffers=builders) if kind == PICKLE else file.read(len(payload))


class _Payload(io.RawIOBase):
    """A payload as a file. Other threads run while it is read, as they cannot in `pickle.loads`."""

    def __init__(self, payload: Any) -> None:
        self._rest = np.frombuffer(payload, np.uint8)

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        part, self._rest = self._rest[: len(target)], self._rest[len(target) :]
        np.frombuffer(target, np.uint8)[: len(part)] = part
        return len(part)


# An array is pickled as a call whose first argument is this marker, as an out-of-band buffer.
# The unpickler puts the array's `ArrayBuilder` in its place.
_MARKER = bytearray(1)


def _builder_call(form: Form) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    rebuild, details = form
    return rebuild, (pickle.PickleBuffer(_MARKER), *details)


@functools.lru_cache(maxsize=1024)
def _pickled_alone(form: Form) -> bytes:
    """The pickle of a message that is just one array, which is the same for all of a form."""

    class Array:
        def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
            return _builder_call(form)

    return pickle.dumps(Array(), 5, buffer_callback=_is_in_band)


def _is_in_band(buffer: pickle.PickleBuffer) -> bool:
    return memoryview(buffer).obj is not _MARKER


class _Pickler(pickle.Pickler):
    def __init__(self) -> None:
        self._written: list[bytes] = []
        super().__init__(
            SimpleNamespace(write=self._written.append), 5, buffer_callback=_is_in_band
        )

    def pack(self, message: object, with_reducers: bool, shares: bool) -> Packed:
        self.arrays: list[View] = []
        self.with_reducers, self.shares = with_reducers, shares
        self._in_tensor = False  # whether a tensor is pickling itself, with its storage next
        self.dump(message)
        packed = PICKLE, b"".join(self._written), self.arrays
        self._written.clear()
        del self.arrays
        self.memo = {}  # `clear_memo` would keep, and sweep each time, the largest table so far
        return packed

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is np.ndarray and forms.is_plain(thing):
            return self._beside(*take_apart(thing))
        if issubclass(kind, P2PBuffer):
            return self._beside(*take_apart(thing))
        torch = tensors.pytorch()
        applies = self.with_reducers
        if torch is not None and (issubclass(kind, torch.Tensor) or torch.is_storage(thing)):
            # PyTorch's reducers would move the sender's memory into a file, and share that.
            is_a_tensors, self._in_tensor = self._in_tensor, issubclass(kind, torch.Tensor)
            applies = self.shares and tensors.is_shared(thing)
            if not applies and kind is torch.UntypedStorage:  # whose own pickle does not load
                return tensors.storage_of, (tensors.bytes_of(thing), is_a_tensors)
            if not applies and (taken := forms.take_apart_tensor(thing)):
                self._in_tensor = False
                return self._beside(*taken)
            is_plain = kind in (torch.Tensor, torch.nn.Parameter)
            if applies and is_plain and thing.is_cuda and not thing.untyped_storage().resizable():
                thing = tensors.in_pytorchs_memory(thing, torch)
        if applies and (module := sys.modules.get("multiprocessing.reduction")):
            reducer = module.ForkingPickler._extra_reducers.get(kind)  # noqa: SLF001
            return reducer(thing) if reducer else NotImplemented
        return NotImplemented

    def _beside(self, view: View, form: Form) -> Any:
        self.arrays.append(view)
        return _builder_call(form)


_idle_picklers: list[_Pickler] = []
