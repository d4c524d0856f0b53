"""Plans stay within what the wiring can carry, and take the slower of two readings."""

from pathlib import Path

import pytest

from peerlane import Topology, plan_transfer

MACHINES = Path(__file__).parents[3] / "shared/cases/machines"
MI250_NEIGHBOURS = ["126", "035", "034", "127", "256", "147", "047", "356"]


def table(count, cell, own=" X ", title="", numa=None):
    lines = [title, "\t".join(["", *(f"GPU{j}" for j in range(count))])]
    lines[1] += "\tCPU Affinity\tNUMA Affinity" * bool(numa)
    for i in range(count):
        cells = [own if i == j else str(cell(i, j)) for j in range(count)]
        lines.append("\t".join([f"GPU{i}", *cells, *(["0-7", numa[i]] if numa else [])]))
    return "\n".join(lines) + "\n"


def uniform(count, kind, numa=None):
    return table(count, lambda i, j: kind, numa=numa)


def rocm(count, kind=lambda i, j: "XGMI", weight=None):
    weights = table(count, weight, "0", "Weight between two GPUs") if weight else ""
    return weights + table(count, kind, "0", "Link Type between two GPUs")


def mi250_weight(i, j):
    return 15 if str(j) in MI250_NEIGHBOURS[i] else 30


def planned(machine, source=0, target=1):
    plan = plan_transfer(machine, source, target, 1 << 30)
    return round(plan.gb_per_s, 1), len(plan.routes)


def processors(machine):
    return list(machine.nodes.values()).count("cpu")


def noted(machine, words):
    return any(words in note for note in machine.notes)


@pytest.mark.parametrize(
    ("count", "kind", "gpu", "plan"),
    [
        (4, "NV18", "gb200", (900, 1)),
        (4, "NV18", None, (450, 1)),
        (3, "NV12", None, (300, 1)),
        (3, "NV8", None, (200, 1)),
        (4, "NV6", "v100", (150, 1)),
        (8, "NV18", "a100", (300, 1)),
        (2, "NV18", "a100", (300, 1)),
        (2, "NV4", "rtx4090", (31.5, 1)),
        (4, "NV6", None, (450, 3)),
        (4, "NV4", "a100", (300, 3)),
    ],
)
def test_a_gpu_has_no_more_links_than_its_model(count, kind, gpu, plan):
    assert planned(Topology.parse(uniform(count, kind), gpu=gpu)) == plan


def test_an_overdrawn_mesh_keeps_its_pairs_limits():
    text = table(4, lambda i, j: "NV3" if i ^ j == 1 else "NV1")
    machine = Topology.parse(text, gpu="p100")
    assert (machine.rate(0, 1), machine.rate(0, 2), planned(machine)[0]) == (60, 20, 60)


def test_partitions_share_the_links_of_their_gpu():
    machine = Topology.parse(rocm(16, weight=lambda i, j: 15), gpu="mi300x")
    assert planned(machine)[0] == 7 * 64
    assert noted(machine, "given 7 links")
    assert "nvswitch" not in machine.nodes.values()


@pytest.mark.parametrize(
    ("numa", "count"), [("0011", 2), ("0000", 1), ("0123", 4), (["0-1"] * 4, 1), (None, 4)]
)
def test_no_relay_gains_where_every_cell_is_sys(numa, count):
    machine = Topology.parse(uniform(4, "SYS", numa))
    assert processors(machine) == count
    assert planned(machine) == planned(machine, 0, 3) == (20, 1)
    assert noted(machine, "the slower is assumed") == (count < 4)


def test_a_measurement_adds_no_processor():
    assert processors(Topology.parse(uniform(2, "PHB", "00")).measured({(-1, 0): 20})) == 1


def test_slower_measured_copies_share_a_link():
    text = "memcpy CE GPU(row) -> GPU(column) bandwidth (GB/s)\n 0 1 2 3\n"
    for i in range(4):
        text += f"{i} " + " ".join(("N/A", "26.0", "22.0", "22.0")[i ^ j] for j in range(4)) + "\n"
    machine = Topology.parse(text)
    assert (planned(machine), planned(machine, 0, 3)) == ((26, 1), (22, 1))


def test_xgmi_between_strangers_crosses_the_neighbours_links():
    machine = Topology.parse(rocm(8, weight=mi250_weight))
    assert machine.hops[0, 3].wires == (("cuda:0", "cuda:1"), ("cuda:1", "cuda:3"))
    assert machine.link(0, 3).kind == "XGMI"
    assert planned(machine)[0] == planned(machine, 0, 7)[0] == 150


def test_only_weights_or_a_model_make_all_of_eight_gpus_neighbours():
    assert planned(Topology.parse(rocm(8)))[0] == 150
    assert planned(Topology.parse(rocm(8, weight=lambda i, j: 15))) == (350, 7)
    assert planned(Topology.parse(rocm(8), gpu="mi355x")) == (537.6, 7)


def test_weights_tell_amds_processors_apart():
    text = rocm(4, lambda i, j: "PCIE", lambda i, j: 40 if i ^ j == 1 else 72)
    machine = Topology.parse(text)
    assert (processors(machine), planned(machine), planned(machine, 0, 2)) == (
        2,
        (31.5, 1),
        (20, 1),
    )


@pytest.mark.parametrize("order", [1, -1])
def test_rccls_neighbours_agree_with_routed_xgmi(order):
    xml = '<system version="2"><cpu numaid="0">'
    for gpu, neighbours in enumerate(MI250_NEIGHBOURS):
        links = "".join(f'<xgmi target="{other}" count="1"/>' for other in neighbours)
        xml += f'<pci busid="{gpu}"><gpu dev="{gpu}" sm="104" gcn="910">{links}</gpu></pci>'
    texts = [xml + "</cpu></system>\n", rocm(8, weight=mi250_weight)]
    assert planned(Topology.parse("".join(texts[::order])))[0] == 150


@pytest.mark.skipif(not MACHINES.is_dir(), reason="the real reports are not here")
@pytest.mark.parametrize(
    ("name", "near", "far", "count"),
    [
        ("amdsmi--mi300x-x8.txt", 350, 350, 1),
        ("bandwidth--rtx5090x2-p2p-slow.txt", 42.5, 42.5, 1),
        ("nvbandwidth--a6000x6.txt", 26.3, 22.6, 1),
        ("nvbandwidth--h100x8-host-quoted.txt", 35.2, 35.1, 1),
        ("rccl--mi250x-x8.xml", 181.5, 181.5, 1),
        ("rccl--mi300x-x8.xml", 448, 448, 2),
        ("rocm--mi350x-x8.txt", 350, 350, 2),
        ("topo--gb200x4.txt", 450, 450, 2),
        ("topo--h100x4-nv6.txt", 450, 450, 4),
        ("topo--rtx4090x8-all-sys.txt", 20, 20, 2),
        ("topo-p2p--rtx5090x2-gns.txt", 31.5, 31.5, 1),
    ],
)
def test_real_machines(name, near, far, count, tmp_path):
    machine = Topology.load(MACHINES / name)
    last = len(machine.devices) - 1
    assert (planned(machine)[0], planned(machine, 0, last)[0]) == (near, far)
    assert processors(machine) == count
    machine.save(tmp_path / "saved.json")
    assert vars(Topology.load(tmp_path / "saved.json")) == vars(machine)
