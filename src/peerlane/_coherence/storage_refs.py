"""`StorageRef`: whose memory another library's array is."""

import contextlib
import weakref
from typing import Any

import numpy as np

from peerlane._arrays.buffer import view_of
from peerlane._arrays.foreign import Foreign
from peerlane._arrays.tensors import watch_storage
from peerlane._native import View


class StorageRef:
    """A tensor's storage, an array's base, or else the array itself. It can be held weakly.

    The array that the user has passed will not do: it may be a view that is gone on the next line,
    or a parameter that is given other memory.
    """

    def __init__(self, array: Any, view: View) -> None:
        self._users = view.owner.users if isinstance(view.owner, Foreign) else None
        self._extent: tuple[int, int] | None = None
        if watch_storage(view) is not None:
            array = array.untyped_storage()
            self._extent = array.data_ptr(), array.nbytes()
        while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
            array = array.base
        self._held = array
        self._weak: weakref.ref[Any] | None = None
        with contextlib.suppress(TypeError):  # a bytearray has no weak references
            self._weak = weakref.ref(array)

    @property
    def referent(self) -> Any:
        """Returns the array, or None if it is gone or if there is no telling when it goes."""
        return self._weak() if self._weak else None

    @property
    def has_moved(self) -> bool:
        """A storage can be resized, and its address may then be another array's."""
        if self._extent is None:
            return False
        storage = self.referent
        return storage is None or (storage.data_ptr(), storage.nbytes()) != self._extent

    def loosen(self) -> bool:
        """Holds the array weakly from now on. Returns False if it has to be held for good."""
        if self._weak:
            self._held = None
        return self._held is None

    def tighten(self) -> object | None:
        """Holds it again, and returns an owner for views of its memory. None if it is gone."""
        held = self._held = self.referent
        if held is None or isinstance(held, np.ndarray):
            return held
        if self._extent is None:
            return view_of(held).owner
        return Foreign(held, self._users) if self._users else held
