"""What a trace shows, and that its file is one that a viewer can open."""

import itertools
import json
import queue

import numpy as np
import pytest
from helpers import KIB, LIMIT, MIB

import peerlane as pl
from benchmarks import machines


def rows(path):
    """Each row's events, which a viewer can draw only if they do not overlap."""
    records = json.loads(path.read_text())["traceEvents"]
    titles = {r["tid"]: r["args"]["name"] for r in records if r["name"] == "thread_name"}
    found = {title: [] for title in titles.values()}
    for record in records:
        if record["ph"] == "X":
            found[titles[record["tid"]]].append(record)
    for a, b in itertools.chain(*map(itertools.pairwise, found.values())):
        assert a["ts"] + a["dur"] <= b["ts"] + 0.002
    return found


def test_each_link_has_a_track_with_the_transfers_of_its_time(fabric, scheduler, tmp_path):
    source, target = (fabric.buffers.create_empty(device, 8 * MIB) for device in fabric.devices)
    scheduler.schedule(source, target).result(LIMIT)
    with fabric.trace(tmp_path / "outer.json"):
        scheduler.schedule(source, target, priority="high").result(LIMIT)
        with fabric.trace(tmp_path / "inner.json"):
            for _ in range(2):  # the second takes the short way
                scheduler.schedule(target, source, count=KIB).result(LIMIT)
    outer, inner = rows(tmp_path / "outer.json"), rows(tmp_path / "inner.json")
    (event,) = outer["cpu:0 -> cpu:1"]
    assert (event["args"]["bytes"], event["args"]["priority"]) == (8 * MIB, "high")
    assert event["dur"] > 0
    assert inner == {"cpu:1 -> cpu:0": inner["cpu:1 -> cpu:0"]}
    assert [each["args"]["bytes"] for each in inner["cpu:1 -> cpu:0"]] == [KIB, KIB]


def test_relayed_and_concurrent_transfers_add_up_on_each_link(tmp_path):
    with pl.Fabric.rehearse(pl.Topology.parse(machines.dgx1()), 0.01) as fabric:
        source = fabric.buffers.create_empty("cpu:0", 4 * MIB)
        with fabric.trace(tmp_path / "run.json"):
            for copy in [fabric.buffers.create(source, "cpu:7") for _ in range(3)]:
                copy.wait(LIMIT)
        links = fabric.scheduler.statistics().links
    traced = {f"{link.source} -> {link.target}": link.bytes for link in links}
    for title, events in rows(tmp_path / "run.json").items():
        traced[title.split(" (")[0]] -= sum(event["args"]["bytes"] for event in events)
    assert (len(traced) > 2, set(traced.values())) == (True, {0})


def test_waits_and_coherence_events_show_and_names_stay_text(fabric, tmp_path):
    name = f'"}}], <b>\\\n\x1b[2J{tmp_path.name}'
    inbox, coherence = fabric.queues.create_queue("cpu:0", "cpu:1", name=name), fabric.coherence
    with pytest.raises(queue.Empty), fabric.trace(tmp_path / "run.json"):  # noqa: PT012
        source = fabric.buffers.create(np.ones(10), "cpu:0")
        replica = coherence.replicate(source, "cpu:1")
        coherence.record_access(replica, "read")
        coherence.record_access(source, "write")
        with coherence.publish([source]) as publisher:
            coherence.subscribe(publisher.handle).pull(LIMIT)
        inbox.get(timeout=0.01)
    found = rows(tmp_path / "run.json")
    assert [event["name"] for event in found[f"queue {name}"]] == ["waiting for a message"]
    assert {event["name"] for event in found["coherence"]} >= {"fetch", "invalidate"}
    assert [event["name"] for event in found["versions"]] == ["update to 1", "pull of 1"]


def test_a_path_that_cannot_be_written_fails_before_the_work(fabric, tmp_path):
    with pytest.raises(FileNotFoundError), fabric.trace(tmp_path / "absent" / "run.json"):
        pytest.fail("the work has begun")


def test_the_variable_traces_each_process_into_a_file_of_its_own(run_program, tmp_path):
    code = """
        import multiprocessing
        def copy(size):
            pl.Fabric().buffers.create(np.ones(size, "u1"), "cpu:1").wait()
        copy(100)
        child = multiprocessing.get_context("fork").Process(target=copy, args=[200])
        child.start(), child.join(30)
        print(child.pid)
    """
    pid = run_program(code, PEERLANE_TRACE=str(tmp_path / "run.json"))
    for name, size in (("run.json", 100), (f"run.{pid}.json", 200)):
        assert [each["args"]["bytes"] for each in rows(tmp_path / name)["cpu:0 -> cpu:1"]] == [size]
