"""`ProcessPoolExecutor`: the interface of the pool."""

import functools
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack, cast

from peerlane._arguments import at_least

if TYPE_CHECKING:
    from multiprocessing.context import BaseContext

_Result = TypeVar("_Result")


class _MapKeywords(TypedDict, total=False):
    buffersize: int | None  # from Python 3.14


class ProcessPoolExecutor(Executor):
    """This pool replaces the standard `ProcessPoolExecutor`, and passes arrays in shared memory.

    Arguments and results travel as the messages of `peerlane.Queue` do, except that large arrays
    are not copied out again. A worker that dies fails only its own task, with an error that is both
    a `PeerLostError` and a `BrokenProcessPool`. The worker is replaced, and the pool goes on.

    Args:
        max_workers: The number of processes. The default is one for each processor that the program
            may use.
        mp_context: The `multiprocessing` context that starts the workers.
        initializer: A function that each worker calls first. If it raises, the pool is broken.
        initargs: The arguments of `initializer`.
        max_tasks_per_child: The number of tasks after which a worker is replaced. With this, the
            default start method is `"spawn"`, and `"fork"` is refused.

    Example:
        ```python
        with pl.ProcessPoolExecutor(2) as pool:
            assert pool.submit(np.sqrt, np.full(1 << 20, 4.0)).result()[-1] == 2
        ```
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: "BaseContext | None" = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
    ) -> None:
        import multiprocessing  # these two are too slow for `import peerlane`

        from peerlane._queues.executor.pool import Pool

        if max_workers is not None and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        most_tasks = max_tasks_per_child
        context = mp_context or multiprocessing.get_context("spawn" if most_tasks else None)
        if most_tasks is not None:
            at_least(1, "max_tasks_per_child", most_tasks)
            if context.get_start_method() == "fork":
                raise ValueError("max_tasks_per_child needs another start method than 'fork'")
        self._max_workers = max_workers or len(os.sched_getaffinity(0))  # libraries read it
        start = initializer and functools.partial(initializer, *initargs)
        self._pool = Pool(self._max_workers, context, start, most_tasks)
        weakref.finalize(self, setattr, self._pool, "is_closed", True)

    def __repr__(self) -> str:
        closed = ", shut down" * self._pool.is_closed
        return f"<ProcessPoolExecutor of {self._max_workers} workers{closed}>"

    def submit(self, fn: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        """Schedules `fn(*args, **kwargs)` in a worker, and returns a standard `Future` for it.

        The task is sent when a worker is free. Until then it can be cancelled, and you must not
        change its arguments.

        Raises:
            RuntimeError: The pool has been shut down.
            BrokenProcessPool: The initializer has raised, or a worker could not start.
        """
        future: Future[_Result] = Future()
        self._pool.add(future, (fn, args, kwargs))
        return future

    def map(
        self,
        fn: Callable[..., _Result],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Unpack[_MapKeywords],
    ) -> Iterator[_Result]:
        """Calls `fn` on the items of the iterables in the workers, and yields the results in order.

        An error of `fn` is raised when the iteration reaches it.

        Args:
            fn: A picklable function, which takes one item of each iterable.
            *iterables: The arguments. The shortest iterable sets the number of calls.
            timeout: The seconds from this call after which waiting for a result raises
                `TimeoutError`, or None for no limit.
            chunksize: The number of calls that make one task. Raise it if the calls are short.
            **options: `buffersize`, from Python 3.14 on, as in `concurrent.futures`.
        """
        size, calls = at_least(1, "chunksize", chunksize), zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(calls, size)), [])
        each_chunk = functools.partial(_call_each, fn)
        return _flattened(super().map(each_chunk, chunks, timeout=timeout, **cast(Any, options)))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuses new tasks, and ends the workers once the pending tasks are done.

        Args:
            wait: Whether to wait until then.
            cancel_futures: Whether to cancel the tasks that have not been sent to a worker.
        """
        self._pool.close(wait, cancel_futures)


def _call_each(function: Callable[..., _Result], chunk: list[Any]) -> list[_Result]:
    return list(itertools.starmap(function, chunk))


def _flattened(chunks: Iterator[list[_Result]]) -> Iterator[_Result]:
    for chunk in chunks:
        chunk.reverse()
        while chunk:
            yield chunk.pop()  # and keep no result that has been given
