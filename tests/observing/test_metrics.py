"""The collector, as a Prometheus server would read it."""

import os
import threading

import numpy as np
import pytest
from helpers import MIB
from hypothesis import example, given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, exposition, parser
from prometheus_client.openmetrics import exposition as open_exposition
from prometheus_client.openmetrics import parser as open_parser

import peerlane as pl
from peerlane.metrics import FabricCollector

LINK = {"source": "cpu:0", "target": "cpu:1"}


def registry_of(fabric):
    registry = CollectorRegistry()
    registry.register(FabricCollector(fabric))
    return registry


def scrape(registry, writer=open_exposition, reader=open_parser):
    """By default in OpenMetrics, whose parser refuses duplicates and misnamed samples."""
    families = reader.text_string_to_metric_families(writer.generate_latest(registry).decode())
    return [sample for family in families for sample in family.samples]


def value(samples, name, **labels):
    wanted = (s for s in samples if s.name == f"peerlane_{name}")
    (found,) = (s.value for s in wanted if labels.items() <= s.labels.items())
    return found


def test_transfers_links_and_pools_are_counted(fabric, gate):
    registry = registry_of(fabric)
    assert value(scrape(registry), "transfers_succeeded_total") == 0
    copy = fabric.buffers.create(np.ones(3 * MIB, "uint8"), "cpu:1").wait()
    held = fabric.scheduler.schedule(np.ones(3 * MIB, "uint8"), copy, after=[gate])
    samples = scrape(registry)
    held.cancel()
    assert value(samples, "transfers_succeeded_total") == value(samples, "transfers_queued") == 1
    assert value(samples, "link_bytes_total", **LINK) == 3 * MIB
    assert value(samples, "pair_direct", **LINK) == 1
    assert value(samples, "pool_allocated_bytes", device="cpu:1") == 3 * MIB
    assert value(samples, "pool_allocated_bytes", device="cpu:0") == 0
    rate = fabric.scheduler.statistics().average_gb_per_s * 1e9
    assert value(samples, "transfer_average_bytes_per_second") == pytest.approx(rate)
    fabric.close()
    assert value(scrape(registry), "transfers_cancelled_total") == 1


def test_each_average_and_ratio_has_its_counters(fabric):
    for _ in range(3):
        fabric.buffers.create(np.ones(3 * MIB, "uint8"), "cpu:1").wait().close()
    queue = fabric.queues.create_queue("cpu:0", "cpu:1")
    for _ in range(128):
        queue.put(b"")
        queue.get()
    samples = scrape(registry_of(fabric))
    for gauge, above, below, labels in [
        ("transfer_average_bytes_per_second", "transfer_bytes", "transfer_busy_seconds", {}),
        ("pool_hit_ratio", "pool_hits", "pool_allocations", {"device": "cpu:1"}),
        ("queue_latency_seconds", "queue_sampled_latency_seconds", "queue_latency_samples", {}),
    ]:
        top, bottom = (value(samples, f"{name}_total", **labels) for name in (above, below))
        assert 0 < top / bottom == pytest.approx(value(samples, gauge, **labels))
    assert value(samples, "queue_latency_samples_total") == 2
    busy = value(samples, "link_busy_seconds_total", **LINK)
    assert 0 < busy == value(scrape(registry_of(fabric)), "link_busy_seconds_total", **LINK)


def test_coherence_is_counted(fabric):
    registry = registry_of(fabric)
    source = fabric.buffers.create(np.zeros(1000, "uint8"), "cpu:0")
    replica = fabric.coherence.replicate(source, "cpu:1")
    for buffer, access in (replica, "read"), (replica, "read"), (source, "write"):
        fabric.coherence.record_access(buffer, access)
    samples = scrape(registry)
    names = "copies", "incoherent_copies", "hits_total", "misses_total", "moved_bytes_total"
    assert [value(samples, f"coherence_{name}") for name in names] == [2, 1, 1, 1, 1000]
    assert sum(sample.value for sample in samples if "pattern" in sample.labels) == 3


def test_queues_without_names_stay_apart_and_closed_ones_go(fabric):
    registry = registry_of(fabric)
    first = fabric.queues.create_queue("cpu:0", "cpu:1")
    scrape(registry)
    second = fabric.queues.create_queue("cpu:0", "cpu:1", capacity=2, backpressure="drop_new")
    second.put_many([b"a", b"b", b"c"])
    second.get()
    assert value(scrape(registry), "queue_sent_total", number="0") == 0
    first.close()
    samples = scrape(registry)
    names = "sent_total", "received_total", "dropped_total", "messages", "capacity_messages"
    assert [value(samples, f"queue_{name}", number="1") for name in names] == [2, 1, 1, 1, 2]
    assert not any(sample.labels.get("number") == "0" for sample in samples)


@settings(max_examples=20)
@given(st.text(min_size=1, max_size=12))
@example('a"} 1\npeerlane_forged 2\n# EOF\n\\')
@example("\r\x1b[2J\0{,=}")
def test_any_name_stays_a_label(fabric, name):
    name = f"{os.getpid()}{name}"
    with fabric.queues.create_queue("cpu:0", "cpu:1", name=name):
        registry = registry_of(fabric)
        for samples in scrape(registry), scrape(registry, exposition, parser):
            assert value(samples, "queue_sent_total", queue=name) == 0
            assert "peerlane_forged" not in {sample.name for sample in samples}


def test_a_name_that_is_not_unicode_does_not_fail_the_scrape(fabric):
    with fabric.queues.create_queue("cpu:0", "cpu:1", name=f"{os.getpid()}\udc80"):
        samples = scrape(registry_of(fabric))
    assert value(samples, "queue_messages", queue=rf"{os.getpid()}\udc80") == 0


def test_scrapes_go_on_while_queues_come_and_go(fabric):
    collector, stop = FabricCollector(fabric), threading.Event()

    def churn():
        while not stop.is_set():
            for queue in fabric.queues.create_ring(["cpu:0", "cpu:1", "cpu:2"]):
                queue.close()

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        counts = {len(list(collector.collect())) for _ in range(100)}
    finally:
        stop.set()
        thread.join()
    assert counts == {len(list(collector.describe()))}


def test_two_fabrics_need_two_namespaces(fabric):
    registry = registry_of(fabric)
    with pl.Fabric(["cpu:2"]) as other:
        with pytest.raises(ValueError, match="Duplicated"):
            registry.register(FabricCollector(other))
        registry.register(FabricCollector(other, namespace="spare"))
        assert registry.get_sample_value("spare_pool_buffers", {"device": "cpu:2"}) == 0


def test_bad_arguments_are_refused(fabric):
    with pytest.raises(TypeError, match=r"peerlane\.Fabric"):
        FabricCollector(fabric.scheduler)
    with pytest.raises(ValueError, match="identifier"):
        FabricCollector(fabric, namespace="my job")


def test_it_is_an_extra_and_opens_no_socket(run_program):
    code = """
        fabric = pl.Fabric()
        assert "prometheus_client" not in sys.modules
        sys.modules["prometheus_client"] = None
        try:
            import peerlane.metrics
        except ImportError as error:
            print(error)
        del sys.modules["prometheus_client"]
        sys.addaudithook(lambda event, _: event.startswith("socket.") and print(event))
        from peerlane.metrics import FabricCollector
        list(FabricCollector(fabric).collect())
    """
    assert run_program(code).endswith('pip install "peerlane[metrics]"')


def test_it_shows_who_has_which_version(fabric):
    publisher = pl.publish([np.ones(4)], name := f'"{os.getpid()}"\n', fabric=fabric)
    subscribers = [pl.subscribe(name, label=label, fabric=fabric) for label in ("a", None, None)]
    for subscriber in subscribers:
        subscriber.pull(0)
        publisher.update()
    samples = scrape(registry_of(fabric))
    assert value(samples, "publisher_version", publisher=name, rank="0") == 4
    assert value(samples, "publisher_moved_bytes_total") == 4 * 32
    assert value(samples, "subscriber_version", label="a", pid=str(os.getpid())) == 1
    assert value(samples, "subscriber_version", label="") == 2  # of two, the one that lags
