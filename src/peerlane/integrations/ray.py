"""Ray: a fabric for each actor, and subscribers and queues that outlast an actor's restart."""

import importlib
import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar, Unpack

from peerlane import _fabric
from peerlane._channels.endpoint import Endpoint
from peerlane._channels.options import QueueMode, Spec
from peerlane._devices.callers import on_callers_streams
from peerlane._devices.registry import DeviceLike
from peerlane._errors import ClosedError, PeerlaneError, PeerLostError, ShutDown, StaleHandleError
from peerlane._fabric import Fabric
from peerlane._native import Role
from peerlane._network import interfaces
from peerlane._queues.backend import Backend, Forwarding, Loan
from peerlane._queues.local import LocalQueue
from peerlane._queues.queue import Message, P2PMessageQueue, backend_of
from peerlane._runtime.component import Component
from peerlane._runtime.waiting import (
    SIGNAL_SECONDS,
    Steps,
    block,
    calling,
    deadline_after,
    seconds_until,
    suspend,
)
from peerlane._versions.ranks import PublisherHandle
from peerlane._versions.subscriber import (
    PullKeywords,
    SubscribeKeywords,
    SubscribeOptions,
    Subscriber,
    fetching,
    following,
    pulling,
)

try:
    ray = importlib.import_module("ray")
except ImportError as error:
    raise ImportError(f'{error}; this needs Ray: pip install "peerlane[ray]"') from error

__all__ = ["ActorQueue", "ActorSubscriber", "default_fabric"]

_Result = TypeVar("_Result")


def default_fabric(
    network: bool | str | None = None, network_timeout: float = 10.0, names: Any = None
) -> Fabric:
    """Returns the process's `peerlane.default_fabric()`, and can turn on its network for Ray.

    On several nodes, every actor and task has to turn the network on before it makes or uses a
    handle. Do that on trusted networks only. NIXL has no authentication, so whoever reaches its
    port can read and write all of the process's memory.

    Args:
        network: True for the interface that has Ray's address for this node, the name of an
            interface, or False for no network. None keeps what an earlier call has chosen, and
            otherwise means False.
        network_timeout: How many seconds another host may be silent before it counts as lost. It
            applies only in the call that turns the network on.
        names: A directory that all hosts see, or a `torch.distributed.Store`, as for
            `peerlane.Fabric`.

    Raises:
        ValueError: `network` is True before `ray.init()`, there is no such interface, or the
            network is already on with another setting.
        DeviceError: NIXL is not installed, or cannot use the interface.
    """
    if not isinstance(network, bool | str | None):
        raise TypeError(f"network must be an interface's name, a bool or None, not {network!r}")
    interface = _ray_interface() if network is True else network
    return _fabric.default_fabric(interface, network_timeout, names)


def _ray_interface() -> str:
    if not ray.is_initialized():
        raise ValueError("this process has not joined a Ray cluster; call ray.init() first")
    address = ray.util.get_node_ip_address()
    for name in interfaces.all_names():
        if address in interfaces.addresses_of(name):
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
        self._method, self._name = method, f"the actor's {method._method_name}()"  # noqa: SLF001
        self._answer: Any = None
        self._identity: object = None
        self._doubt: Exception | None = PeerLostError()  # why the answer may be out of date
        self._question: Any = None  # which outlasts a timeout, so that short ones make progress
        self._restarts = 0

    def __repr__(self) -> str:
        return f"<{type(self).__name__}{self._state()}>"

    def _state(self) -> str:
        state = "closed" if self._closed else "not connected" if self._doubt else "connected"
        return f" of {self._name}, {state}"

    @property
    def restarts(self) -> int:
        """How many times the actor has returned a new object in place of a lost one."""
        return self._restarts

    def _identify(self, answer: Any) -> object:
        """Checks an answer, and gives what tells it from its successors."""
        raise NotImplementedError

    def _let_go(self) -> None:
        """Closes what has been made of the present answer."""
        raise NotImplementedError

    def _call(self, use: Callable[[Any], Steps[_Result]], deadline: float) -> Steps[_Result]:
        """Runs `use` on the actor's answer, and after a loss on its successor."""
        failure = None
        while True:
            while self._doubt and not (yield from calling(self._settle, deadline)):
                pass
            answer = self._untried(failure)
            try:
                return (yield from use(answer))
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
    """Subscribes to the publisher of a Ray actor, and follows the actor through restarts.

    A publisher's handle dies with its process, so this class takes the actor's method instead. It
    calls the method at the first `pull` or `fetch`, and again whenever the publisher is lost. The
    actor must be free to answer: if it has long calls, give it `max_concurrency`.

    Args:
        method: The actor's method that returns its `Publisher`, not called: `trainer.weights`.
        into: The arrays to update, as for `peerlane.subscribe`.
        device: The device for the subscriber's own copy, as for `peerlane.subscribe`.
        logger: The logger to use instead of `peerlane.ray`.
        **options: `rename`, `strict`, `cast`, `wait` and `label`, as for `peerlane.subscribe`.
            `reconnect` has no effect.

    Raises:
        TypeError: `method` is not a method of a Ray actor.

    Example:
        ```python
        import numpy as np
        import ray

        import peerlane as pl
        from peerlane.integrations.ray import ActorSubscriber

        @ray.remote(max_restarts=-1, max_concurrency=2)
        class Trainer:
            def __init__(self):
                self.publisher = pl.publish({"w": np.ones(4)})

            def weights(self):
                return self.publisher

        trainer, model = Trainer.remote(), {"w": np.zeros(4)}
        subscriber = ActorSubscriber(trainer.weights, into=model)
        assert subscriber.pull() == 1 and model["w"][0] == 1
        ```
    """

    _LOSSES = *_Follower._LOSSES, ShutDown  # noqa: SLF001

    def __init__(
        self,
        method: Any,
        into: Any = None,
        device: DeviceLike | None = None,
        *,
        logger: logging.Logger | None = None,
        **options: Unpack[SubscribeKeywords],
    ) -> None:
        super().__init__(method, logger)
        self._into, self._device = into, device
        self._options = SubscribeOptions(**options)._replace(reconnect=False)
        self._subscriber: Subscriber | None = None
        self._followed: PublisherHandle | None = None

    @property
    def arrays(self) -> Any:
        """The arrays that hold the pulled version, as for `Subscriber.arrays`."""
        return self._subscriber.arrays if self._subscriber else self._into

    @property
    def version(self) -> int:
        """The number of the pulled version, or 0. It can fall after the actor has restarted."""
        return self._subscriber.version if self._subscriber else 0

    @property
    def meta(self) -> Any:
        """The `meta` object that was published with `version`, or None while `version` is 0."""
        return self._subscriber.meta if self._subscriber else None

    @property
    def skipped(self) -> list[Any]:
        """The keys that only the publisher or only `into` has, which `strict=False` skips."""
        return self._subscriber.skipped if self._subscriber else []

    def pull(self, timeout: float | None = None, **options: Unpack[PullKeywords]) -> int:
        """Pulls a version as `Subscriber.pull` does, from the actor's present publisher.

        Args:
            timeout: How many seconds to wait for the actor and the version together. None waits
                without a limit.
            **options: `version`, `whole`, `load` and `verify`, as for `Subscriber.pull`.

        Returns:
            The number of the version that the subscriber now has.

        Raises:
            TimeoutError: The actor has answered, but no such version arrived in time.
            PeerLostError: The actor did not answer in time, in which case the next call goes on
                waiting. It is also raised if Ray will not restart the actor, or if the actor
                returns the same publisher that was lost.
            ShutDown: The publisher has closed, and the actor has no new one.
        """
        return block(self._use(pulling, timeout, options))

    @on_callers_streams
    async def apull(self, timeout: float | None = None, **options: Unpack[PullKeywords]) -> int:
        """This is the async version of `pull`. It is cancelled as `Subscriber.apull` is."""
        return await suspend(self._use(pulling, timeout, options))

    def fetch(self, timeout: float | None = None, *, version: int | None = None) -> int:
        """Holds a version for a later `pull`, as `Subscriber.fetch` does, and returns its number.

        It waits for the actor, and raises, as `pull` does.
        """
        return block(self._use(fetching, timeout, {"version": version}))

    async def afetch(self, timeout: float | None = None, *, version: int | None = None) -> int:
        """This is the async version of `fetch`. Cancelling it leaves the arrays unchanged."""
        return await suspend(self._use(fetching, timeout, {"version": version}))

    def _use(
        self, action: Callable[..., Steps[int]], timeout: float | None, options: Mapping[str, Any]
    ) -> Steps[int]:
        deadline = deadline_after(timeout)

        def use(handle: PublisherHandle) -> Steps[int]:
            subscriber = self._subscriber or (yield from calling(self._subscribed, handle))
            if self._followed is not handle:
                yield from following(subscriber, handle)
                self._followed = handle
            return (yield from action(subscriber, seconds_until(deadline), **options))

        return self._call(use, deadline)

    def _subscribed(self, handle: PublisherHandle) -> Subscriber:
        with self._lock:
            if self._closed or handle is not self._answer:
                raise self._closed_error()
            if self._subscriber is None:
                subscribe, options = default_fabric().coherence.subscribe, self._options._asdict()
                self._subscriber = subscribe(handle, self._into, self._device, **options)
                self._followed = handle
            return self._subscriber

    def _identify(self, answer: Any) -> object:
        if not isinstance(answer, PublisherHandle):
            raise TypeError(f"{self._name} must return a publisher or its handle, not {answer!r}")
        return answer.ticket.key

    def _let_go(self) -> None:
        if self._closed and self._subscriber:  # or else it goes on with the successor
            self._subscriber.close()


class ActorQueue(P2PMessageQueue[Message]):
    """Uses the queue of a Ray actor, and follows the actor through restarts.

    It has all the methods of a `P2PMessageQueue`, and can be pickled. It calls the actor's method
    at its first use, and again whenever the queue is lost. The actor must be free to answer: if it
    has long calls, give it `max_concurrency`.

    A call raises `PeerLostError` if the actor does not answer within the call's `timeout`, or if
    Ray will not restart the actor. Messages that were in a dead actor's queue may be lost. A reader
    or a stream stays with the queue on which it began.

    Args:
        method: The actor's method that returns its queue, not called: `trainer.rollouts`.
        logger: The logger to use instead of `peerlane.ray`.

    Raises:
        TypeError: `method` is not a method of a Ray actor.
    """

    def __init__(self, method: Any, *, logger: logging.Logger | None = None) -> None:
        self._follower = _QueueFollower(method, logger)
        self._attach(self._follower)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}{self._follower.describe()}>"

    @property
    def restarts(self) -> int:
        """How many times the actor has returned a new queue in place of a lost one."""
        return self._follower.restarts

    def __exit__(self, kind: object, error: object, traceback: object) -> None:  # type: ignore[override]
        self.close()

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:  # type: ignore[override]
        self.close()


class _QueueFollower(_Follower, Forwarding):
    """The backend of an `ActorQueue`, which passes each call on to the actor's present queue."""

    @property
    def spec(self) -> Spec:
        return self._present().spec

    @property
    def reader(self) -> int | None:
        return self._present().reader

    @property
    def mode(self) -> QueueMode:
        return self._present().mode

    @property
    def identity(self) -> object:
        return self._present().identity

    def deadline(self, block: object, timeout: Any) -> float:
        return deadline_after(timeout) if block and timeout != 0 else 0.0

    def reduce(self, kind: type) -> tuple[object, ...]:
        return kind, (self._method,)

    def check_open(self) -> None:
        self._check_open()

    def open_reader(self, number: int) -> Backend:
        """Returns a reader of the present queue, which follows no restart."""
        return self._present().open_reader(number)

    def stream_endpoints(self) -> tuple[Endpoint, Endpoint]:
        return self._present().stream_endpoints()

    def ask(self, name: str, *arguments: Any) -> Any:
        return block(self._use(lambda queue: calling(getattr(queue, name), *arguments), math.inf))

    def send_one(self, message: Any, deadline: float) -> Steps[None]:
        return self._use(lambda queue: _heard(queue).send_one(message, deadline), deadline)

    def send_many(self, messages: Any, deadline: float) -> Steps[None]:
        """Sends them singly, so that a successor gets just those that are left."""
        sent = 0
        try:
            for message in messages:
                yield from self.send_one(message, deadline)
                sent += 1
        except BaseException as error:
            vars(error)["sent"] = sent
            raise

    def lend(self, shape: Any, dtype: Any, deadline: float) -> Steps[Loan]:
        return self._use(lambda queue: _heard(queue).lend(shape, dtype, deadline), deadline)

    def receive_one(self, deadline: float, peek: bool) -> Steps[Any]:
        return self._use(lambda queue: queue.receive_one(deadline, peek), deadline)

    def receive_many(self, most: int, deadline: float) -> Steps[Any]:
        return self._use(lambda queue: queue.receive_many(most, deadline), deadline)

    def _use(self, use: Callable[[Backend], Steps[_Result]], deadline: float) -> Steps[_Result]:
        return self._call(lambda answer: use(backend_of(answer)), deadline)

    def _present(self) -> Backend:
        return block(self._call(lambda answer: calling(backend_of, answer), math.inf))

    def _closed_error(self) -> ClosedError:
        return ClosedError("the ActorQueue is closed")

    def _identify(self, answer: Any) -> object:
        if not isinstance(answer, P2PMessageQueue):
            raise TypeError(f"{self._name} must return a queue, not {answer!r}")
        return backend_of(answer).identity

    def _let_go(self) -> None:
        self._answer.close()

    def describe(self) -> str:
        return self._state()


def _heard(queue: Backend) -> Backend:
    """Checks for a dead receiver. A queue in shared memory would only say so once it is full."""
    if isinstance(queue, LocalQueue):
        queue.endpoint.check_peers(Role.SENDS)
    return queue
