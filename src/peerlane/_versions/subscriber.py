"""`Subscriber`: follows a publisher, one whole version at a time."""

import contextlib
import functools
import logging
import math
import pickle
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypedDict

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
    """A subscriber's counters, as `Subscriber.statistics` returns them."""

    pulls: int
    """The number of versions that the subscriber has pulled."""
    partial_pulls: int
    """The number of pulls that copied only what had changed."""
    bytes_moved: int
    """The bytes copied into the subscriber's arrays. Sharing a snapshot copies none."""
    bytes_fetched: int
    """The bytes fetched from other hosts, on behalf of all the subscribers on this host."""


class SubscribeOptions(NamedTuple):
    """The keywords of `subscribe`."""

    rename: Callable[[Any], Any] | None = None
    strict: bool = True
    cast: bool = False
    wait: float | None = 0
    reconnect: bool = False
    label: str | None = None


class SubscribeKeywords(TypedDict, total=False):
    """The fields of `SubscribeOptions`, with which a type checker checks a call."""

    rename: Callable[[Any], Any] | None
    strict: bool
    cast: bool
    wait: float | None
    reconnect: bool
    label: str | None


class PullOptions(NamedTuple):
    """The keywords of `pull`."""

    version: int | None = None
    whole: bool = False
    load: Loader | None = None
    verify: bool = False


class PullKeywords(TypedDict, total=False):
    """The fields of `PullOptions`, with which a type checker checks a call."""

    version: int | None
    whole: bool
    load: Loader | None
    verify: bool


class Subscriber(Component):
    """A subscriber receives a publisher's weights, one complete version at a time.

    Get one from `peerlane.subscribe`, and call `pull` whenever you are ready for new weights. A
    subscriber may join late, skip versions, stall or die without holding up the publisher. Call
    `close`, or use a `with` block, to disconnect.

    Several subscribers in one process may share the same `into`. A pull by one of them sets the
    others' `version` to 0.

    In a forked child, a subscriber with `device` starts again at version 0, with memory of its own.
    A subscriber whose `into` is in shared memory, such as a pool's, refuses to pull in the child,
    because that would overwrite the parent's arrays.
    """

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
        # With `options`, finding the publisher may mean waiting, so it is left to `_begin`.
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
        """The arrays that hold the pulled version.

        With `into`, this is that object. Otherwise it is a pytree with the publisher's structure,
        or None before the first pull and after a pull with `load`.
        """
        with self._lock:
            if self._shared is not None:
                self._arrays, self._shared = self._shared(), None
            return self._arrays

    @property
    def version(self) -> int:
        """The number of the version that was pulled last.

        It is 0 while the arrays hold no complete version: before the first pull, while a pull
        overwrites them, and after a pull that failed half-way.
        """
        return self._version

    @property
    def meta(self) -> Any:
        """The `meta` object that was published with `version`, or None while `version` is 0."""
        return self._meta() if self._version else None

    @property
    def latest_version(self) -> int:
        """The number of the publisher's newest complete version. Reading it pulls nothing."""
        return block(self._group.latest()).number

    @property
    def restarts(self) -> int:
        """How many times the subscriber has moved on to a restarted publisher."""
        return self._restarts

    @property
    def skipped(self) -> list[Any]:
        """The keys that only the publisher or only `into` has, which `strict=False` skips."""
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
        """Waits for a newer version than the subscriber has, and loads the newest one.

        The arrays get exactly one complete version, bit for bit. Do not run a forward pass on
        `into` during a pull. If a pull fails, either the arrays are unchanged or `version` is 0.

        If the publisher uses `changed` or `delta`, a pull copies only what has changed since the
        subscriber's version, which may be up to 16 versions old. It copies everything if PyTorch
        has counted a write to one of the tensors, or if samples of an array differ from the version
        afterwards. A write to a few elements can go unnoticed, so pass `whole=True` after one.

        Args:
            timeout: How many seconds to wait for the version. None waits without a limit, and 0
                takes only a version that is there already.
            version: The exact version to wait for, instead of the newest. If the subscriber has
                that version already, the call returns at once.
            whole: Whether to copy all of the newest version, without waiting for a newer one. Use
                it to restore arrays that other code has written to.
            load: A function that loads the version itself, such as a vLLM model's `load_weights`.
                It is called with a `Weights`, an iterator of `(key, array)` pairs, and must finish
                loading before it returns. The subscriber must have no `into`.
            verify: Whether to compare all of the arrays with the version after copying it. If they
                differ, the version is copied once more.

        Returns:
            The number of the version that the subscriber now has. With `reconnect=True`, the number
            can fall when the trainer restarts.

        Raises:
            TimeoutError: No such version arrived in time.
            VersionGoneError: A later version has replaced `version`, and no subscriber holds it
                with `fetch`.
            ShutDown: The publisher has closed, and has no newer version. With `reconnect=True`, the
                call waits for a new publisher instead.
            PeerLostError: The publisher has died, and left no newer version, or its host is silent.
                With `reconnect=True`, the call waits for a new publisher instead.
            ValueError: `into` no longer matches the published arrays, or two arrays that are tied
                in `into` differ in this version. Nothing has been written.
            TransferError: A copy failed, or `verify` still found a difference after the second
                copy.
            ClosedError: This subscriber is closed.

        Example:
            ```python
            import numpy as np

            import peerlane as pl

            trained, served = {"w": np.zeros(4)}, {"w": np.empty(4)}
            publisher = pl.publish(trained)
            subscriber = pl.subscribe(publisher.handle, into=served)

            trained["w"] += 1
            publisher.update(meta={"step": 100})
            assert subscriber.pull(timeout=60) == 2
            assert served["w"][0] == 1 and subscriber.meta == {"step": 100}

            try:
                subscriber.pull(timeout=0)  # polls between two requests
            except TimeoutError:
                pass  # there is nothing newer
            ```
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
        """This is the async version of `pull`.

        If it is cancelled, either the arrays are unchanged or `version` is 0 until the next pull.
        """
        return await suspend(self._pull(timeout, PullOptions(version, whole, load, verify)))

    def fetch(self, timeout: float | None = None, *, version: int | None = None) -> int:
        """Brings a version to this host and holds it for a later `pull`, without loading it.

        The arrays are not touched, so the model can go on serving. The subscriber holds the version
        until it pulls that version or a later one, or fetches another. Meanwhile, any subscriber
        can fetch or pull the version by its number, even after further updates.

        Use `fetch` to switch all ranks of a worker to the same version. Call `n = fetch()` on one
        rank and `fetch(version=n)` on the others. Once all have returned, call `pull(version=n)` on
        every rank.

        Args:
            timeout: How many seconds to wait for the version. None waits without a limit.
            version: The exact version to wait for. By default, the call waits for a newer version
                than the subscriber has pulled, and takes the newest.

        Returns:
            The number of the fetched version.

        Raises:
            TimeoutError: No such version arrived in time.
            VersionGoneError: A later version has replaced `version`, and no subscriber holds it.
            ShutDown: The publisher has closed, as for `pull`.
            PeerLostError: The publisher has died or is out of reach, as for `pull`.
        """
        return block(self._fetch(timeout, version))

    async def afetch(self, timeout: float | None = None, *, version: int | None = None) -> int:
        """This is the async version of `fetch`. Cancelling it leaves the arrays unchanged."""
        return await suspend(self._fetch(timeout, version))

    def statistics(self) -> SubscriberStatistics:
        """Returns this subscriber's counts of pulls and bytes."""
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
