"""Ray: a fabric for each actor, and subscribers and queues that outlast an actor's restart."""

import contextlib
import importlib
import logging
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, ClassVar, TypeVar

from peerlane._devices.callers import on_callers_streams
from peerlane._devices.registry import DeviceLike
from peerlane._errors import ClosedError, PeerlaneError, PeerLostError, ShutDown, StaleHandleError
from peerlane._fabric import Fabric
from peerlane._native import Role
from peerlane._network.agent import ip_of
from peerlane._network.remote.queues import RemoteQueue
from peerlane._queues.queue import P2PMessageQueue
from peerlane._runtime.component import Component, in_thread
from peerlane._runtime.waiting import SIGNAL_SECONDS, deadline_after, seconds_until
from peerlane._versions.slot import PublisherHandle
from peerlane._versions.subscriber import Subscriber

try:
    ray = importlib.import_module("ray")
except ImportError as error:
    raise ImportError(f'{error}; this needs Ray: pip install "peerlane[ray]"') from error

__all__ = ["ActorQueue", "ActorSubscriber", "default_fabric"]

_Result = TypeVar("_Result")


class _Process(Component):
    """This process's fabric, and what it has been told about the network."""

    fabric: Fabric | None = None
    network: bool | str | None = None
    interface: str | None = None


_process = _Process(None, "ray")


def default_fabric(network: bool | str | None = None, network_timeout: float = 10.0) -> Fabric:
    """This process's fabric. If it has been closed, a new one.

    `network` is an interface, True for the one with Ray's node address, or False. None is what an
    earlier call has said, and else False. Trusted networks only: NIXL has no authentication, so
    whoever reaches its port can read and write the whole process.
    """
    if not isinstance(network, bool | str | None):
        raise TypeError(f"network must be an interface's name, a bool or None, not {network!r}")
    with _process._lock:
        if _process.fabric is None or _process.fabric.closed:
            _process.fabric, _process.interface = Fabric(), None
        wish = _process.network if network is None else network
        if _process.interface is None:
            if interface := _interface(wish):
                # The network is the whole process's, so it can join a fabric that is in use.
                end = Fabric(["cpu:0"], network=interface, network_timeout=network_timeout)
                _process.fabric._own(end)
                _process.interface = interface
        elif network is not None and _interface(network) != _process.interface:
            raise ValueError(
                f"the network is on already, on {_process.interface}; "
                f"say network={network!r} in the first call, or close the fabric"
            )
        _process.network = wish
        return _process.fabric


def _interface(network: bool | str | None) -> str | None:
    if network is not True:
        return network or None
    if not ray.is_initialized():
        raise ValueError("this process has not joined a Ray cluster; call ray.init() first")
    address = ray.util.get_node_ip_address()
    for _, name in socket.if_nameindex():
        if ip_of(name) == address:
            return name
    raise ValueError(f"no interface has Ray's node address, {address}; name one as network=")


class _Follower(Component):
    """Uses what an actor's method returns, and calls the method again after a loss.

    If the answer is new, the actor has been restarted, and the work goes on with that. If it is the
    same, the loss was something else, such as a cut link, and is raised.
    """

    _LOSSES: ClassVar[tuple[type[Exception], ...]] = PeerLostError, StaleHandleError, ClosedError

    def __init__(self, method: Any, logger: logging.Logger | None) -> None:
        if not isinstance(method, ray.actor.ActorMethod):
            raise TypeError(f"pass an actor's method, uncalled, as trainer.weights; not {method!r}")
        super().__init__(logger, "ray")
        self._method, self._name = method, f"the actor's {method._method_name}()"
        self._answer: Any = None
        self._identity: object = None
        self._doubt: Exception | None = PeerLostError()  # why the answer may be out of date
        self._question: Any = None  # which outlasts a timeout, so that short ones make progress
        self._restarts = 0

    def __repr__(self) -> str:
        state = "closed" if self._closed else "not connected" if self._doubt else "connected"
        return f"<{type(self).__name__} of {self._name}, {state}>"

    @property
    def restarts(self) -> int:
        """How often it has moved on to a successor."""
        return self._restarts

    def _identify(self, answer: Any) -> object:
        """Checks an answer, and gives what tells it from its successors."""
        raise NotImplementedError

    def _let_go(self) -> None:
        """Of the present answer."""
        raise NotImplementedError

    def _call(self, use: Callable[[Any, float | None], _Result], timeout: float | None) -> _Result:
        deadline, failure = deadline_after(timeout), None
        while True:
            while not self._settle(deadline):
                pass
            answer = self._untried(failure)
            try:
                return use(answer, seconds_until(deadline))
            except self._LOSSES as error:
                failure = self._suspect(answer, error)

    async def _acall(
        self, use: Callable[[Any, float | None], Awaitable[_Result]], timeout: float | None
    ) -> _Result:
        deadline, failure = deadline_after(timeout), None
        while True:
            while self._doubt and not await in_thread(self._settle, deadline):
                pass
            answer = self._untried(failure)
            try:
                return await use(answer, seconds_until(deadline))
            except self._LOSSES as error:
                failure = self._suspect(answer, error)

    def _untried(self, failure: tuple[Any, Exception] | None) -> Any:
        self._check_open()
        if failure and failure[0] is self._answer:
            raise failure[1]
        return self._answer

    def _suspect(self, answer: Any, error: Exception) -> tuple[Any, Exception]:
        """A `ClosedError` may mean that another thread has moved on already."""
        with self._lock:
            if answer is self._answer and not isinstance(error, ClosedError):
                self._doubt = error
        return answer, error

    def _settle(self, deadline: float) -> bool:
        """Waits a moment for the actor's answer, and says whether the doubt is gone."""
        with self._lock:
            self._check_open()
            if self._doubt is None:
                return True
            if self._question is None:
                default_fabric()
                # Ray repeats the call through restarts, until the actor is dead for good.
                self._question = self._method.options(max_task_retries=-1).remote()
            question = self._question
        left = max(0.0, deadline - time.monotonic())
        if not ray.wait([question], timeout=min(left, SIGNAL_SECONDS))[0]:
            if left:
                return False
            raise PeerLostError(
                f"{self._name} has not answered in time: the actor is starting, out of reach, or "
                "busy and without max_concurrency; call again to go on waiting"
            )
        with self._lock:
            if self._question is question:
                self._question = None
                self._take(self._read(question))
            return self._doubt is None

    def _read(self, question: Any) -> Any:
        try:
            return ray.get(question)
        except ray.exceptions.RayActorError as error:
            kind = ShutDown if isinstance(self._doubt, ShutDown) else PeerLostError
            raise kind(f"{self._name} is gone: Ray will not restart the actor") from error
        except ray.exceptions.RaySystemError as error:
            if isinstance(error.client_exc, PeerlaneError):  # from unpickling
                raise error.client_exc from None
            raise

    def _take(self, answer: Any) -> None:
        if (identity := self._identify(answer)) != self._identity:
            if self._answer is not None:
                self._log.info("%s has a successor, after: %s", self._name, self._doubt)
                self._restarts += 1
                self._let_go()
            self._answer, self._identity = answer, identity
        self._doubt = None

    def _release(self) -> None:
        with self._lock:
            self._question = None
            if self._answer is not None:
                self._let_go()


class ActorSubscriber(_Follower):
    """Follows the publisher that an actor's `method` returns, and after a restart its successor.

    It connects at its first pull. `into` and `device` are those of `subscribe`.
    """

    _LOSSES = *_Follower._LOSSES, ShutDown

    def __init__(
        self,
        method: Any,
        into: Any = None,
        device: DeviceLike | None = None,
        *,
        logger: logging.Logger | None = None,
    ) -> None:
        super().__init__(method, logger)
        self._into, self._device, self._arrays = into, device, into
        self._subscriber: Subscriber | None = None
        self._version = 0  # of `_arrays`, between two subscribers

    @property
    def arrays(self) -> Any:
        subscriber = self._subscriber
        return subscriber.arrays if subscriber and subscriber.version else self._arrays

    @property
    def version(self) -> int:
        """Of `.arrays`. A successor counts anew."""
        subscriber = self._subscriber
        return subscriber.version if subscriber else self._version

    def pull(self, timeout: float | None = None, **options: Any) -> int:
        """As a `Subscriber`'s. `PeerLostError` if the actor does not answer within `timeout`."""
        return self._call(
            lambda handle, left: self._subscribed(handle).pull(left, **options), timeout
        )

    @on_callers_streams
    async def apull(self, timeout: float | None = None, **options: Any) -> int:
        async def pull(handle: PublisherHandle, left: float | None) -> int:
            subscriber = self._subscriber or await in_thread(self._subscribed, handle)
            return await subscriber.apull(left, **options)

        return await self._acall(pull, timeout)

    def _subscribed(self, handle: PublisherHandle) -> Subscriber:
        with self._lock:
            if self._closed or handle is not self._answer:
                raise self._closed_error()
            if self._subscriber is None:
                subscribe = default_fabric().coherence.subscribe
                self._subscriber = subscribe(handle, self._into, self._device)
            return self._subscriber

    def _identify(self, answer: Any) -> object:
        if not isinstance(answer, PublisherHandle):
            raise TypeError(f"{self._name} must return a publisher or its handle, not {answer!r}")
        return answer.ticket.key

    def _let_go(self) -> None:
        if subscriber := self._subscriber:
            self._arrays, self._version, self._subscriber = self.arrays, self.version, None
            subscriber.close()


class ActorQueue(_Follower):
    """The queue that an actor's `method` returns, and after a restart its successor.

    It connects at its first use. The messages in a dead actor's queue may be lost. Calls raise
    `PeerLostError` if the actor does not answer within `timeout`.
    """

    def __init__(self, method: Any, *, logger: logging.Logger | None = None) -> None:
        super().__init__(method, logger)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._method,)

    def put(self, message: Any, block: bool = True, timeout: float | None = None) -> None:
        timeout = timeout if block else 0
        self._call(lambda queue, left: _heard(queue).put(message, True, left), timeout)

    @on_callers_streams
    async def aput(self, message: Any, timeout: float | None = None) -> None:
        await self._acall(lambda queue, left: _heard(queue).aput(message, left), timeout)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        return self._call(lambda queue, left: queue.get(True, left), timeout if block else 0)

    async def aget(self, timeout: float | None = None) -> Any:
        return await self._acall(lambda queue, left: queue.aget(left), timeout)

    def __iter__(self) -> Iterator[Any]:
        """Ends when the queue has been shut down and is drained."""
        with contextlib.suppress(ShutDown):
            while True:
                yield self.get()

    async def __aiter__(self) -> AsyncIterator[Any]:
        with contextlib.suppress(ShutDown):
            while True:
                yield await self.aget()

    def _identify(self, answer: Any) -> object:
        if isinstance(answer, RemoteQueue):
            return answer._ticket.key, answer._spec.index
        if not isinstance(answer, P2PMessageQueue):
            raise TypeError(f"{self._name} must return a queue, not {answer!r}")
        return answer._open_file().key, answer._spec.index

    def _let_go(self) -> None:
        self._answer.close()


def _heard(queue: Any) -> Any:
    """A queue in shared memory outlives its receiver, and would only say so once it is full."""
    if isinstance(queue, P2PMessageQueue):
        channel, _ = queue._join(Role.SENDS)
        channel.sweep(False)
        queue._report_death(Role.SENDS, *channel.deaths(Role.RECEIVES))
    return queue
