"""From reports to wires: what is shared, what is assumed, and what is saved."""

import io
import itertools
import json
import time
from pathlib import Path

import pytest

from peerlane import Topology, TopologyError
from peerlane._topology.graph import HOST

MACHINES = Path(__file__).parents[3] / "shared/machines"
CUBE_MESH = ["123344", "022355", "011336", "001227", "005677", "114667", "245577", "344566"]


def matrix(gpus, cell):
    gpus = range(gpus) if isinstance(gpus, int) else gpus
    rows = [[f"GPU{i}", *(" X " if i == j else cell(i, j) for j in gpus)] for i in gpus]
    return "\n".join(map("\t".join, [["", *(f"GPU{j}" for j in gpus)], *rows])) + "\n"


def bandwidths(enabled, disabled=None):
    text = "[P2P (Peer-to-Peer) GPU Bandwidth Latency Test]\n"
    for title, rows in ("Disabled", disabled), ("Enabled", enabled):
        if rows:
            text += f"Unidirectional P2P={title} Bandwidth Matrix (GB/s)\n"
            text += "   D\\D " + " ".join(map(str, range(len(rows)))) + "\n"
            for i, row in enumerate(rows):
                text += f"     {i} " + " ".join(f"{rate:.2f}" for rate in row) + "\n"
    return text


def pcie_tree(i, j):
    return "PIX" if i // 2 == j // 2 else "PHB" if i // 4 == j // 4 else "SYS"


def cube_mesh(i, j):
    return f"NV{count}" if (count := CUBE_MESH[i].count(str(j))) else "SYS"


DGX1 = matrix(8, cube_mesh)


@pytest.fixture
def merged(tmp_path):
    def load(*texts):
        paths = [tmp_path / f"{number}.txt" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return Topology.load(*paths)

    return load


def shared(topology, *pairs):
    """The capacities of the wires that all of these copies cross."""
    wires = set.intersection(*(set(topology.hops[pair].wires) for pair in pairs))
    return sorted(topology.capacities[wire] for wire in wires)


def noted(topology, words):
    return any(words in note for note in topology.notes)


def test_a_cube_mesh_is_taken_for_v100s_on_pcie_3():
    dgx = Topology.parse(DGX1)
    assert [dgx.rate(0, j) for j in range(1, 8)] == [25, 25, 50, 50, 10, 10, 10]
    assert dgx.rate(HOST, 0) == dgx.rate(7, HOST) == 15.75
    assert vars(dgx.link(0, 3)) == {"kind": "NV2", "gb_per_s": 50, "p2p": True}
    assert vars(dgx.link("cuda:0", "cuda:7")) == {"kind": "SYS", "gb_per_s": 10, "p2p": None}
    assert dgx.link(2, 2).kind == "X"
    assert noted(dgx, "V100")


def test_a_shared_bottleneck_counts_once():
    tree = Topology.parse(matrix(8, pcie_tree), gpu="v100")
    assert shared(tree, (0, 2), (1, 3)) == [15.75, 15.75]  # two switches' uplinks
    assert shared(tree, (0, 4), (2, 6)) == [10]
    assert shared(tree, (HOST, 0), (HOST, 1)) == [15.75]
    assert shared(tree, (0, 1), (HOST, 0)) == shared(tree, (0, 4), (4, 0)) == []


def test_nics_show_the_switches_that_nvlinks_hide():
    dgx = Topology.parse(
        "\tGPU0\tGPU1\tGPU2\tmlx5_0\n"
        "GPU0\t X \tNV2\tNV2\tPIX\n"
        "GPU1\tNV2\t X \tNV2\tPIX\n"
        "GPU2\tNV2\tNV2\t X \tPHB\n"
        "mlx5_0\tPIX\tPIX\tPHB\t X \n"
    )
    assert shared(dgx, (HOST, 0), (HOST, 1))
    assert not shared(dgx, (HOST, 0), (HOST, 2))
    assert "nic" in dgx.nodes.values()


@pytest.mark.parametrize(
    ("gpus", "kind", "rate", "switched"),
    [
        (2, "NV12", 300, False),
        (2, "NV4", 56.25, False),
        (4, "NV4", 100, False),
        (4, "NV6", 150, False),
        (8, "NV12", 300, True),
        (16, "NV6", 150, True),
        (72, "NV18", 450, True),
    ],
)
def test_only_more_than_four_fully_connected_gpus_imply_a_switch(gpus, kind, rate, switched):
    machine = Topology.parse(matrix(gpus, lambda i, j: kind))
    assert machine.rate(0, 1) == rate
    assert ("nvswitch" in machine.nodes.values()) == switched
    if gpus > 2:
        assert shared(machine, (0, 1), (0, 2)) == [rate] * switched


def test_a_gpu_that_lost_a_link_is_still_behind_the_switch():
    machine = Topology.parse(matrix(8, lambda i, j: "NV11" if 3 in (i, j) else "NV12"))
    assert (machine.rate(0, 1), machine.rate(0, 3)) == (300, 275)
    assert shared(machine, (0, 1), (0, 3)) == [300]


@pytest.mark.parametrize(
    ("given", "nvlink", "pcie"),
    [
        ({"gpu": "h100"}, 25, 63),
        ({"gpu": "Tesla P100-SXM2-16GB"}, 20, 15.75),
        ({"gpu": "B200", "pcie_gb_per_s": 50}, 50, 50),
        ({"nvlink_gb_per_s": 22.5}, 22.5, 15.75),
    ],
)
def test_the_user_overrides_what_is_inferred(given, nvlink, pcie):
    dgx = Topology.parse(DGX1, **given)
    assert (dgx.rate(0, 1), dgx.rate(0, 3), dgx.rate(HOST, 0)) == (nvlink, 2 * nvlink, pcie)


@pytest.mark.parametrize(
    "given", [{"gpu": "abacus"}, {"pcie_gb_per_s": 0}, {"nvlink_gb_per_s": float("nan")}]
)
def test_a_senseless_override_is_refused(given):
    with pytest.raises(ValueError, match=r"unknown GPU|must be from"):
        Topology.parse(DGX1, **given)


def test_a_pair_without_peer_access_goes_by_the_host(merged):
    machine = merged(matrix(2, lambda i, j: "PIX"), matrix(2, lambda i, j: "CNS"))
    assert (machine.link(0, 1).p2p, machine.hops[0, 1].direct) == (False, False)
    assert machine.hops[0, 1].wires == machine.hops[0, HOST].wires + machine.hops[HOST, 1].wires


def test_what_is_not_printed_is_unknown():
    link = Topology.parse(matrix(2, lambda i, j: "OK")).link(0, 1)
    assert vars(link) == {"kind": None, "gb_per_s": None, "p2p": True}


def test_devices_keep_their_printed_numbers():
    assert Topology.parse(matrix([2, 5], lambda i, j: "PHB")).devices == ["cuda:2", "cuda:5"]


def test_measured_rates_beat_labels_in_each_direction(merged):
    machine = merged(matrix(2, lambda i, j: "NV2"), bandwidths([[700, 61], [12, 700]]))
    assert (machine.rate(0, 1), machine.rate(1, 0)) == (61, 12)
    assert vars(machine.link(1, 0)) == {"kind": "NV2", "gb_per_s": 12, "p2p": True}


def test_staging_is_used_where_it_was_measured_to_be_faster():
    machine = Topology.parse(bandwidths([[900, 27], [11, 900]], [[900, 22], [23, 900]]))
    assert (machine.rate(0, 1), machine.hops[0, 1].direct) == (27, True)
    assert (machine.rate(1, 0), machine.hops[1, 0].direct) == (23, False)
    assert machine.link(1, 0).gb_per_s == 11
    assert noted(machine, "from GPU 1 to 0")


@pytest.mark.parametrize("rates", [(10, 11, 12), (275, 21, 21), (770, 771, 772)])
def test_measurements_alone_give_a_gpu_one_budget(rates):
    machine = Topology.parse(
        bandwidths([[(900, *rates)[i ^ j] for j in range(4)] for i in range(4)])
    )
    assert tuple(machine.rate(0, j) for j in (1, 2, 3)) == rates
    assert min(shared(machine, (0, 1), (0, 2), (0, 3))) == max(rates)
    assert min(shared(machine, (1, 0), (2, 0), (3, 0))) == max(rates)


def test_measured_changes_a_copy_and_only_the_measured_hops():
    dgx = Topology.parse(DGX1)
    rates = {(0, 1): 23.0, (0, 7): 2.0, (HOST, 5): 12.0, (3, 0): 55.0}
    calibrated = dgx.measured(rates)
    for pair in dgx.hops:
        assert calibrated.rate(*pair) == rates.get(pair, dgx.rate(*pair))
    assert (calibrated.link(0, 7).gb_per_s, dgx.link(0, 7).gb_per_s) == (2, 10)
    assert calibrated.measured({(0, 7): 9}).rate(0, 7) == 9


def test_measuring_every_pair_behind_a_switch_shrinks_the_budget():
    machine = Topology.parse(matrix(8, lambda i, j: "NV12"))
    calibrated = machine.measured(dict.fromkeys(itertools.permutations(range(8), 2), 270))
    assert shared(calibrated, (0, 1), (0, 2)) == [270]


@pytest.mark.parametrize(
    ("rates", "error"),
    [({(0, 0): 1}, ValueError), ({(0, 1): -1}, ValueError), ({(0, 8): 1}, IndexError)],
)
def test_a_senseless_measurement_is_refused(rates, error):
    with pytest.raises(error):
        Topology.parse(DGX1).measured(rates)


@pytest.fixture
def saved(tmp_path):
    Topology.parse(matrix(2, lambda i, j: "NV2")).measured({(HOST, 0): 1 / 3}).save(tmp_path / "t")
    return tmp_path / "t"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_saved_topology_survives_an_editor(saved, encoding):
    edited = json.dumps(json.loads(saved.read_text()), indent=2, sort_keys=True)
    assert vars(Topology.parse(edited.encode(encoding))) == vars(Topology.load(saved))


def test_a_damaged_saved_topology_is_refused_or_still_whole(saved):
    def damaged(value):
        yield from (None, True, -2, 99, 10**400, float("nan"), "x", [], [[]], {})
        if isinstance(value, dict):
            for key, part in value.items():
                yield {other: value[other] for other in value if other != key}
                yield from (value | {key: each} for each in damaged(part))
        elif isinstance(value, list) and value:
            yield value[1:]
            for at, part in enumerate(value[:5]):
                yield from ([*value[:at], each, *value[at + 1 :]] for each in damaged(part))

    for document in damaged(json.loads(saved.read_text())):
        try:
            machine = Topology.parse(json.dumps(document))
        except TopologyError:
            continue
        assert all(machine.rate(*pair) > 0 for pair in machine.hops)
        assert machine.link(0, 1)
        assert machine.rate(1, 0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.replace('"version":1', '"version":2'), "upgrade"),
        (lambda text: text[:-20], "malformed"),
        (lambda text: "[" * 100_000 + text, "malformed"),
    ],
)
def test_a_saved_topology_that_cannot_be_read_says_why(saved, change, cause):
    with pytest.raises(TopologyError, match=cause):
        Topology.parse(change(saved.read_text()))


def test_a_saved_topology_takes_no_overrides(saved):
    with pytest.raises(TopologyError, match="saved topology"):
        Topology.load(saved, gpu="h100")


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(DGX1.encode("utf-16"))))
    assert len(Topology.load("-").devices) == 8


def test_a_huge_or_missing_file_is_refused_at_once(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(TopologyError, match="16 MB"):
        Topology.load(tmp_path / "huge")
    with pytest.raises(TopologyError, match="No such file"):
        Topology.load(tmp_path / "absent")


def test_a_large_machine_is_built_quickly():
    text = matrix(256, lambda i, j: "NV18" if i // 64 == j // 64 else "SYS")
    start = time.process_time()
    machine = Topology.parse(text)
    assert time.process_time() - start < 5
    assert list(machine.nodes.values()).count("nvswitch") == 4


@pytest.mark.skipif(not MACHINES.is_dir(), reason="the real reports are not here")
def test_every_real_machine_is_whole_and_round_trips(tmp_path):
    for name, expected in json.loads((MACHINES / "expected.json").read_text()).items():
        machine = Topology.load(MACHINES / name)
        ends = [HOST, *range(expected["gpus"])]
        assert machine.hops.keys() == set(itertools.permutations(ends, 2))
        assert all(machine.rate(*pair) > 0 for pair in machine.hops)
        assert set(itertools.chain(*machine.capacities)) <= machine.nodes.keys()
        for pair, cell in expected["pairs"].items():
            link = machine.link(*map(int, pair.split("-")))
            if name.startswith("p2p"):
                assert link.p2p == (cell == "OK"), name
            else:
                assert cell in (link.kind, link.gb_per_s), name
        machine.save(tmp_path / "saved.json")
        assert vars(Topology.load(tmp_path / "saved.json")) == vars(machine)
