"""Other code that may be working on an array in a GPU's memory, as its owner object tells."""

import enum
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from peerlane import _native
from peerlane._devices import streams
from peerlane._devices.device import Device
from peerlane._devices.pinning import PinnedOwner
from peerlane._devices.quarantine import Quarantine
from peerlane._native import Fence, Part, Stream, View


class ExportState(enum.IntEnum):
    """How far an array has been exported. It lasts, since kernels outlive their tensors."""

    NONE = 0
    CURRENT_STREAMS = 1
    PYTORCH_SIDE_STREAM = 2
    # The consumer named a stream of its own. That may be gone by now, so its handle is no use.
    ANY_STREAM = 3


@dataclass
class Users:
    streams: list[Stream] = field(default_factory=list)
    unnamed: list[Callable[[], list[Fence]]] = field(default_factory=list)
    """Each marks the work on streams that cannot be named, and so cannot be made to wait."""

    def mark(self) -> list[Fence]:
        """Fences behind their work so far."""
        fences = streams.mark(self.streams)
        for mark in self.unnamed:
            fences += mark()
        return fences


@dataclass
class Foreign:
    """The owner of a view of another library's GPU array."""

    memory: object
    users: Callable[[], Users]
    export_state: ExportState = ExportState.NONE


class Borrowed(Foreign):
    """The owner of a view of memory that a queue or another process has given.

    If it has been exported, dropping it puts the memory into `quarantine`. Host memory has none.
    """

    def __init__(self, memory: object, nbytes: int, quarantine: Quarantine | None) -> None:
        self.memory, self.users = memory, Users
        self._nbytes, self._quarantine = nbytes, quarantine

    def __del__(self) -> None:
        if self.export_state and self._quarantine:
            self._quarantine.add(self._nbytes, [self.memory].clear)


@dataclass
class Landing:
    """The owner of memory that another host may write with no staging, as it can be retired."""

    keepers: object


class Several:
    """The owner of many arrays on one device."""

    def __init__(self, owners: list[object]) -> None:
        self.owners = owners


def lend(view: View, export_state: ExportState) -> None:
    if isinstance(view.owner, Foreign | PinnedOwner):
        view.owner.export_state = max(view.owner.export_state, export_state)
    else:
        _native.lend(view.owner, export_state)


def fences_for(view: View) -> list[Fence]:
    return users_of([(view.device, view.owner)]).mark()


def fences_between(part: Part) -> list[Fence]:
    """Returns the fences for both arrays of a part, quickly where they have the same users."""
    source, target = part.source_owner, part.target_owner
    if (
        isinstance(source, Foreign)
        and isinstance(target, Foreign)
        and not (source.export_state or target.export_state)
        and (target.users is source.users or isinstance(target, Borrowed))
    ):
        return source.users().mark()
    return users_of(zip(part.route.ends, (source, target), strict=True)).mark()


def users_of(arrays: Iterable[tuple[Device, object]]) -> Users:
    """Returns the users of arrays, each of which is given by its device and its owner."""
    found, export_states = Users(), dict[Device, int]()
    askers: dict[Callable[[], Users], None] = {}  # all tensors on a GPU have the same one
    for device, held in arrays:
        for owner in held.owners if isinstance(held, Several) else [held]:
            if isinstance(owner, Foreign):
                askers[owner.users] = None
            export_state = (
                owner.export_state if isinstance(owner, Foreign) else _native.export_state_of(owner)
            )
            export_states[device] = max(export_states.get(device, ExportState.NONE), export_state)
    for ask in askers:
        own = ask()
        found.streams += own.streams
        found.unnamed += own.unnamed
    for device, export_state in export_states.items():
        if export_state == ExportState.ANY_STREAM:
            found.unnamed.append(functools.partial(streams.mark_all, device))
        elif export_state:
            found.streams += device.backend.current_streams()
        if export_state == ExportState.PYTORCH_SIDE_STREAM:
            found.streams += streams.of_exports(device)
    return found
