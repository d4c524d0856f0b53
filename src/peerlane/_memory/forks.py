"""Knows which blocks a forked child may still see.

Before each fork the parent maps one byte of a new memfd, and afterwards only the child keeps that
mapping. A memfd cannot be sealed against writes while it is mapped, so the seal succeeds exactly
when the child, and every child of its own, has exited or called `exec`. Unlike a pipe, this
survives a child that closes all its descriptors. A parent that has none to spare uses a System V
segment instead, which is second best because a kill at the wrong moment would leave it behind.
"""

import contextlib
import fcntl
import mmap
import os
import threading
import weakref

from peerlane import _native
from peerlane._devices.mapping import F_ADD_SEALS, F_SEAL_WRITE, SystemVSegment, memory_file
from peerlane._runtime import process

_EVERY_BLOCK = 2**64 - 1

users: "weakref.WeakSet[object]" = weakref.WeakSet()
"""Whatever owns shared memory. While there is none, forks cost nothing."""


class Child:
    def __init__(self) -> None:
        self.sees_below = _EVERY_BLOCK  # until the fork is over, other threads may allocate
        self.token: object = None
        self._fd: int | None = None
        self._segment: int | None = None
        try:
            fd = memory_file("peerlane-fork", sealable=True)
            weakref.finalize(self, os.close, fd).atexit = False
            os.ftruncate(fd, 1)
            self.token, self._fd = mmap.mmap(fd, 1), fd
        except OSError:
            # Without a token the child counts as alive for good, which costs memory but no bytes.
            with contextlib.suppress(OSError):
                self.token = token = SystemVSegment()
                self._segment = token.id

    def is_alive(self) -> bool:
        if self._fd is None:
            return self._segment is None or SystemVSegment.exists(self._segment)
        try:
            fcntl.fcntl(self._fd, F_ADD_SEALS, F_SEAL_WRITE)
        except OSError:
            return True
        return False


_children: set[Child] = set()
_forking: dict[int, Child] = {}  # by the thread that forks
_kept: dict[frozenset[Child], list[object]] = {}
_inherited_tokens: list[object] = []


def living_children() -> set[Child]:
    _children.difference_update([child for child in list(_children) if not child.is_alive()])
    return set(_children)


def children_that_see(serial: int) -> list[Child]:
    """The living children that were forked while the block with this number existed."""
    return [child for child in living_children() if serial < child.sees_below]


def keep_for_children(serial: int, holder: object) -> None:
    """Keeps what holds the block with this number, until the children that see it have gone."""
    if children := children_that_see(serial):
        _kept.setdefault(frozenset(children), []).append(holder)
    let_go()


def let_go() -> None:
    for children in list(_kept):
        if not any(child.is_alive() for child in children):
            _kept.pop(children, None)


def _before_fork() -> None:
    living_children()  # closes the descriptors of the dead
    if users:
        _children.add(child := Child())
        _forking[threading.get_ident()] = child
        _native.intercept_blocks_below(_EVERY_BLOCK)


def _after_fork_in_parent() -> None:
    if child := _forking.pop(threading.get_ident(), None):
        child.sees_below, child.token = _native.next_block_serial(), None
        _native.intercept_blocks_below(_EVERY_BLOCK if _forking else child.sees_below)


def _after_fork_in_child() -> None:
    _inherited_tokens.extend(child.token for child in _forking.values())
    _forking.clear()
    _children.clear()
    _kept.clear()
    _native.intercept_blocks_below(_native.next_block_serial())


process.on(process.BeforeFork.MEMORY, _before_fork)
process.on(process.InParent.MEMORY, _after_fork_in_parent)
process.on(process.InChild.MODULES, _after_fork_in_child)
