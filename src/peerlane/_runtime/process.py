"""Runs all of Peerlane's hooks around a fork and at exit, in the order of the stages here."""

import atexit
import collections
import contextlib
import enum
import os
import sys
from collections.abc import Callable, Iterable
from typing import TypeAlias

Hook: TypeAlias = Callable[[], object]


class BeforeFork(enum.Enum):
    TRANSFERS = enum.auto()
    """They end, since a child could not wait for them. No lock is held yet."""
    REPLICAS = enum.auto()
    """Their directory is locked, so that the child gets it whole."""
    MEMORY = enum.auto()
    """From here on, the child may see any block."""


class InParent(enum.Enum):
    MEMORY = enum.auto()
    REPLICAS = enum.auto()


class InChild(enum.Enum):
    MODULES = enum.auto()
    """They renew their locks, and forget the parent's threads and what it had offered."""
    ENGINE = enum.auto()
    COMPONENTS = enum.auto()
    USERS = enum.auto()
    """Channels, replicas and the network, which may call all of the above."""


class AtExit(enum.Enum):
    TRANSFERS = enum.auto()
    CHANNELS = enum.auto()
    """This process takes its leave, so that its end is no death."""
    NETWORK = enum.auto()
    """It serves those who are still draining a queue or pulling a version."""
    INTERPRETER = enum.auto()
    """For what must end before Python does. A process that ends by `os._exit` skips it."""
    TRACE = enum.auto()


Stage: TypeAlias = BeforeFork | InParent | InChild | AtExit

# These also run before the `atexit` handlers that a program had when it came to need them. Such a
# handler may wait for a process that waits for this one to leave. Running twice does no harm.
_IN_THEIR_TURN: list[Stage] = [AtExit.TRANSFERS, AtExit.CHANNELS, AtExit.NETWORK]

_hooks: dict[Stage, dict[Hook, None]] = collections.defaultdict(dict)
_arranged_in = 0  # the process whose `multiprocessing` knows of the hooks for exit


def on(stage: Stage, hook: Hook) -> None:
    """Has `hook` called at that stage. Adding it again changes nothing."""
    global _arranged_in
    if hook not in _hooks[stage] and stage in _IN_THEIR_TURN:
        atexit.register(_run, _IN_THEIR_TURN[: _IN_THEIR_TURN.index(stage) + 1])
    _hooks[stage][hook] = None
    util = sys.modules.get("multiprocessing.util")
    if util and isinstance(stage, AtExit) and _arranged_in != os.getpid():
        _arranged_in = os.getpid()
        _finalize_with(util)
        util.register_after_fork(util, _finalize_with)  # a new process forgets its finalizers


def _finalize_with(util: object) -> None:
    """A process of `multiprocessing` leaves by `os._exit`, past every `atexit` handler."""
    stages = [stage for stage in AtExit if stage is not AtExit.INTERPRETER]
    vars(util)["Finalize"](None, _run, [stages], exitpriority=0)


def _run(stages: Iterable[Stage]) -> None:
    with contextlib.ExitStack() as stack:  # which calls them all, even if one raises
        for hook in reversed([hook for stage in stages for hook in list(_hooks[stage])]):
            stack.callback(hook)


os.register_at_fork(
    before=lambda: _run(BeforeFork),
    after_in_parent=lambda: _run(InParent),
    after_in_child=lambda: _run(InChild),
)
atexit.register(_run, AtExit)
