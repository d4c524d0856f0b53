"""The half of the coherence manager that works between processes."""

import logging
import weakref
from typing import Any, TypeVar

from peerlane._buffers.factory import P2PBufferFactory
from peerlane._devices.callers import on_callers_streams
from peerlane._devices.registry import DeviceLike
from peerlane._runtime.component import Component, in_thread
from peerlane._runtime.waiting import Steps, block, suspend
from peerlane._versions.publisher import Delta, Publisher
from peerlane._versions.slot import PublisherHandle
from peerlane._versions.subscriber import Subscriber

_End = TypeVar("_End", Publisher, Subscriber)


class Versions(Component):
    """Its publishers and subscribers close with it."""

    _buffers: P2PBufferFactory

    def __init__(self, logger: logging.Logger | None, area: str) -> None:
        super().__init__(logger, area)
        self._ends: weakref.WeakSet[Publisher | Subscriber] = weakref.WeakSet()

    def publish(
        self,
        arrays: Any,
        name: str | None = None,
        *,
        delta: Delta = "auto",
        snapshot_device: DeviceLike | None = None,
    ) -> Publisher:
        """Makes version 1 of a nest of arrays, such as a `state_dict()`, for other processes.

        Versions are kept on `snapshot_device`, or by default where the arrays are. With `delta`,
        subscribers fetch only the elements that have changed; "auto" does that for slow links.
        """
        return self._adopt(block(self._publishing(arrays, name, delta, snapshot_device)))

    @on_callers_streams
    async def apublish(
        self,
        arrays: Any,
        name: str | None = None,
        *,
        delta: Delta = "auto",
        snapshot_device: DeviceLike | None = None,
    ) -> Publisher:
        return self._adopt(await suspend(self._publishing(arrays, name, delta, snapshot_device)))

    def subscribe(
        self,
        name_or_handle: str | PublisherHandle,
        into: Any = None,
        device: DeviceLike | None = None,
    ) -> Subscriber:
        """Follows a publisher. Each `pull` updates `into` in place, or else a copy on `device`.

        With neither, or on the snapshots' own device, a pull shares the snapshot instead.
        """
        self._check_open()
        logger = self._given_logger
        return self._adopt(Subscriber(self._buffers, name_or_handle, into, device, logger))

    async def asubscribe(
        self,
        name_or_handle: str | PublisherHandle,
        into: Any = None,
        device: DeviceLike | None = None,
    ) -> Subscriber:
        return await in_thread(self.subscribe, name_or_handle, into, device)

    def _publishing(
        self, arrays: Any, name: str | None, delta: Delta, device: DeviceLike | None
    ) -> Steps[Publisher]:
        self._check_open()
        scheduler = self._buffers._scheduler
        return Publisher(scheduler, arrays, name, delta, device, self._given_logger)._begin()

    def _adopt(self, end: _End) -> _End:
        with self._lock:
            self._ends.add(end)
            if self._closed:
                end.close()
                raise self._closed_error()
        return end

    def _release(self) -> None:
        for end in list(self._ends):
            end.close()
