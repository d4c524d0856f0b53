"""Turns a message into bytes and the arrays that travel beside them, and back."""

import functools
import pickle
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from peerlane._arrays import forms, tensors
from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._arrays.forms import ArrayBuilder, Form, take_apart
from peerlane._native import View

BYTES, RECORD, ARRAY, PICKLE = range(4)
"""Kinds of message. A lone NumPy array is spared the pickler."""

Packed = tuple[int, bytes, list[View]]
_ATOMS = frozenset((int, float, str, bool, type(None)))


def pack(message: Any, with_reducers: bool, *, for_another_host: bool = False) -> Packed:
    """Packs a message. `with_reducers` honours those that are registered with `multiprocessing`.

    PyTorch's reducers share memory, so they are left out `for_another_host`.
    """
    kind = type(message)
    if kind is bytes:
        return BYTES, message, []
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
    if kind == PICKLE:
        return pickle.loads(payload, buffers=builders)
    return (
        forms.rebuild_ndarray(builders[0], bytes(payload), False)
        if kind == ARRAY
        else bytes(payload)
    )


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
        self.originals: list[Any] = []
        self.with_reducers, self.shares, self.has_reduced = with_reducers, shares, False
        self.dump(message)
        if self.has_reduced:  # PyTorch's reducer moves a storage, from under the views taken so far
            self.arrays = [take_apart(array)[0] for array in self.originals]
        packed = PICKLE, b"".join(self._written), self.arrays
        self._written.clear()
        del self.arrays, self.originals
        self.memo = {}  # `clear_memo` would keep, and sweep each time, the largest table so far
        return packed

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is np.ndarray and forms.is_plain(thing):
            return self._beside(thing, *take_apart(thing))
        if issubclass(kind, P2PBuffer):
            return self._beside(thing, *take_apart(thing))
        torch = tensors.pytorch()
        if torch is not None and kind in (torch.Tensor, torch.nn.Parameter):
            by_reference = self.shares and thing.layout is torch.strided and thing.is_shared()
            if not by_reference:  # a parameter pickles itself as a call with its tensor
                taken = forms.take_apart_tensor(thing)
                return self._beside(thing, *taken) if taken else NotImplemented
            if thing.is_cuda and not thing.untyped_storage().resizable():
                thing = tensors.in_pytorchs_memory(thing, torch)
        applies = self.shares or (self.with_reducers and not kind.__module__.startswith("torch"))
        if applies and (module := sys.modules.get("multiprocessing.reduction")):
            reducer = module.ForkingPickler._extra_reducers.get(kind)  # noqa: SLF001
            self.has_reduced |= reducer is not None
            return reducer(thing) if reducer else NotImplemented
        return NotImplemented

    def _beside(self, array: Any, view: View, form: Form) -> Any:
        self.arrays.append(view)
        self.originals.append(array)
        return _builder_call(form)


_idle_picklers: list[_Pickler] = []
