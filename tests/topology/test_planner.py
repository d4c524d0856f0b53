import collections
import gc
import itertools
import runpy
import subprocess
import sys
import weakref
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import peerlane as pl
from peerlane._planning import planner
from peerlane._topology.graph import HOST, Hop

GIB = 1 << 30
GENERATORS = Path(__file__).parents[2] / "benchmarks/machines.py"
GENERATED = runpy.run_path(str(GENERATORS))
REAL = sorted((Path(__file__).parents[3] / "shared/machines").glob("*--*"))

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
rates = st.sampled_from([25.0, 50.0]) | st.floats(1, 400)


@pytest.fixture
def dgx1():
    return pl.Topology.parse(GENERATED["dgx1"]())


def switched(count):
    return pl.Topology.parse(GENERATED["switched"](count))


def mesh(links):
    """Each of `{(i, j): GB/s}` is a hop with a wire of its own."""
    ids = [f"cuda:{i}" for i in range(max(map(max, links)) + 1)]
    hops = {(i, j): Hop("NV1", ((ids[i], ids[j]),)) for i, j in links}
    capacities = {(ids[i], ids[j]): rate for (i, j), rate in links.items()}
    return pl.Topology(ids, {}, hops, capacities, dict.fromkeys(ids, "gpu"))


@st.composite
def meshes(draw, symmetric=True):
    count = draw(st.integers(2, 9))
    pairs = [(draw(st.integers(0, j - 1)), j) for j in range(1, count)]
    pairs += [pair for pair in itertools.combinations(range(count), 2) if draw(st.booleans())]
    links = {}
    for i, j in pairs:
        links[i, j] = draw(rates)
        links[j, i] = links[i, j] if symmetric else draw(rates)
    return mesh(links)


@st.composite
def switch_trees(draw):
    """GPUs under a tree of switches, so that hops share wires."""
    tree, switches = nx.Graph(), draw(st.integers(1, 4))
    ids = [f"cuda:{i}" for i in range(draw(st.integers(2, 8)))]
    for number, node in enumerate([*(f"pcie{s}" for s in range(1, switches)), *ids]):
        parent = draw(st.integers(0, min(number, switches - 1)))
        tree.add_edge(node, f"pcie{parent}", rate=draw(rates))
    hops = {
        (i, j): Hop("PXB", tuple(itertools.pairwise(nx.shortest_path(tree, a, b))))
        for (i, a), (j, b) in itertools.permutations(enumerate(ids), 2)
    }
    capacities = {(a, b): rate for a, b, rate in tree.to_directed().edges(data="rate")}
    return pl.Topology(ids, {}, hops, capacities, dict.fromkeys(ids, "gpu"))


def flow(topology, source, target, without=()):
    """Over the wires, knowing nothing of hops."""
    graph = nx.DiGraph()
    for wire, rate in topology.capacities.items():
        graph.add_edge(*wire, capacity=round(rate * 1e9))  # networkx is exact only for integers
    graph.remove_nodes_from(topology.devices[gpu] for gpu in without)
    return nx.maximum_flow_value(graph, topology.devices[source], topology.devices[target]) / 1e9


def hops_of(topology, route):
    numbers = {id: i for i, id in enumerate(topology.devices)} | {"host": HOST}
    return [(numbers[a], numbers[b]) for a, b, _ in route.edges]


def check(topology, plan, root, targets):
    """Every route is a tree that reaches every target, and together they overfill no wire."""
    load = collections.Counter()
    for route in plan.routes:
        reached, hops = {root}, hops_of(topology, route)
        for (i, j), (_, _, kind) in zip(hops, route.edges, strict=True):
            assert i in reached
            assert j not in reached
            assert i != HOST or root == HOST
            assert kind == topology.hops[i, j].kind
            reached.add(j)
            for wire in topology.hops[i, j].wires:
                load[wire] += route.gb_per_s
        assert reached - {i for i, _ in hops} <= set(targets) <= reached
        assert route.gb_per_s > 0
    assert all(rate <= topology.capacities[wire] * (1 + 1e-9) for wire, rate in load.items())
    assert plan.gb_per_s == pytest.approx(sum(route.gb_per_s for route in plan.routes))
    assert plan.gb_per_s <= plan.bound_gb_per_s
    assert plan.bottleneck


@quick
@given(meshes() | meshes(symmetric=False) | switch_trees(), st.data())
def test_a_transfer_reaches_the_maximum_flow(topology, data):
    source, target, *_ = data.draw(st.permutations(range(len(topology.devices))))
    plan = pl.plan_transfer(topology, source, target, GIB)
    check(topology, plan, source, [target])
    assert plan.bound_gb_per_s == pytest.approx(flow(topology, source, target))
    assert plan.gb_per_s >= 0.99 * plan.bound_gb_per_s


@quick
@given(meshes() | meshes(symmetric=False) | switch_trees(), st.data())
def test_a_broadcast_reaches_the_smallest_maximum_flow(topology, data):
    root, *targets = data.draw(st.permutations(range(len(topology.devices))))
    plan = pl.plan_broadcast(topology, root, GIB)
    check(topology, plan, root, targets)
    assert plan.bound_gb_per_s == pytest.approx(min(flow(topology, root, j) for j in targets))
    assert plan.gb_per_s >= 0.99 * plan.bound_gb_per_s


@quick
@given(meshes(), st.data())
def test_only_the_relays_help_some_targets(topology, data):
    root, *others = data.draw(st.permutations(range(len(topology.devices))))
    count = data.draw(st.integers(1, len(others)))
    end = data.draw(st.integers(count, len(others)))
    targets, relays, barred = others[:count], others[count:end], others[end:]
    bound = min(flow(topology, root, target, barred) for target in targets)
    if not bound:
        with pytest.raises(pl.TopologyError, match="no route is left"):
            pl.plan_broadcast(topology, root, GIB, targets, relays=relays)
        return
    for nbytes in (100, 1 << 20, GIB):
        plan = pl.plan_broadcast(topology, root, nbytes, targets, relays=relays)
        check(topology, plan, root, targets)
        assert plan.bound_gb_per_s == pytest.approx(bound)
        assert not {j for route in plan.routes for _, j in hops_of(topology, route)} & set(barred)
    assert plan.gb_per_s >= (0.85 if relays else 0.99) * bound


def test_a_large_mesh_is_packed_to_its_bound():
    random, links = np.random.default_rng(0), {}
    for i, j in itertools.combinations(range(24), 2):
        links[i, j] = links[j, i] = random.uniform(5, 100)
    topology = mesh(links)
    plan = pl.plan_broadcast(topology, 0, GIB)
    check(topology, plan, 0, range(1, 24))
    assert plan.gb_per_s >= 0.99 * min(flow(topology, 0, j) for j in range(1, 24))


@pytest.mark.parametrize("path", REAL, ids=lambda path: path.name)
def test_real_machines_are_planned_as_well_as_their_wires_allow(path):
    topology = pl.Topology.load(path)
    gpus = range(len(topology.devices))
    for root in {HOST, 0, gpus[-1]}:
        targets = [gpu for gpu in gpus if gpu != root]
        for target in targets:
            plan = pl.plan_transfer(topology, root, target, GIB)
            check(topology, plan, root, [target])
            assert plan.gb_per_s >= 0.99 * plan.bound_gb_per_s
        if targets:
            plan = pl.plan_broadcast(topology, root, GIB)
            check(topology, plan, root, targets)
            assert plan.gb_per_s >= 0.99 * plan.attainable_gb_per_s


def test_a_dgx1_relays_over_every_link(dgx1):
    plan = pl.plan_transfer(dgx1, 0, 7, GIB)
    assert plan.kind is pl.TransferKind.MULTIPATH
    assert plan.gb_per_s == pytest.approx(150 + dgx1.rate(0, 7))
    assert len(plan.routes) <= 6
    assert plan.baseline_gb_per_s == dgx1.rate(0, 7)
    assert "times a plain copy" in plan.reason
    assert "4 links out of cuda:0" in plan.reason
    assert 1 < plan.seconds / (GIB / plan.gb_per_s / 1e9) < 1.02


@pytest.mark.parametrize("root", range(8))
def test_six_trees_fill_a_cube_mesh(dgx1, root):
    pcie = [pair for pair, hop in dgx1.hops.items() if hop.kind == "SYS"]
    plan = pl.plan_broadcast(dgx1, root, GIB, avoid=pcie)
    assert [route.gb_per_s for route in plan.routes] == [25] * 6
    assert plan.bound_gb_per_s == 150


def test_a_gap_that_cannot_be_closed_is_explained(dgx1):
    """Each target's own flow may have the link between the sockets, but four have to share it."""
    plan = pl.plan_broadcast(dgx1, 0, GIB)
    assert plan.gb_per_s == pytest.approx(150 + dgx1.rate(0, 7) / 4, rel=0.004)
    assert plan.attainable_gb_per_s < 0.99 * plan.bound_gb_per_s
    assert "targets share links" in plan.reason


def test_behind_a_switch_nothing_is_relayed_and_a_chain_is_enough():
    topology = switched(72)
    plan = pl.plan_transfer(topology, 3, 40, GIB)
    assert plan.kind is pl.TransferKind.DIRECT
    assert [route.edges for route in plan.routes] == [(("cuda:3", "cuda:40", "NV18"),)]
    plan = pl.plan_broadcast(topology, 0, GIB)
    assert [hops_of(topology, route) for route in plan.routes] == [[*itertools.pairwise(range(72))]]
    assert plan.gb_per_s == plan.bound_gb_per_s == 450
    check(topology, some := pl.plan_broadcast(topology, 0, GIB, [5, 9]), 0, [5, 9])
    assert len(some.routes[0].edges) == 2


def test_a_switch_needs_no_solver():
    script = f"""
import runpy, sys, peerlane as pl
topology = pl.Topology.parse(runpy.run_path({str(GENERATORS)!r})["switched"](8))
pl.plan_transfer(topology, 0, 7, 1 << 30), pl.plan_broadcast(topology, 0, 1 << 30)
assert "highspy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_plans_widen_with_the_size(dgx1):
    plans = [pl.plan_transfer(dgx1, 0, 7, 1 << power) for power in range(0, 31, 2)]
    assert [route.edges for route in plans[0].routes] == [(("cuda:0", "cuda:7", "SYS"),)]
    assert "at this size" in plans[0].reason
    assert plans[0].seconds > plans[0].latency > 0
    for figure in ("gb_per_s", "seconds"):
        figures = [getattr(plan, figure) for plan in plans]
        assert figures == sorted(figures)
    assert pl.plan_transfer(dgx1, 0, 7, 0).seconds == 0
    small = pl.plan_broadcast(dgx1, 0, 64)
    assert [hops_of(dgx1, route) for route in small.routes] == [[(0, j) for j in range(1, 8)]]


def test_relays_and_avoided_hops_lower_the_bound(dgx1):
    alone = pl.plan_transfer(dgx1, 0, 7, GIB, relays=())
    assert (alone.kind, alone.bound_gb_per_s) == (pl.TransferKind.DIRECT, dgx1.rate(0, 7))
    plan = pl.plan_transfer(dgx1, 0, 7, GIB, relays=["cuda:4"], avoid=[(0, 7)])
    assert [hops_of(dgx1, route) for route in plan.routes] == [[(0, 4), (4, 7)]]
    assert (plan.kind, plan.bound_gb_per_s) == (pl.TransferKind.MULTIPATH, 50)
    with pytest.raises(pl.TopologyError, match="from cuda:0 to cuda:7"):
        pl.plan_transfer(dgx1, 0, 7, GIB, relays=(), avoid=[(0, 7)])


def test_the_host_is_an_end_and_never_a_relay(dgx1):
    up, down = pl.plan_transfer(dgx1, "host", 3, GIB), pl.plan_transfer(dgx1, 3, HOST, GIB)
    check(dgx1, up, HOST, [3])
    check(dgx1, down, 3, [HOST])
    assert min(up.gb_per_s, down.gb_per_s) > 2 * dgx1.rate(HOST, 3)
    check(dgx1, pl.plan_broadcast(dgx1, 0, GIB, ["host", 5, 7]), 0, [HOST, 5, 7])


def test_a_staged_hop_is_named_so():
    topology = mesh({(0, 1): 5.0})
    topology.hops[0, 1] = Hop("SYS", topology.hops[0, 1].wires, direct=False)
    assert pl.plan_transfer(topology, 0, 1, GIB).kind is pl.TransferKind.HOST_STAGED


@pytest.mark.parametrize("scale", [1e-8, 1e6])
def test_the_unit_of_the_rates_does_not_matter(dgx1, scale):
    capacities = {wire: rate * scale for wire, rate in dgx1.capacities.items()}
    scaled = pl.Topology(dgx1.devices, {}, dgx1.hops, capacities, dgx1.nodes)
    for targets in ([7], [1, 6, 7], None):
        ours, usual = (pl.plan_broadcast(each, 0, GIB, targets) for each in (scaled, dgx1))
        assert ours.gb_per_s == pytest.approx(usual.gb_per_s * scale, rel=0.01)


def test_plans_are_cached_without_keeping_their_topology(monkeypatch):
    topology = switched(8)
    first = pl.plan_transfer(topology, 0, 7, GIB)
    monkeypatch.setattr(planner, "Network", None)
    assert pl.plan_transfer(topology, "cuda:0", np.int64(7), 2 * GIB).routes is first.routes
    reference = weakref.ref(topology)
    del topology
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("wrong", "error", "words"),
    [
        ({"topology": "dgx1.txt"}, TypeError, "Topology.load"),
        ({"root": 8}, IndexError, "no device 8"),
        ({"root": "cuda:9"}, ValueError, "cuda:9"),
        ({"root": 1.0}, TypeError, "number"),
        ({"nbytes": -1}, ValueError, "at least 0"),
        ({"nbytes": 1.5}, TypeError, "integer"),
        ({"nbytes": 10**400}, ValueError, "64 bits"),
        ({"targets": [0, 1]}, ValueError, "itself"),
        ({"targets": []}, ValueError, "no target"),
        ({"targets": 3}, TypeError, "list"),
        ({"relays": [9]}, IndexError, "no device 9"),
        ({"avoid": (0, 1)}, TypeError, "hop"),
        ({"avoid": [(0, 1, 2)]}, ValueError, "pair"),
    ],
)
def test_wrong_arguments(dgx1, wrong, error, words):
    with pytest.raises(error, match=words):
        pl.plan_broadcast(**{"topology": dgx1, "root": 0, "nbytes": GIB} | wrong)
