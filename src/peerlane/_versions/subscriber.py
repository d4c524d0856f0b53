"""`Subscriber`: follows a publisher, one whole version at a time."""

import contextlib
import functools
import logging
import math
import pickle
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from peerlane import _tracing
from peerlane._arguments import at_least
from peerlane._buffers.factory import P2PBufferFactory
from peerlane._devices import registry
from peerlane._devices.callers import Caller, on_callers_streams
from peerlane._devices.quarantine import BRIEFLY
from peerlane._devices.registry import DeviceLike
from peerlane._errors import (
    ClosedError,
    PeerLostError,
    ShutDown,
    StaleHandleError,
    TransferError,
    VersionGoneError,
)
from peerlane._runtime.component import Component, live_components
from peerlane._runtime.waiting import Pause, Steps, Turns, block, calling, deadline_of, suspend
from peerlane._sharing import hosts
from peerlane._versions import group
from peerlane._versions.group import Group, Held
from peerlane._versions.matching import Rules
from peerlane._versions.pytree import Arrays, Pytree
from peerlane._versions.ranks import PublisherHandle
from peerlane._versions.roster import SubscriberInfo
from peerlane._versions.target import PullTarget, check_own_memory
from peerlane._versions.weights import Loading, Weights
from peerlane._versions.wholes import Wholes

Loader: TypeAlias = Callable[[Weights], object]

# Finding and applying a delta takes about as long as sending everything at twice this rate.
_DELTAS_BELOW_GB_PER_S = 1.0


@dataclass(frozen=True)
class SubscriberStatistics:
    pulls: int
    partial_pulls: int
    """Those that fetched the changes alone."""
    bytes_moved: int
    """Into its arrays."""
    bytes_fetched: int
    """From another host, for all the subscribers on this one."""


class SubscribeOptions(NamedTuple):
    """The keywords of `subscribe`."""

    rename: Callable[[Any], Any] | None = None
    strict: bool = True
    cast: bool = False
    wait: float | None = 0
    reconnect: bool = False
    label: str | None = None


class PullOptions(NamedTuple):
    """The keywords of `pull`."""

    version: int | None = None
    whole: bool = False
    load: Loader | None = None
    verify: bool = False


class Subscriber(Component):
    """Follows a publisher's versions. It comes from `peerlane.subscribe`."""

    _group: Group
    _pull_target: PullTarget | None = None
    _loading: Loading | None = None
    _fetched: Held | None = None
    _name: str | None = None
    _identity: str | None = None
    _is_inherited = False

    def __init__(
        self,
        buffers: P2PBufferFactory,
        source: str | PublisherHandle,
        into: Any,
        device: DeviceLike | None,
        logger: logging.Logger | None,
        options: SubscribeOptions | None = None,
    ) -> None:
        """Finds the publisher. With `options` that may be a wait, and is left to `_begin`."""
        is_deferred, options = options is not None, options or SubscribeOptions()
        if into is not None and device is not None:
            raise ValueError("pass into or device, not both: the arrays of into have their devices")
        if not (options.rename is None or callable(options.rename)):
            raise TypeError(f"rename must be a function from key to key, not {options.rename!r}")
        self._device = None if device is None else registry.device(device)
        super().__init__(logger, "versions")
        self._buffers, self._options, self._turns = buffers, options, Turns()
        self._rules = Rules(options.rename, options.strict, options.cast, remedy="pass cast=True")
        self._label = None if options.label is None else str(options.label)
        self._arrays, self._has_into = into, into is not None
        self._target_arrays = Arrays(into) if self._has_into else None
        # A snapshot that has yet to be made into arrays
        self._shared: Callable[[], Any] | None = None
        self._meta: Callable[[], Any] = lambda: None
        self._version = self._restarts = self._pulls = self._partial_pulls = self._bytes_moved = 0
        self._base = 0  # the version of the arrays, unless an earlier run has made that
        self._skipped: list[Any] = []
        if not is_deferred:
            block(self._begin(source))

    def __repr__(self) -> str:
        named = f" to {self._name!r}" if self._name else ""
        return f"<Subscriber{named}, {'closed' if self._closed else f'at version {self._version}'}>"

    @property
    def arrays(self) -> Any:
        """What `into` is; or else a pytree like the publisher's, or None before the first pull."""
        with self._lock:
            if self._shared is not None:
                self._arrays, self._shared = self._shared(), None
            return self._arrays

    @property
    def version(self) -> int:
        """The version of `.arrays`. It is 0 while they are no whole version."""
        return self._version

    @property
    def meta(self) -> Any:
        """What the publisher has given with `.version`."""
        return self._meta() if self._version else None

    @property
    def latest_version(self) -> int:
        return block(self._group.latest()).number

    @property
    def restarts(self) -> int:
        """How often it has moved on to a publisher's successor."""
        return self._restarts

    @property
    def skipped(self) -> list[Any]:
        """The keys that only one side has, which `strict=False` leaves alone."""
        return list(self._skipped)

    def pull(
        self,
        timeout: float | None = None,
        *,
        version: int | None = None,
        whole: bool = False,
        load: Loader | None = None,
        verify: bool = False,
    ) -> int:
        """Waits for a newer version, makes `.arrays` the newest, and returns its number.

        With `version` it waits for that one, and raises `VersionGoneError` if there is a later one
        and nobody has fetched it. `whole` is for arrays that other code has written: it copies all
        of the newest version, and does not wait for a newer one. `verify` compares the arrays with
        the version afterwards, copies again once, and then raises `TransferError`.

        `load` gets the version in place of `.arrays`, as `Weights`: an iterator of keys and whole
        arrays.
        """
        return block(self._pull(timeout, PullOptions(version, whole, load, verify)))

    @on_callers_streams
    async def apull(
        self,
        timeout: float | None = None,
        *,
        version: int | None = None,
        whole: bool = False,
        load: Loader | None = None,
        verify: bool = False,
    ) -> int:
        return await suspend(self._pull(timeout, PullOptions(version, whole, load, verify)))

    def fetch(self, timeout: float | None = None, *, version: int | None = None) -> int:
        """Waits as `pull` does, brings that version to this host, and returns its number.

        It holds the version until it has pulled it or a later one, or fetches another. Meanwhile
        any subscriber can fetch or pull it by its number.
        """
        return block(self._fetch(timeout, version))

    async def afetch(self, timeout: float | None = None, *, version: int | None = None) -> int:
        return await suspend(self._fetch(timeout, version))

    def statistics(self) -> SubscriberStatistics:
        counts = self._pulls, self._partial_pulls, self._bytes_moved, self._group.bytes_fetched
        return SubscriberStatistics(*counts)

    # Finding a publisher

    def _begin(self, source: str | PublisherHandle) -> Steps["Subscriber"]:
        deadline = deadline_of(True, self._options.wait)
        info = SubscriberInfo.here(self._label)
        found = yield from group.until_found(source, info, deadline, self._check_open)
        is_remote = isinstance(source, PublisherHandle) and source.ticket.is_remote
        if self._options.reconnect and (not found.name or (is_remote and not hosts.names())):
            found.close()
            raise ValueError("reconnect=True needs a publisher that has a name, here or in names=")
        yield from self._follow(found)
        return self

    def _follow(self, found: Group) -> Steps[None]:
        """Takes up a publisher, or its successor. The group before it ends with its last user."""
        if self._identity == found.identity:  # another thread has been quicker
            return
        wholes = Wholes(found.manifest, self._buffers)
        try:
            if self._has_into:
                yield from calling(Caller().call, self._present, found)
            else:
                yield from calling(wholes.check_for_holes)
            self._check_open()
        except BaseException:
            found.close()
            raise
        self._restarts += self._identity is not None
        self._group, self._wholes, self._identity = found, wholes, found.identity
        self._name, self._base, self._fetched = found.name, 0, None

    def _follow_successor(self, deadline: float) -> Steps[None]:
        """Looks once whether the name leads to another run."""
        info = SubscriberInfo.here(self._label)
        with contextlib.suppress(StaleHandleError, PeerLostError):
            found = yield from calling(group.find, self._name, info, group.patience_until(deadline))
            if found.identity != self._identity:
                yield from group.connected(found)
                yield from self._turns.take(self._follow(found), deadline)

    # Taking a version

    def _take(
        self, asked: int | None, again: bool, pinned: bool, deadline: float, patient: bool = True
    ) -> Steps[Held | None]:
        """Returns None if the arrays hold the version that is asked for, unless `again`.

        Unless it is `patient`, it follows a successor if that is there already, and only then.
        """
        asked = None if asked is None else at_least(1, "version", asked)
        while True:
            self._check_open()
            fetched = self._fetched  # of an earlier run, if another thread has just moved on
            if fetched and fetched.number == asked and fetched.group is self._group:
                return fetched
            if self._options.reconnect and (yield from self._group.ending(deadline)):
                # A successor may use the number of a fetched version for other weights.
                stays = patient and asked and (yield from self._group.is_fetched(asked, deadline))
                if not stays:
                    yield from self._follow_successor(deadline)
            if asked == self._base and not again:
                return None
            (source := self._group).recall()
            least = asked or (1 if again else self._base + 1)
            try:
                return (yield from source.take(least, asked is not None, pinned, deadline))
            except (ShutDown, PeerLostError, VersionGoneError) as error:
                if not (patient and self._options.reconnect):
                    raise
                if isinstance(error, VersionGoneError) and not (yield from source.ending(deadline)):
                    raise
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(f"no successor has come in time, after: {error}") from None
            yield Pause(min(left, group.POLL_SECONDS))

    def _fetch(self, timeout: float | None, asked: int | None) -> Steps[int]:
        try:
            held = yield from self._take(asked, asked is not None, True, deadline_of(True, timeout))
        except VersionGoneError:
            if asked != self._base:
                raise
            return self._base
        assert held is not None
        self._fetched = held
        return held.number

    def _pull(self, timeout: float | None, options: PullOptions) -> Steps[int]:
        deadline = deadline_of(True, timeout)
        if options.load is not None and (self._has_into or not callable(options.load)):
            error = ValueError if self._has_into else TypeError
            raise error("load is a function that takes the place of into; subscribe without that")
        if self._rules.rename and not (self._has_into or options.load):
            raise ValueError("rename is for the keys of into, or of load; pass one of those")
        again = options.whole or (options.verify and options.version is not None)
        while held := (yield from self._take(options.version, again, False, deadline)):
            if (yield from self._turns.take(self._adopt(held, options, again, deadline), deadline)):
                break
        return self._version

    def _adopt(self, held: Held, options: PullOptions, again: bool, deadline: float) -> Steps[bool]:
        """Makes the arrays that version. Returns False if it has to be taken anew."""
        number, start, source = held.number, time.monotonic(), held.group
        if source is not self._group:
            return False
        if options.version is None and number < self._base + (not again):
            return True  # another thread has been quicker
        meta = functools.cache(functools.partial(pickle.loads, held.meta or b"N."))
        if options.load:
            self._forget(own_arrays=True)
            if self._loading is None or self._loading.wholes is not self._wholes:
                self._loading = Loading(self._wholes, self._rules, self._device, self._buffers)
            before = self._loading.bytes_moved
            result = yield from calling(Caller().call, options.load, Weights(self._loading, held))
            if isinstance(result, Awaitable | Iterator):
                raise TypeError(
                    f"load has returned a {type(result).__name__}, which nothing would run; pass "
                    "a plain function that loads the arrays before it returns"
                )
            self._bytes_moved += self._loading.bytes_moved - before
        elif self._has_into or not (self._device is None or self._wholes.lie_on(self._device)):
            target, pytree = self._present(source)
            if not source.suffices(held):  # `into` has changed since it was fetched
                self._fetched = None
                return False
            yield from self._copy(held, target, pytree, options, deadline)
        else:
            shared, nbytes = yield from self._wholes.all_at_once(held, deadline)
            with self._lock:  # in one statement, which Ctrl-C cannot split
                self._arrays, self._shared, self._meta, self._version = None, shared, meta, number
            self._bytes_moved += nbytes
        self._meta, self._version, self._base = meta, number, number
        self._pulls += 1
        if (fetched := self._fetched) and fetched.number <= number:
            self._fetched = None
        source.recall()
        source.report(number)
        _tracing.note("versions", f"pull of {number}", start, publisher=source.name)
        return True

    # Copying

    def _copy(
        self, held: Held, target: PullTarget, pytree: Pytree, options: PullOptions, deadline: float
    ) -> Steps[None]:
        snapshot = held.snapshot()
        yield from target.check_ties(snapshot)
        changes = held.changes_since(self._base) if self._base and not options.whole else None
        if changes and not target.is_untouched(pytree):
            changes = None
        for each in live_components():  # this one, and any other that follows into these arrays
            if isinstance(each, Subscriber) and each._follows_into(target):
                each._forget()
        is_repeated = False
        while True:
            transfer, nbytes = yield from target.fill(pytree, snapshot, changes, deadline)
            self._bytes_moved += nbytes
            if not (changes or options.verify):
                break
            wrong = yield from target.differing(pytree, snapshot, sampled=not options.verify)
            if wrong is None:
                break
            if is_repeated:
                raise TransferError(
                    f"{target.name(wrong)} differs from version {held.number} after two copies; "
                    "let no other code write it during a pull"
                )
            changes, is_repeated = None, True
        self._partial_pulls += changes is not None
        is_slow = changes is None and 0 < transfer.plan.gb_per_s < _DELTAS_BELOW_GB_PER_S
        if is_slow and target.takes_deltas.any():
            held.group.ask_for_deltas()

    def _present(self, source: Group) -> tuple[PullTarget, Pytree]:
        """Returns the arrays to write as they are now, and the plan for them."""
        manifest, target = source.manifest, self._pull_target
        is_new = target is None or target.manifest is not manifest
        if not self._has_into and (target is None or target.manifest.keys[:2] != manifest.keys[:2]):
            assert self._device is not None
            self._forget(own_arrays=True)
            self._arrays = self._wholes.allocate(self._device)
            self._target_arrays = Arrays(self._arrays, self._device)
        assert self._target_arrays is not None
        pytree = self._target_arrays.present()
        if (
            target is None
            or is_new
            or (pytree.layout is not target.layout and pytree.layout != target.layout)
        ):
            rules = self._rules if self._has_into else Rules()
            target = PullTarget(manifest, pytree, rules, self._buffers)
            check_own_memory(self._target_arrays, pytree, target.skipped)
            if self._has_into:
                source.want(target.source_runs)
            self._pull_target, self._skipped = target, target.skipped
        for shared in target.in_shared_memory[:1] if self._is_inherited and self._has_into else ():
            raise ValueError(
                f"in into, {target.name(shared)} is in shared memory, so a pull in this forked "
                "child would write its parent's array; subscribe anew here"
            )
        return target, pytree

    def _follows_into(self, target: PullTarget) -> bool:
        return (own := self._pull_target) is not None and (
            own is target or target.shares_memory(own)
        )

    def _forget(self, *, own_arrays: bool = False) -> None:
        """Notes that the arrays are no whole version, or with `own_arrays` lets go of them."""
        had_version, self._version, self._base = self._base, 0, 0
        if own_arrays:
            with self._lock:
                self._arrays = self._shared = self._pull_target = self._target_arrays = None
        if had_version:
            with contextlib.suppress(ClosedError):
                self._group.report(0)

    def _after_fork(self) -> None:
        super()._after_fork()
        self._turns, self._is_inherited = Turns(), True
        if self._pull_target is not None and not self._has_into:  # it is in the parent's pool
            self._base = 0  # so that nothing is reported yet
            self._forget(own_arrays=True)

    def _release(self) -> None:
        self._pull_target = self._target_arrays = self._fetched = None
        if self._identity is not None:
            self._group.recall(BRIEFLY)
            self._group.close()


# What the layers above need of a subscriber, and users do not.


def pulling(subscriber: Subscriber, timeout: float | None, **options: Any) -> Steps[int]:
    return subscriber._pull(timeout, PullOptions(**options))


def fetching(subscriber: Subscriber, timeout: float | None, version: int | None) -> Steps[int]:
    return subscriber._fetch(timeout, version)


def fetching_now(
    subscriber: Subscriber, timeout: float | None, version: int | None
) -> Steps[tuple[object, int]]:
    """Fetches for an engine, which serves nothing meanwhile. Returns the run, and the number.

    It waits for no successor, and without `version` for nothing: it takes the newest there is.
    """
    kept, subscriber._fetched = subscriber._fetched, None  # which may be of an earlier run
    held = yield from subscriber._take(version, True, True, deadline_of(True, timeout), False)
    del kept
    assert held is not None
    is_old = version is None and held.number == subscriber._base
    if is_old and (yield from held.group.ending(math.inf)):
        yield from held.group.latest(held.number + 1, 0)  # which raises why
    subscriber._fetched = held
    return held.group.identity, held.number


def following(subscriber: Subscriber, successor: PublisherHandle) -> Steps[None]:
    """Moves on to a publisher's successor, as `reconnect=True` does."""
    info = SubscriberInfo.here(subscriber._label)
    deadline = deadline_of(True, subscriber._options.wait)
    found = yield from group.until_found(successor, info, deadline, subscriber._check_open)
    yield from subscriber._turns.take(subscriber._follow(found))
