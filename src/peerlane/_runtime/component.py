"""The life cycle that every component shares: logging, closing and surviving a fork."""

import logging
import threading
import weakref
from collections.abc import Callable
from typing import Self, TypeVar

from peerlane._errors import ClosedError
from peerlane._runtime import process

_Result = TypeVar("_Result")
_Part = TypeVar("_Part", bound="Component")


async def in_thread(call: Callable[..., _Result], *args: object) -> _Result:
    """Awaits a blocking call. If the task is cancelled, the call's result is dropped."""
    import asyncio  # too slow for `import peerlane`

    return await asyncio.to_thread(call, *args)


class Closing:
    """Gives `aclose`, `with` and `async with` to a handle that has `close`."""

    __slots__ = ()

    def close(self) -> None:
        raise NotImplementedError

    async def aclose(self) -> None:
        """This is the async version of `close`."""
        self.close()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _check_open(self) -> None:
        """Raises if a `with` block must not begin."""


class Component:
    def __init__(self, logger: logging.Logger | None, area: str) -> None:
        self._log = logger if logger is not None else logging.getLogger(f"peerlane.{area}")
        self._given_logger = logger
        self._lock = threading.RLock()
        self._closed = False
        self._parts: list[Component] = []
        _live[id(self)] = self

    @property
    def closed(self) -> bool:
        """This is true once `close` has been called."""
        return self._closed

    def close(self) -> None:
        """Lets pending transfers finish, and then frees what is no longer in use.

        Buffers and arrays that you still hold stay valid. Transfers that still wait for a future
        are cancelled, and Ctrl-C cancels all that are left. Closing again does nothing, and
        starting new work raises `ClosedError`.
        """
        try:
            self._close()
        except KeyboardInterrupt:
            self._abandon()
            self._close()
            raise

    async def aclose(self) -> None:
        """This is the async version of `close`. Cancelling it cancels the remaining transfers."""
        try:
            await in_thread(self.close)
        except BaseException:
            self._abandon()
            raise

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._abandon()
        self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        import asyncio

        if isinstance(error, KeyboardInterrupt | asyncio.CancelledError):
            self._abandon()
        await self.aclose()

    def _own(self, part: _Part) -> _Part:
        """Closes `part` along with this component, before the parts that were owned earlier."""
        self._parts.append(part)
        return part

    def _closed_error(self) -> ClosedError:
        return ClosedError(f"the {type(self).__name__} is closed")

    def _check_open(self) -> None:
        if self._closed:
            raise self._closed_error()

    def _close(self) -> None:
        with self._lock:
            self._closed = True
        self._release()
        for part in reversed(self._parts):
            part._close()

    def _release(self) -> None:
        """Ends this component's own work. It may be called again, and from several threads."""

    def _abandon(self) -> None:
        """Cancels pending work, so that closing is quick."""
        for part in self._parts:
            part._abandon()

    def _after_fork(self) -> None:
        """Runs in a forked child, which has no other thread to release a lock."""
        self._lock = threading.RLock()


_live: weakref.WeakValueDictionary[int, Component] = weakref.WeakValueDictionary()


def live_components() -> list[Component]:
    return [component for ref in _live.valuerefs() if (component := ref()) is not None]


def _restart_components() -> None:
    for component in live_components():
        component._after_fork()


process.on(process.InChild.COMPONENTS, _restart_components)
