"""The scheduler runs plans, on host devices that stand for a DGX-1."""

import json
import subprocess
import sys

import pytest
from helpers import KIB, LIMIT, MIB, pattern, same, wait_until
from hypothesis import given, settings
from hypothesis import strategies as st

import peerlane as pl
from benchmarks import machines

DGX1 = pl.Topology.parse(machines.dgx1())
QUICKLY = 1.0


@pytest.fixture
def fabric():
    with pl.Fabric.rehearse(DGX1, QUICKLY) as fabric:
        yield fabric


def carried(fabric):
    links = fabric.scheduler.statistics().links
    return {
        (int(link.source.id[4:]), int(link.target.id[4:])): link.bytes
        for link in links
        if link.bytes
    }


def blank(fabric, size):
    return [fabric.buffers.create_empty(device, size) for device in fabric.devices]


def test_a_large_transfer_takes_every_route_and_a_small_one_a_single(fabric):
    source = fabric.buffers.create(pattern(16 * MIB + 1), "cpu:0")
    assert (
        fabric.buffers.create(source[: 4 * KIB], "cpu:7").wait(LIMIT).transfer.plan.kind == "direct"
    )
    copy = fabric.buffers.create(source, "cpu:7")
    assert same(copy, source)
    plan, links = copy.transfer.plan, carried(fabric)
    assert (plan.kind, plan.gb_per_s) == ("multipath", pytest.approx(plan.bound_gb_per_s))
    assert {(0, 1), (0, 2), (0, 3), (0, 4)} <= set(links)
    assert sum(nbytes for (_, end), nbytes in links.items() if end == 7) == source.size + 4 * KIB


def test_a_broadcast_reaches_each_target_once(fabric):
    source, *targets = blank(fabric, 8 * MIB)
    source.numpy()[:] = pattern(8 * MIB)
    transfer = fabric.scheduler.broadcast(source, targets[::-1])
    assert all(same(target, source) for target in targets)
    assert (transfer.plan.kind, transfer.progress) == ("multipath", 1)
    assert sum(carried(fabric).values()) == fabric.scheduler.statistics().bytes == 56 * MIB
    assert sum(nbytes for (start, _), nbytes in carried(fabric).items() if start == 0) < 16 * MIB


@pytest.mark.parametrize(("relays", "used"), [([], {0}), (["cpu:4"], {0, 4})])
def test_only_the_allowed_relays_carry_traffic(relays, used):
    with pl.Fabric.rehearse(DGX1, QUICKLY, relays=relays) as fabric:
        copy = fabric.buffers.create(pattern(8 * MIB), "cpu:7")
        assert same(copy, pattern(8 * MIB))
        assert {start for start, _ in carried(fabric)} == used


def test_behind_a_switch_nothing_is_relayed():
    with pl.Fabric.rehearse(pl.Topology.parse(machines.switched(8)), QUICKLY) as fabric:
        copy = fabric.buffers.create(pattern(8 * MIB), "cpu:7")
        assert list(carried(fabric)) == [(0, 7)]
        with pytest.raises(ValueError, match="several routes"):
            fabric.scheduler.schedule(pattern(8), copy, strategy="multipath")


def test_a_slow_link_gets_little():
    with pl.Fabric.rehearse(DGX1, 0.0005) as fabric:
        fabric.throttle("cpu:0", "cpu:4", 0.02)
        assert same(fabric.buffers.create(pattern(32 * MIB), "cpu:7"), pattern(32 * MIB))
        assert carried(fabric)[0, 4] < carried(fabric)[0, 1] / 2  # it was planned twice as much


def test_an_urgent_transfer_overtakes_on_shared_links_and_the_other_can_be_cancelled():
    with pl.Fabric.rehearse(DGX1, 0.0002) as fabric:
        bulk, urgent = blank(fabric, 128 * MIB), pattern(2 * MIB)
        slow = fabric.scheduler.broadcast(bulk[0], bulk[1:], priority="background")
        wait_until(lambda: slow.progress > 0)
        target = fabric.buffers.create_empty("cpu:7", urgent.size)
        fabric.scheduler.schedule(urgent, target, priority="critical").result(LIMIT)
        assert (same(target, urgent), slow.cancel()) == (True, True)
        with pytest.raises(pl.TransferError):
            bulk[5].numpy()


ends = st.lists(st.integers(0, 7), min_size=2, max_size=8, unique=True)
strategies = st.builds(
    pl.TransferStrategy, chunk_size=st.sampled_from([None, 50_001]), verify=st.booleans()
)


@settings(max_examples=settings.default.max_examples // 4)
@given(
    st.lists(st.tuples(ends, st.booleans(), strategies, st.sampled_from(pl.Priority)), max_size=12)
)
def test_crossing_transfers_equal_sequential_numpy(fabric, steps):
    size, buffers = MIB + 7, blank(fabric, 2 * MIB + 14)
    model = [pattern(2 * size, seed=seed) for seed in range(8)]
    for buffer, contents in zip(buffers, model, strict=True):
        buffer.numpy()[:] = contents
    for (source, *targets), to_all, strategy, priority in steps:
        manner = {"strategy": strategy, "priority": priority}
        if to_all:
            fabric.scheduler.broadcast(
                buffers[source][size:], [buffers[t] for t in targets], **manner
            )
        else:
            fabric.scheduler.schedule(buffers[source][::2], buffers[targets[0]], 0, size, **manner)
        for target in targets if to_all else ():
            model[target][:size] = model[source][size:]
        if not to_all:
            model[targets[0]][size:] = model[source][::2]
    assert all(same(buffer.wait(LIMIT), each) for buffer, each in zip(buffers, model, strict=True))


def test_calibrating_tells_the_planner_of_a_slow_link():
    square = pl.Topology.parse(machines.switched(4))
    with pl.Fabric.rehearse(square, 0.001) as fabric:
        fabric.throttle("cpu:0", "cpu:3", 0.02)
        assert fabric.topology is square
        measured = fabric.calibrate()
        assert measured.rate(0, 3) < square.rate(0, 3) / 20
        assert measured.rate(0, 3) < measured.rate(3, 0) / 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pl.Fabric.rehearse(DGX1, 0), ValueError, "pace"),
        (lambda: pl.Fabric.rehearse(DGX1, float("nan")), ValueError, "pace"),
        (lambda: pl.Fabric.rehearse(DGX1, "slow"), TypeError, "pace"),
        (lambda: pl.Fabric.rehearse("topo.txt", 1), TypeError, "Topology"),
        (lambda: pl.Fabric(relays="cuda:1"), TypeError, "relays"),
        (lambda: pl.Fabric(["cpu"]).throttle("cpu:0", "cpu:1", 0.5), TypeError, "rehearsal"),
        (
            lambda: pl.Fabric.rehearse(DGX1, 1).throttle("cpu:0", "cpu:8", 0.5),
            ValueError,
            "no link",
        ),
        (lambda: pl.Fabric.rehearse(DGX1, 1).throttle("cpu:0", "cpu:1", 0), ValueError, "factor"),
    ],
)
def test_wrong_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_bench_command_labels_its_figures_as_rehearsed(tmp_path):
    (tmp_path / "topo.txt").write_text(machines.dgx1())
    command = [sys.executable, "-m", "peerlane", "bench", "--topology", tmp_path / "topo.txt"]
    ended = subprocess.run([*command, "--pace", "1", "--json"], capture_output=True, timeout=100)
    report = json.loads(ended.stdout)
    assert (ended.returncode, report["verified"], report["rehearsed"]) == (0, True, True)
    assert ["rehearsed" in row["name"] for row in report["results"]] == [True] * 4


def test_a_crawling_transfer_holds_up_neither_its_cancelling_nor_another_rehearsal(fabric):
    with pl.Fabric.rehearse(DGX1, 1e-9) as slow:
        crawl = slow.scheduler.schedule(*blank(slow, 64 * KIB)[:2])
        wait_until(lambda: slow.scheduler.statistics().active)
        fabric.scheduler.schedule(*blank(fabric, 64 * KIB)[:2]).result(LIMIT)
        assert crawl.cancel()
