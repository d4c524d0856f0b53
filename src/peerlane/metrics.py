"""A fabric's statistics, for Prometheus. It needs the extra `peerlane[metrics]`."""

import contextlib
import itertools
import re
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from peerlane._errors import ClosedError
from peerlane._fabric import Fabric
from peerlane._memory.pool import PoolStatistics
from peerlane._queues.factory import queues_of
from peerlane._queues.queue import P2PMessageQueue
from peerlane._versions.publisher import Publisher

try:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'peerlane.metrics needs prometheus-client; pip install "peerlane[metrics]"', name=error.name
    ) from error

__all__ = ["FabricCollector"]


class _Figure(NamedTuple):
    name: str
    """A counter's ends in `_total`."""
    field: str
    meaning: str
    scale: float = 1


class _Subject(NamedTuple):
    labels: Sequence[str]
    figures: Sequence[_Figure]


_SCHEDULER = _Subject(
    [],
    [
        _Figure("transfers_succeeded_total", "transfers", "Transfers that succeeded"),
        _Figure("transfers_failed_total", "failed", "Transfers that failed"),
        _Figure("transfers_cancelled_total", "cancelled", "Transfers that were cancelled"),
        _Figure("transfers_active", "active", "Transfers that are running"),
        _Figure("transfers_queued", "queued", "Transfers that wait for their turn"),
        _Figure("transfer_bytes_total", "bytes", "Bytes that have landed in targets"),
        _Figure("transfer_busy_seconds_total", "busy_seconds", "Time with a transfer running"),
        _Figure("transfer_average_bytes_per_second", "average_gb_per_s", "Rate while busy", 1e9),
        _Figure("transfer_peak_bytes_per_second", "peak_gb_per_s", "Rate of the best 10 ms", 1e9),
    ],
)
_LINK = _Subject(
    ["source", "target"],
    [
        _Figure("link_bytes_total", "bytes", "Bytes over the link, each hop of a route counted"),
        _Figure("link_busy_seconds_total", "busy_seconds", "Time in which the link was copying"),
        _Figure("link_utilization_ratio", "utilization", "Share of the fabric's life it was busy"),
    ],
)
_PAIR = _Subject(
    ["source", "target"],
    [
        _Figure("pair_transfers_total", "transfers", "Transfers that succeeded, by any route"),
        _Figure("pair_bytes_total", "bytes", "Bytes of those transfers"),
        _Figure("pair_direct", "direct", "1 with a direct link, and 0 without"),
    ],
)
_POOL = _Subject(
    ["device"],
    [
        _Figure("pool_allocated_bytes", "allocated_bytes", "Memory in live buffers"),
        _Figure("pool_cached_bytes", "cached_bytes", "Memory that is free for reuse"),
        _Figure("pool_reserved_bytes", "reserved_bytes", "Memory taken from the system"),
        _Figure("pool_peak_bytes", "peak_bytes", "The most memory in live buffers so far"),
        _Figure("pool_pinned_bytes", "pinned_bytes", "Reserved memory that is pinned"),
        _Figure("pool_mapped_bytes", "mapped_bytes", "Files in live buffers"),
        _Figure("pool_buffers", "active_buffers", "Live buffers"),
        _Figure("pool_allocations_total", "allocations", "Buffers allocated"),
        _Figure("pool_deallocations_total", "deallocations", "Buffers given back"),
        _Figure("pool_hits_total", "hits", "Allocations served from the cache"),
        _Figure("pool_hit_ratio", "hit_rate", "Share of allocations served from the cache"),
    ],
)
_QUEUE = _Subject(
    ["queue", "number", "source", "destination"],
    [
        _Figure("queue_sent_total", "sent", "Messages sent, by all processes"),
        _Figure("queue_received_total", "received", "Messages received, by all processes"),
        _Figure("queue_dropped_total", "dropped", "Messages dropped or cleared"),
        _Figure("queue_direct_total", "direct", "Messages sent into the destination's memory"),
        _Figure("queue_staged_total", "staged", "Messages staged through the host"),
        _Figure("queue_bytes_total", "bytes", "Bytes of the messages sent"),
        _Figure("queue_latency_samples_total", "latency_samples", "Messages that were timed"),
        _Figure("queue_sampled_latency_seconds_total", "latency_sum", "Their time from put to get"),
        _Figure("queue_latency_seconds", "latency", "Mean time from put to get, sampled"),
        _Figure("queue_messages", "waiting", "Messages that wait"),
        _Figure("queue_capacity_messages", "capacity", "Messages that may wait"),
    ],
)
_COHERENCE = _Subject(
    [],
    [
        _Figure("coherence_copies", "tracked", "Tracked copies, their sources included"),
        _Figure("coherence_incoherent_copies", "incoherent", "Copies stale or in conflict"),
        _Figure("coherence_reads_total", "reads", "Recorded reads"),
        _Figure("coherence_writes_total", "writes", "Recorded writes"),
        _Figure("coherence_hits_total", "hits", "Reads that found their bytes up to date"),
        _Figure("coherence_misses_total", "misses", "Reads that had to fetch"),
        _Figure("coherence_synchronizations_total", "synchronizations", "Transfers started"),
        _Figure("coherence_moved_bytes_total", "bytes_moved", "Bytes moved between copies"),
        _Figure("coherence_prefetched_bytes_total", "prefetched_bytes", "Those fetched ahead"),
        _Figure("coherence_invalidations_total", "invalidations", "Copies made stale by a write"),
        _Figure("coherence_conflicts_total", "conflicts", "Conflicting writes"),
        _Figure("coherence_migrations_total", "migrations", "Migrations"),
        _Figure("coherence_seconds_total", "seconds", "Time spent inside coherence calls"),
    ],
)
_PATTERN = _Subject(
    ["pattern"], [_Figure("coherence_accesses_total", "count", "Accesses, by their pattern")]
)
_PUBLISHER = _Subject(
    ["publisher", "rank"],
    [
        _Figure("publisher_version", "version", "The last version that the rank has made"),
        _Figure("publisher_snapshots", "snapshots", "Snapshots that it holds"),
        _Figure("publisher_moved_bytes_total", "bytes_moved", "Bytes written into snapshots"),
    ],
)
_SUBSCRIBER = _Subject(
    ["publisher", "label", "host", "pid"],
    [_Figure("subscriber_version", "version", "The version that it has pulled, or 0")],
)
_SUBJECTS = _SCHEDULER, _LINK, _PAIR, _POOL, _QUEUE, _COHERENCE, _PATTERN, _PUBLISHER, _SUBSCRIBER

_Row = tuple[Sequence[object], dict[str, Any]]
"""The values of a subject's labels, and of its fields."""


class FabricCollector(Collector):
    """Exports a fabric's statistics as Prometheus metrics.

    The metrics cover transfers, links, pools, queues, replicas, publishers and their subscribers.
    The collector reads them at each scrape, and costs nothing in between. It opens no port, so
    serve the registry yourself, for example with `prometheus_client.start_http_server`.

    Args:
        fabric: The fabric to report on.
        namespace: The prefix of every metric's name. Each collector in a registry needs its own.

    Raises:
        TypeError: `fabric` is not a `Fabric`.
        ValueError: `namespace` is not an ASCII identifier.

    Example:
        ```python
        from prometheus_client import REGISTRY, generate_latest

        import peerlane as pl
        from peerlane.metrics import FabricCollector

        REGISTRY.register(FabricCollector(pl.default_fabric()))
        assert b"peerlane_transfer_bytes_total" in generate_latest()
        ```
    """

    def __init__(self, fabric: Fabric, *, namespace: str = "peerlane") -> None:
        if not isinstance(fabric, Fabric):
            raise TypeError(f"fabric must be a peerlane.Fabric, not {fabric!r}")
        if not (isinstance(namespace, str) and re.fullmatch(r"[a-zA-Z_]\w*", namespace, re.ASCII)):
            error = ValueError if isinstance(namespace, str) else TypeError
            raise error(f"namespace must be an ASCII identifier, such as 'job', not {namespace!r}")
        self._fabric, self._namespace = fabric, namespace
        self._numbers = weakref.WeakKeyDictionary[P2PMessageQueue, int]()
        self._next_number = itertools.count()

    def __repr__(self) -> str:
        return f"<FabricCollector of {self._namespace}_* for {self._fabric!r}>"

    def describe(self) -> Iterator[Metric]:
        """Yields each metric without samples. A registry calls this to check for name clashes."""
        for subject in _SUBJECTS:
            yield from self._families(subject, [])

    def collect(self) -> Iterator[Metric]:
        """Yields each metric with its present values. A registry calls this at each scrape."""
        transfers = self._fabric.scheduler.statistics()
        pools = self._fabric.buffers.pool_statistics()
        coherence = self._fabric.coherence.statistics()
        yield from self._families(_SCHEDULER, [([], vars(transfers))])
        for subject, entries in (_LINK, transfers.links), (_PAIR, transfers.pairs):
            yield from self._families(subject, [([e.source, e.target], vars(e)) for e in entries])
        yield from self._families(_POOL, list(map(_pool_row, pools)))
        yield from self._families(_QUEUE, list(self._queues()))
        yield from self._families(_COHERENCE, [([], vars(coherence))])
        patterns = coherence.patterns.items()
        yield from self._families(_PATTERN, [([name], {"count": n}) for name, n in patterns])
        publishers = self._fabric.coherence.publishers()
        yield from self._families(_PUBLISHER, list(map(_publisher_row, publishers)))
        yield from self._families(_SUBSCRIBER, _subscriber_rows(publishers))

    def _queues(self) -> Iterator[_Row]:
        for queue in queues_of(self._fabric.queues):
            with contextlib.suppress(ClosedError):
                counts = queue.statistics()
                fields = vars(counts) | {"waiting": queue.qsize(), "capacity": queue.capacity}
                fields["latency_sum"] = counts.latency * counts.latency_samples
                labels = [queue.name or "", self._number(queue), queue.source, queue.destination]
                yield labels, fields

    def _number(self, queue: P2PMessageQueue) -> int | str:
        """Tells apart the queues that have no name, since no two series may look alike."""
        if queue.name:
            return ""
        if queue in self._numbers:
            return self._numbers[queue]
        return self._numbers.setdefault(queue, next(self._next_number))

    def _families(self, subject: _Subject, rows: Sequence[_Row]) -> Iterator[Metric]:
        for name, field, meaning, scale in subject.figures:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"{self._namespace}_{name}", meaning, labels=subject.labels)
            for labels, fields in rows:
                family.add_metric(_texts(labels), fields[field] * scale)
            yield family


def _pool_row(pool: PoolStatistics) -> _Row:
    return [pool.device], vars(pool) | {"hits": round(pool.hit_rate * pool.allocations)}


def _publisher_row(publisher: Publisher) -> _Row:
    fields = vars(publisher.statistics()) | {"version": publisher.version}
    return [_name_of(publisher), publisher.rank], fields


def _subscriber_rows(publishers: list[Publisher]) -> list[_Row]:
    """Rank 0 lists them. Of those that look alike, the one that is furthest behind counts."""
    rows: dict[tuple[object, ...], dict[str, Any]] = {}
    for publisher in (each for each in publishers if each.rank == 0):
        with contextlib.suppress(ClosedError):
            for each in sorted(publisher.subscribers(), key=lambda each: each.version):
                labels = _name_of(publisher), each.label or "", each.host, each.pid
                rows.setdefault(labels, vars(each))
    return list(rows.items())


def _name_of(publisher: Publisher) -> str:
    return publisher.name or repr(publisher.handle)


def _texts(labels: Iterable[object]) -> list[str]:
    """The client escapes all else, but a lone surrogate would fail the whole scrape."""
    return [str(label).encode(errors="backslashreplace").decode() for label in labels]
