"""What a fork and an exit mean for this process's membership of channels."""

from __future__ import annotations

import gc
import itertools
import sys
import threading
import weakref
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, cast

from peerlane._native import Channel
from peerlane._runtime import process
from peerlane._runtime.component import Component

if TYPE_CHECKING:
    from peerlane._channels.endpoint import Endpoint

# Of objects: enough for a mesh of 64 devices, and few enough for a worker that has a huge data set.
_MOST_SEARCHED, _MOST_FROM_ONE = 1 << 15, 1 << 13
_LEAVER = "peerlane-exit"

endpoints: weakref.WeakSet[Endpoint] = weakref.WeakSet()
_is_exiting = False


class Handle:
    """The base of the objects that users pass to other processes to give them a channel."""

    def _endpoints(self) -> list[object]:
        """Returns those of its endpoints that such a process is meant to use."""
        return []


def leave_at_exit(channel: Channel) -> None:
    """Makes sure that the others will not take this process's normal end for a death."""
    process.on(process.AtExit.CHANNELS, _leave_all)
    if _is_exiting:
        channel.take_leave()


def _leave_all() -> None:
    global _is_exiting
    # In a process of `multiprocessing`, this is called before the threads are joined.
    others = {*threading.enumerate()} - {threading.main_thread(), threading.current_thread()}
    # It can be called again meanwhile, and two such threads must not wait for each other.
    if working := [thread for thread in others if not thread.daemon and thread.name != _LEAVER]:
        threading.Thread(target=_leave_all_after, args=[working], name=_LEAVER).start()
        return
    _is_exiting = True
    for endpoint in list(endpoints):
        if endpoint.before_leaving:
            endpoint.before_leaving()
    for endpoint in list(endpoints):
        if member := endpoint.member:
            member.channel.take_leave()


def _leave_all_after(threads: list[threading.Thread]) -> None:
    for thread in threads:
        thread.join()
    _leave_all()


def _take_up_arguments(_: object) -> None:
    """Joins the channels that this forked `Process` was given, as a spawned one would have."""
    wanted = {id(each): each for each in endpoints if not each.closed and not each.spec.of_pieces}
    things: list[object] = [sys.modules["multiprocessing"].current_process()]
    seen: set[int] = set()
    for thing in itertools.islice(things, _MOST_SEARCHED):  # which grows, nearest first
        if id(thing) in wanted:
            wanted.pop(id(thing)).take_up()
        elif id(thing) not in seen and len(things) < _MOST_SEARCHED:
            things += itertools.islice(filter(gc.is_tracked, _parts_of(thing)), _MOST_FROM_ONE)
        seen.add(id(thing))
        if not wanted:
            return


def _parts_of(thing: object) -> list[object]:
    """Returns what would have travelled with it."""
    kind = type(thing)  # `isinstance` would run a proxy's code
    if kind is FunctionType:
        return [getattr(thing, name) for name in ("__closure__", "__defaults__", "__kwdefaults__")]
    if issubclass(kind, Handle):
        return cast(Handle, thing)._endpoints()  # noqa: SLF001
    return [] if issubclass(kind, type | ModuleType | Component) else gc.get_referents(thing)


def _start_as_no_member() -> None:
    global _is_exiting
    _is_exiting = False
    for endpoint in list(endpoints):
        endpoint.after_fork()
    if endpoints and (util := sys.modules.get("multiprocessing.util")):
        util.register_after_fork(endpoints, _take_up_arguments)


process.on(process.InChild.USERS, _start_as_no_member)
