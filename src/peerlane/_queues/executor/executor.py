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
    """Does what `concurrent.futures.ProcessPoolExecutor` does, and hands arrays over as queues do.

    A worker that dies fails only its own task, with an error that is both a `PeerLostError` and a
    `BrokenProcessPool`, and is replaced.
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
        size, calls = at_least(1, "chunksize", chunksize), zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(calls, size)), [])
        each_chunk = functools.partial(_call_each, fn)
        return _flattened(super().map(each_chunk, chunks, timeout=timeout, **cast(Any, options)))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._pool.close(wait, cancel_futures)


def _call_each(function: Callable[..., _Result], chunk: list[Any]) -> list[_Result]:
    return list(itertools.starmap(function, chunk))


def _flattened(chunks: Iterator[list[_Result]]) -> Iterator[_Result]:
    for chunk in chunks:
        chunk.reverse()
        while chunk:
            yield chunk.pop()  # and keep no result that has been given
