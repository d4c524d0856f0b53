"""`Pool`: hands tasks to worker processes, and replaces those that die.

Each worker has queues of its own, and one task at a time, so its death costs exactly that task.
One thread hands out the tasks. It waits on a further queue, in which workers say who is done.
"""

import collections
import contextlib
import itertools
import signal
import sys
import threading
import time
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from queue import Empty
from typing import Any, NamedTuple

from peerlane._errors import PeerLostError
from peerlane._queues.drop_in import queue_for_tasks
from peerlane._queues.executor.worker import Call, packed, undecodable, work
from peerlane._queues.queue import P2PMessageQueue

_LOOK_SECONDS = 0.1
_LAST_WORDS_SECONDS = 3  # for a worker whose initializer has failed to flush its log
_MOST_KILLED_STARTING = 20  # in a row; the kernel may be killing each for its memory


class WorkerLostError(PeerLostError, BrokenProcessPool):
    """A worker has died in a task. Callers know it by either base."""


class RemoteTraceback(Exception):  # noqa: N818
    """It is the `__cause__` of a task's error, and shows where the worker raised that."""


class _Task(NamedTuple):
    future: Future[Any]
    call: Call


@dataclass
class _Worker:
    process: Any
    calls: P2PMessageQueue
    replies: P2PMessageQueue
    task: _Task | None = None
    replied: int = 0
    """Its first reply says that it has started."""


class Pool:
    """All of an executor that its thread needs, so that dropping the executor can end that."""

    def __init__(self, size: int, context: Any, start: Any, most_tasks: int | None) -> None:
        self._size, self._context, self._start, self._most_tasks = size, context, start, most_tasks
        self._lock, self._thread = threading.RLock(), threading.Thread(target=self._run)
        self._pending, self._idle = collections.deque[_Task](), list[_Worker]()
        self._workers: dict[int, _Worker] = {}
        self._leaving: list[Any] = []
        self._numbers, self._killed_starting = itertools.count(), 0
        self._is_begun = self._wants_tasks = self._cancels = self.is_closed = False
        self._broken: BrokenProcessPool | None = None
        self._script = getattr(sys.modules["__main__"], "__file__", None)

    def add(self, future: Future[Any], call: Call) -> None:
        with self._lock:
            if self._broken:
                raise BrokenProcessPool(*self._broken.args) from self._broken.__cause__
            if self.is_closed or not threading.main_thread().is_alive():
                raise RuntimeError("cannot schedule new futures after shutdown")
            if not self._is_begun:
                self._begin()
            self._pending.append(_Task(future, call))
            if self._wants_tasks:
                self._done.put(None)

    def close(self, wait: bool, cancel: bool) -> None:
        with self._lock:
            self.is_closed, self._cancels = True, self._cancels or cancel
            if self._is_begun and not self._done.closed:
                self._done.put(None)
        if wait and self._is_begun:
            self._thread.join()

    def _begin(self) -> None:
        """Starts workers in the caller's thread: a fork is safest before there is another."""
        self._done = queue_for_tasks()
        try:
            for _ in range(self._size if self._context.get_start_method() == "fork" else 1):
                self._start_worker()
            self._thread.name, self._thread.daemon = "peerlane-executor", False
            self._thread.start()
        except BaseException:
            self._end_workers(kill=True)
            raise
        self._is_begun = True

    # In its thread

    def _run(self) -> None:
        try:
            self._serve()
        except BaseException as error:
            self._break(error)
        self._end_workers(kill=self._broken is not None)
        with self._lock:
            self._done.close()

    def _serve(self) -> None:
        next_look = 0.0
        while True:
            is_closed = self.is_closed  # first: no task is added after it
            self._hand_out()
            if is_closed and not (self._pending or any(w.task for w in self._workers.values())):
                return
            with contextlib.suppress(Empty):
                if worker := self._workers.get(self._done.get(timeout=_LOOK_SECONDS)):
                    self._take_reply(worker)
            if (now := time.monotonic()) >= next_look:
                next_look = now + _LOOK_SECONDS
                self._look_for_deaths()
                if not threading.main_thread().is_alive():
                    self.is_closed = True

    def _hand_out(self) -> None:
        self._wants_tasks = True
        while self._pending and self._idle:
            future = (task := self._pending.popleft()).future
            if future.running() or future.set_running_or_notify_cancel():
                try:
                    self._idle[-1].calls.put(packed(task.call))
                except Exception as error:
                    future.set_exception(error)
                else:
                    self._idle.pop().task = task
        if self._cancels:
            self._cancel_pending()
        if room := self._size - len(self._workers):
            for _ in range(min(room, len(self._pending) - self._starting())):
                self._start_worker()
        self._wants_tasks = bool(self._idle or room)

    def _starting(self) -> int:
        return sum(not worker.replied for worker in self._workers.values())

    def _cancel_pending(self) -> None:
        """Spares a task for each worker that is starting. The standard pool has begun those."""
        self._cancels, spared, pending = False, self._starting(), enumerate(self._pending)
        self._pending = collections.deque(
            t for n, t in pending if n < spared or not t.future.cancel()
        )

    def _take_reply(self, worker: _Worker) -> None:
        try:
            value, trace = worker.replies.get(False)
        except Exception as error:
            worker.replies.clear()  # a queue keeps a message that it had no memory for
            value, trace = undecodable("result", error), ""
        if trace:  # the error may be a frozen dataclass
            object.__setattr__(value, "__cause__", RemoteTraceback(f'\n"""\n{trace}"""'))
        task, worker.task = worker.task, None
        if task is None and trace is not None:
            worker.process.join(_LAST_WORDS_SECONDS)
            raise BrokenProcessPool(f"the initializer has raised {value!r}") from value
        worker.replied, self._killed_starting = worker.replied + 1, 0
        if self._most_tasks and worker.replied > self._most_tasks:
            worker.calls.put(None)
            self._leaving.append(worker.process)
            self._workers = {n: each for n, each in self._workers.items() if each is not worker}
        else:
            self._idle.append(worker)
        if task:
            task.future.set_result(value) if trace is None else task.future.set_exception(value)

    def _look_for_deaths(self) -> None:
        self._leaving = [process for process in self._leaving if process.exitcode is None]
        for number, worker in list(self._workers.items()):
            if (code := worker.process.exitcode) is None:
                continue
            if not worker.replies.empty():
                self._take_reply(worker)
            self._workers.pop(number, None)
            self._idle = [each for each in self._idle if each is not worker]
            how = f"by signal {-code}" if code < 0 else f"with exit code {code}"
            ended = f"a worker (process {worker.process.pid}) has ended {how}"
            if not worker.replied:
                self._killed_starting += 1
                if code != -signal.SIGKILL or self._killed_starting > _MOST_KILLED_STARTING:
                    raise BrokenProcessPool(f"{ended} as it started; see its output")
            elif worker.task and not worker.calls.empty():  # it has not begun that
                self._pending.appendleft(worker.task)
            elif worker.task:
                worker.task.future.set_exception(
                    WorkerLostError(f"{ended} in this task; the pool goes on")
                )

    def _start_worker(self) -> None:
        if self._script:  # Python forgets it at the script's end, and a spawned worker needs it
            vars(sys.modules["__main__"]).setdefault("__file__", self._script)
        number, calls, replies = next(self._numbers), queue_for_tasks(), queue_for_tasks()
        arguments = number, calls, replies, self._done, self._start
        (process := self._context.Process(target=work, args=arguments)).start()
        self._workers[number] = _Worker(process, calls, replies)

    def _break(self, error: BaseException) -> None:
        with self._lock:
            self._broken = BrokenProcessPool(f"the pool is broken: {error}")
            self._broken.__cause__ = error.__cause__ or error
        running = [worker.task for worker in self._workers.values() if worker.task]
        for future, _ in (*running, *self._pending):
            if future.running() or future.set_running_or_notify_cancel():
                future.set_exception(self._broken)
        self._pending.clear()

    def _end_workers(self, kill: bool) -> None:
        workers, self._workers, self._idle = list(self._workers.values()), {}, []
        for worker in workers:
            worker.process.kill() if kill else worker.calls.put(None)
        for process in [worker.process for worker in workers] + self._leaving:
            process.join()
