"""Carries a caller's current GPU and streams into other threads, and across `await`.

Frameworks keep those for each thread. A worker thread starts without them, and in an event loop
any task can change them for all the others.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any, TypeVar, cast

from peerlane._devices.cuda import driver, frameworks
from peerlane._runtime import component
from peerlane._runtime.waiting import Steps, calling

_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Coroutine[Any, Any, Any]])


class Caller:
    """The GPU and the streams that are current in this thread now."""

    def __init__(self) -> None:
        self._torch = torch = frameworks.pytorch()
        if torch:
            self._gpu = torch.cuda.current_device()
            self._streams = list(map(torch.cuda.current_stream, range(torch.cuda.device_count())))
        self._cupy = cupy = frameworks.imported("cupy", "cuda") if _cupy_may_be_in_use() else None
        if cupy:
            self._cupy_gpu, self._cupy_stream = cupy.cuda.Device(), cupy.cuda.get_current_stream()

    def call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """Calls it, in any thread, with the caller's GPU and streams."""
        with self._made_current():
            return function(*arguments)

    @types.coroutine
    def resume(self, coroutine: Coroutine[Any, Any, _Result]) -> Generator[Any, Any, _Result]:
        """Awaits it. It starts with the caller's streams, and goes on with those that it left."""
        caller, step, given = self, coroutine.send, None
        while True:
            with caller._made_current():
                try:
                    awaited = step(given)
                except StopIteration as end:
                    return cast(_Result, end.value)
                finally:
                    given = None  # an exception would keep this frame, through its traceback
                caller = Caller()
            try:
                step, given = coroutine.send, (yield awaited)
            except BaseException as error:
                step, given = cast(Any, coroutine.throw), error

    @contextlib.contextmanager
    def _made_current(self) -> Iterator[None]:
        """Makes them current. It changes only what differs: naming a GPU makes a context on it."""
        with contextlib.ExitStack() as stack:
            if self._torch:
                cuda = self._torch.cuda
                # First, so that leaving a stream comes back to this GPU and not to the thread's.
                stack.enter_context(cuda.device(self._gpu))
                for stream in self._streams:
                    if stream != cuda.current_stream(stream.device_index):
                        stack.enter_context(cuda.stream(stream))
                stack.enter_context(cuda.device(self._gpu))
            if self._cupy:
                if self._cupy_gpu != self._cupy.cuda.Device():
                    stack.enter_context(self._cupy_gpu)
                if self._cupy_stream != self._cupy.cuda.get_current_stream():
                    stack.enter_context(self._cupy_stream)
            yield


async def in_thread(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Awaits a blocking call that has to see the caller's GPU and streams."""
    return await component.in_thread(Caller().call, function, *arguments)


def aside(function: Callable[..., _Result], *arguments: object) -> Steps[_Result]:
    """Makes a call that is too slow for a loop's thread, with the caller's GPU and streams."""
    return calling(Caller().call, function, *arguments)


def on_callers_streams(function: _Function) -> _Function:
    """Decorates a coroutine function, so that it runs with the streams that it was called with."""
    return cast(_Function, _OnCallersStreams(function))


class _OnCallersStreams:
    """A coroutine function that does some of its work when it is called, not when it is awaited."""

    def __init__(self, function: Any) -> None:
        self._function = function
        # With these, `inspect` takes it for the function, and knows that it gives a coroutine.
        names = *functools.WRAPPER_ASSIGNMENTS, "__code__", "__defaults__", "__kwdefaults__"
        functools.update_wrapper(self, function, names)

    def __get__(self, instance: object, owner: object = None) -> object:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        return cast(str, self._function.__qualname__)

    def __call__(self, *arguments: object, **keywords: object) -> object:
        if not frameworks.pytorch() and not _cupy_may_be_in_use():
            return self._function(*arguments, **keywords)
        return _run_as(Caller(), functools.partial(self._function, *arguments, **keywords))


async def _run_as(caller: Caller, start: Callable[[], Coroutine[Any, Any, _Result]]) -> _Result:
    return await caller.resume(start())


def _cupy_may_be_in_use() -> bool:
    """Asking CuPy itself would initialize CUDA."""
    return "cupy" in sys.modules and driver.is_initialized()
