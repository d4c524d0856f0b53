"""Keeps Ctrl-C out of bookkeeping, where half a change would leak memory or give wrong bytes."""

import _signal  # type: ignore[import-not-found]  # `signal` adds microseconds to each call
import contextlib
import functools
import operator
import threading
import time
import weakref
from collections.abc import Callable
from signal import SIGINT
from types import FrameType
from typing import Any

from peerlane import _native
from peerlane._runtime import process

_Handler = Callable[[int, FrameType | None], object]

_PATIENCE_SECONDS = 1.0
_set_handler = functools.partial(_native.keeping_sigint_action, _signal.signal)

_swallowed = threading.local()

# All of this is the main thread's, since no other runs handlers.
_replaced: list[_Handler | None] = []  # for each `hold` that has not been released
_noted_at: list[float] = []


def hold() -> None:
    """Puts Ctrl-C off until `release`. One that is repeated a second later gets through."""
    if threading.current_thread() is not threading.main_thread():
        return
    handler = _signal.getsignal(SIGINT)
    if handler is _note or not callable(handler):
        handler = None
    else:
        _noted_at.clear()
        try:
            _set_handler(_note)
        except ValueError:  # an embedded interpreter has another idea of the main thread
            handler = None
    _replaced.append(handler)


def release() -> None:
    if _replaced and threading.current_thread() is threading.main_thread():
        handler = _replaced.pop()
        if handler is not None:
            _set_handler(handler)
            if _noted_at:
                handler(SIGINT, None)


def let_through() -> None:
    """Raises a Ctrl-C that has been put off, unless an outer caller has a hold too."""
    if len(_replaced) == 1 and _noted_at and threading.current_thread() is threading.main_thread():
        _deliver()


class Held:
    def __enter__(self) -> None:
        hold()

    def __exit__(self, *exception: object) -> None:
        release()


def _deliver() -> None:
    if _replaced and (handler := _replaced[0]):
        _noted_at.clear()
        handler(SIGINT, None)


def _note(number: int, frame: FrameType | None) -> None:
    _noted_at.append(now := time.monotonic())
    if now > _noted_at[0] + _PATIENCE_SECONDS:
        _deliver()


def keep_swallowed(error: BaseException | None) -> None:
    """Keeps an error, perhaps Ctrl-C, that another library is about to swallow."""
    _swallowed.error = error


def raise_swallowed() -> None:
    if (error := vars(_swallowed).pop("error", None)) is not None:
        raise error


def destructor_that_calls(attribute: str) -> Any:
    """Returns a `__del__` that runs no bytecode, since a Ctrl-C within a destructor is lost."""
    return property(operator.attrgetter(attribute))


class InsistentExit:
    """An `__exit__` that is called again, if Ctrl-C has left its manager's `is_open` true.

    A Ctrl-C during a long copy at the end of a block is raised at the very start of `__exit__`,
    where no `try` can catch it. But the `with` statement then drops what it has called.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, manager: Any, kind: object = None) -> Callable[..., None]:
        if manager is None:
            return self._method
        call = functools.partial(self._method, manager)
        if not manager.is_open:  # a `with` looks it up before it enters
            manager.exit_watch = weakref.ref(call, functools.partial(self._insist, manager))
        return call

    def _insist(self, manager: Any, _: object) -> None:
        manager.exit_watch = None
        if manager.is_open:
            with contextlib.suppress(Exception):  # the interrupt is the error to report
                self._method(manager)


def _release_in_child() -> None:
    handlers = [handler for handler in _replaced if handler]
    _replaced.clear()
    if handlers:
        _set_handler(handlers[0])


process.on(process.InChild.MODULES, _release_in_child)
