"""`Versions`: makes a coherence manager's publishers and subscribers, and closes them with it."""

import logging
import weakref
from typing import Any, TypeVar

from peerlane._buffers.context import Context
from peerlane._devices.registry import DeviceLike
from peerlane._runtime.component import Component
from peerlane._runtime.waiting import Steps
from peerlane._versions.publisher import Publisher
from peerlane._versions.ranks import PublisherHandle
from peerlane._versions.subscriber import SubscribeOptions, Subscriber

_End = TypeVar("_End", Publisher, Subscriber)


class Versions(Component):
    def __init__(self, context: Context, logger: logging.Logger | None) -> None:
        super().__init__(logger, "versions")
        self._context = context
        self._ends: weakref.WeakSet[Publisher | Subscriber] = weakref.WeakSet()

    def publish(self, arrays: Any, name: str | None, **options: Any) -> Steps[Publisher]:
        made = Publisher(
            self._context.scheduler, arrays, name, logger=self._given_logger, **options
        )
        return self._adopt((yield from made._begin()))  # noqa: SLF001

    def subscribe(
        self,
        source: str | PublisherHandle,
        into: Any,
        device: DeviceLike | None,
        options: SubscribeOptions,
    ) -> Steps[Subscriber]:
        made = Subscriber(self._context.buffers, source, into, device, self._given_logger, options)
        return (yield from self._adopt(made)._begin(source))  # noqa: SLF001

    def publishers(self) -> list[Publisher]:
        with self._lock:
            return [end for end in self._ends if isinstance(end, Publisher)]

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
