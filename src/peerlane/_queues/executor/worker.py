"""What runs in a worker. A reply is a value and None, or an error and its traceback."""

import functools
import itertools
import logging
import multiprocessing
import os
import pickle
import signal
import traceback
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from queue import Empty
from types import FunctionType
from typing import Any

from peerlane._queues.queue import P2PMessageQueue

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def packed(call: Call) -> tuple[Any, ...]:
    """Pickles a plain function by itself, so that plain arguments take a queue's quick encoding."""
    if type(call[0]) is FunctionType:
        return True, pickle.dumps(call[0]), *call[1:]
    return False, *call


def _unpacked(is_pickled: bool, function: Any, args: Any, kwargs: Any) -> Callable[[], Any]:
    return functools.partial(pickle.loads(function) if is_pickled else function, *args, **kwargs)


def work(number: int, calls: Any, replies: Any, done: Any, start: Any) -> None:
    """Replies to each call. Ctrl-C interrupts a task, and nothing else."""
    is_in_task, parent = False, os.getppid()

    def interrupt(*_: object) -> None:
        if is_in_task:
            raise KeyboardInterrupt

    def run(function: Callable[[], Any]) -> bool:
        nonlocal is_in_task
        has_succeeded = True
        try:
            try:
                is_in_task = True
                value = function()
            finally:
                is_in_task = False
            replies.put((value, None))
        except BaseException as error:
            has_succeeded = False
            _reply_with(error, replies)
        done.put(number)
        return has_succeeded

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    if not run(functools.partial(_initialize, start)):
        return
    for taken in itertools.count():
        if (call := _next_call(calls, taken, parent)) is None:
            return
        run(call)
        del call


def _initialize(start: Callable[[], object] | None) -> None:
    try:
        if start:
            start()
    except BaseException:  # the standard pool says so there, and it may have no task to fail
        logging.getLogger("concurrent.futures").critical("Exception in initializer:", exc_info=True)
        raise


def _next_call(calls: P2PMessageQueue, taken: int, parent: int) -> Callable[[], Any] | None:
    """Returns None when it is time to end."""
    while True:
        try:
            call = calls.get(timeout=1)
            return call and _unpacked(*call)
        except Exception as error:
            if isinstance(error, MemoryError):
                calls.clear()  # or the queue would give that call again
            if (counts := calls.statistics()).received + counts.dropped > taken:
                return functools.partial(_raise, undecodable("task", error))
            if not isinstance(error, Empty):  # from a signal's handler; no task awaits a reply
                raise
        # The program seems alive for as long as any process that it has forked later is.
        program: Any = multiprocessing.parent_process()
        if os.getppid() != parent or not program.is_alive():
            return None


def undecodable(what: str, cause: BaseException) -> BrokenProcessPool:
    """Returns the type of error that the standard pool gives, though this one goes on."""
    error = BrokenProcessPool(f"the {what} cannot be unpickled ({cause!r}); the pool goes on")
    error.__cause__ = cause
    return error


def _raise(error: BaseException) -> None:
    raise error


def _reply_with(error: BaseException, replies: P2PMessageQueue) -> None:
    trace = "".join(traceback.format_exception(error))
    try:
        replies.put((error, trace))
    except BaseException as failure:
        replies.put((RuntimeError(f"the task's error cannot be sent back: {failure!r}"), trace))
