"""`Versions`: makes a coherence manager's publishers and subscribers, and closes them with it."""

import logging
import weakref
from typing import Any, TypeVar

from peerlane._buffers.context import Context
from peerlane._devices.registry import DeviceLike
from peerlane._runtime.component import Component
from peerlane._runtime.waiting import Steps
from peerlane._versions.publisher import Delta, Publisher
from peerlane._versions.slot import PublisherHandle
from peerlane._versions.subscriber import Subscriber

_End = TypeVar("_End", Publisher, Subscriber)


class Versions(Component):
    def __init__(self, context: Context, logger: logging.Logger | None) -> None:
        super().__init__(logger, "versions")
        self._context = context
        self._ends: weakref.WeakSet[Publisher | Subscriber] = weakref.WeakSet()

    def publish(
        self, arrays: Any, name: str | None, delta: Delta, device: DeviceLike | None
    ) -> Steps[Publisher]:
        made = Publisher(self._context.scheduler, arrays, name, delta, device, self._given_logger)
        return self._adopt((yield from made._begin()))  # noqa: SLF001

    def subscribe(
        self, source: str | PublisherHandle, into: Any, device: DeviceLike | None
    ) -> Subscriber:
        return self._adopt(
            Subscriber(self._context.buffers, source, into, device, self._given_logger)
        )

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
