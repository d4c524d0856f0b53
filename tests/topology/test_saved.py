"""A file that an earlier Peerlane saved must load for good. Never edit one: add the next."""

import json
from pathlib import Path

import peerlane as pl

HERE = Path(__file__).parent
HOST = -1


def test_version_1_loads_whole():
    machine = pl.Topology.load(HERE / "saved-v1.json")
    assert machine.devices == ["cuda:0", "cuda:1"]
    assert machine.notes == ("Peer access is denied from cuda:1 to cuda:0.",)
    assert machine.nodes == {
        **{"cuda:0": "gpu", "cuda:1": "gpu"},
        **{"fabric": "nvswitch", "bridge": "pcie", "socket": "cpu", "mlx5_0": "nic"},
    }
    assert list(machine.capacities.values()) == [300, 287.5, 25, 24, 23, 22, 13, 12, 50]
    assert [machine.link(i, j) for i in (0, 1) for j in (0, 1)] == [
        pl.Link("X", None, None),
        pl.Link("NV12", 287.5, True),
        pl.Link("PIX", 0.0, False),
        pl.Link(None, None, None),
    ]
    assert {
        pair: (hop.kind, hop.direct, " ".join([hop.wires[0][0], *(to for _, to in hop.wires)]))
        for pair, hop in machine.hops.items()
    } == {
        (0, 1): ("NV12", True, "cuda:0 fabric cuda:1"),
        (1, 0): ("PIX", False, "cuda:1 bridge socket bridge cuda:0"),
        (0, HOST): ("PCIe", True, "cuda:0 bridge socket"),
        (HOST, 0): ("PCIe", True, "socket bridge cuda:0"),
        (1, HOST): ("PCIe", True, "cuda:1 bridge socket"),
        (HOST, 1): ("PCIe", True, "socket bridge cuda:1"),
    }
    assert (machine.rate(0, 1), machine.rate(1, 0)) == (287.5, 12)


def test_what_is_saved_today_has_a_file_of_its_version(tmp_path):
    pl.Topology.load(HERE / "saved-v1.json").save(tmp_path / "again.json")
    saved = json.loads((tmp_path / "again.json").read_text())
    assert saved == json.loads((HERE / f"saved-v{saved['version']}.json").read_text())
