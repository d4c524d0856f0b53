"""`Names`: where the processes of all hosts enter their named publishers and queues."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from peerlane._errors import PeerLostError, StaleHandleError
from peerlane._network.server import ReferenceState
from peerlane._sharing import offers, rendezvous

if TYPE_CHECKING:
    from peerlane._network.node import Node


class Entry:
    """Keeps a name until it is closed or dropped."""

    def __init__(self, is_live: Callable[[], bool]) -> None:
        self.token, self.is_live = os.urandom(12), is_live
        _entries[self.token] = self

    def close(self) -> None:
        _entries.pop(self.token, None)


_entries: weakref.WeakValueDictionary[bytes, Entry] = weakref.WeakValueDictionary()


class Names:
    """A folder, or a `torch.distributed.Store`. Its calls block.

    Nothing is ever removed, since a killed process could not do that. Whoever needs to know whether
    an entry counts asks its process.
    """

    def __init__(self, node: Node, where: Any) -> None:
        self._node, self.where = node, checked(where)
        self._store = _Folder(self.where) if isinstance(self.where, Path) else where

    def enter(self, kind: str, name: str, value: object, is_live: Callable[[], bool]) -> Entry:
        """Replaces an entry that is dead, and raises `ValueError` at one that is not."""
        with contextlib.suppress(StaleHandleError, PeerLostError):
            address, token, _ = self._read(kind, name)
            if self._node.remote_ref(address).ask(_is_live, token):
                raise ValueError(
                    f"the name {name!r} is taken by a {kind} at {address.name}; choose another"
                )
        entry = Entry(is_live)
        content = pickle.dumps((self._node.address, entry.token, value), 5)
        self._store.set(_key(kind, name), pickle.dumps((rendezvous.VERSION, content), 5))
        return entry

    def look_up(self, kind: str, name: str) -> Any:
        """Returns the last value that was entered, which may be stale."""
        return self._read(kind, name)[2]

    def _read(self, kind: str, name: str) -> Any:
        absent = f"no {kind} is named {name!r}, on this host or in names="
        try:
            is_there = self._store.check([_key(kind, name)])
            stored = self._store.get(_key(kind, name)) if is_there else None
        except RuntimeError as error:  # the store's server has gone
            raise StaleHandleError(f"{absent}, which cannot be read: {error}") from None
        if stored is None:
            raise StaleHandleError(f"{absent}; {offers.remedy_for_absent(kind)}")
        version, content = pickle.loads(stored)
        rendezvous.check_version(version, f"the {kind} {name!r}")
        return pickle.loads(content)


def checked(where: Any) -> Any:
    """Returns a folder as an absolute path, and a store as it is."""
    if isinstance(where, str | os.PathLike):
        if not Path(where).is_dir():
            raise ValueError(
                f"names={os.fspath(where)!r} is not a directory; make one that all hosts see"
            )
        return Path(where).resolve()
    if not all(hasattr(where, method) for method in ("check", "get", "set")):
        raise TypeError(f"names must be a directory or a torch.distributed.Store, not {where!r}")
    return where


class _Folder:
    """A store with a file for each key. Only its user can read those, since they hold secrets."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def check(self, keys: list[str]) -> bool:
        return all((self._path / key).exists() for key in keys)

    def get(self, key: str) -> bytes:
        return (self._path / key).read_bytes()

    def set(self, key: str, value: bytes) -> None:
        with tempfile.NamedTemporaryFile(dir=self._path, prefix=".", delete=False) as file:
            file.write(value)
        Path(file.name).replace(self._path / key)


def _key(kind: str, name: str) -> str:
    return f"peerlane-{kind}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}"


async def _is_live(state: ReferenceState, token: bytes) -> bool:
    return (entry := _entries.get(token)) is not None and entry.is_live()
