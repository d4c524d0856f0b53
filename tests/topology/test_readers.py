"""Reports into surveys: as printed, as mangled on the way, and too damaged to read."""

import html
import json
import re
import textwrap
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peerlane._errors import TopologyError
from peerlane._topology.readers import MOST_BYTES, merge, read

MACHINES = Path(__file__).parents[3] / "shared/machines"
EXPECTED = json.loads((MACHINES / "expected.json").read_text()) if MACHINES.is_dir() else {}

TOPO = """\
\tGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID
GPU0\t X \tNV12\tSYS\tPXB\t0-7,16-23\t0\t\tN/A
GPU1\tNV12\t X \tSYS\tPXB\t0-7,16-23\t0\t\tN/A
GPU2\tSYS\tSYS\t X \tSYS\t8-15,24-31\t1\t\tN/A
NIC0\tPXB\tPXB\tSYS\t X

NIC Legend:

  NIC0: mlx5_4
"""
P2P = """\
 \tGPU0\tGPU1\tGPU2
 GPU0\tX\tOK\tCNS
 GPU1\tOK\tX\tU
 GPU2\tCNS\tU\tX
"""
ROCM = """\
====== Hops between two GPUs ======
       GPU0   GPU1   GPU2
GPU0   0      1      3
GPU1   1      0      3
GPU2   3      3      0
==== Link Type between two GPUs ====
       GPU0   GPU1   GPU2
GPU0   0      XGMI   PCIE
GPU1   XGMI   0      PCIE
GPU2   PCIE   PCIE   0
GPU[0]\t: (Topology) Numa Node: 0
GPU[1]\t: (Topology) Numa Node: 0
GPU[2]\t: (Topology) Numa Node: 1
"""
AMD_SMI = """\
ACCESS TABLE:
             0000:0a:00.0 0000:1b:00.0 0000:c1:00.0
0000:0a:00.0 ENABLED      ENABLED      DISABLED
0000:1b:00.0 ENABLED      ENABLED      DISABLED
0000:c1:00.0 DISABLED     DISABLED     ENABLED
WEIGHT TABLE:
             0000:0a:00.0 0000:1b:00.0 0000:c1:00.0
0000:0a:00.0 0            15           72
0000:1b:00.0 15           0            72
0000:c1:00.0 72           72           0
LINK TYPE TABLE:
             0000:0a:00.0 0000:1b:00.0 0000:c1:00.0
0000:0a:00.0 SELF         XGMI         PCIE
0000:1b:00.0 XGMI         SELF         PCIE
0000:c1:00.0 PCIE         PCIE         SELF
NUMA BW TABLE:
             0000:0a:00.0 0000:1b:00.0 0000:c1:00.0
0000:0a:00.0 N/A          50000-50000  N/A
0000:1b:00.0 50000-50000  N/A          N/A
0000:c1:00.0 N/A          N/A          N/A
DMA TABLE:
             0000:0a:00.0 0000:1b:00.0 0000:c1:00.0
0000:0a:00.0 SELF         T            N/A
0000:1b:00.0 T            SELF         N/A
0000:c1:00.0 N/A          N/A          SELF

Legend:
  SELF = Current GPU
"""
SAMPLE = """\
Device: 0, NVIDIA A30, pciBusID: 1, pciDeviceID: 0, pciDomainID:0
P2P Connectivity Matrix
     D\\D     0     1     2
     0\t     1     1     0
     1\t     1     1     0
     2\t     0     0     1
Unidirectional P2P=Disabled Bandwidth Matrix (GB/s)
   D\\D     0      1      2
     0 800.00  11.10  11.20
     1  12.10 800.00  12.20
     2  13.10  13.20 800.00
Unidirectional P2P=Enabled Bandwidth (P2P Writes) Matrix (GB/s)
   D\\D     0      1      2
     0 800.00  91.25  11.20
     1  92.75 800.00  12.20
     2  13.10  13.20 800.00
"""
NVBANDWIDTH = """\
Running host_to_device_memcpy_ce.
memcpy CE CPU(row) -> GPU(column) bandwidth (GB/s)
         0       1       2
 0   25.10   25.20   25.35

Running host_to_all_memcpy_ce.
memcpy CE CPU(row) -> GPU(column) bandwidth (GB/s)
         0       1       2
 0   29.00   29.00   29.00

Running device_to_device_memcpy_write_ce.
memcpy CE GPU(row) <- GPU(column) bandwidth (GB/s)
         0       1       2
 0     N/A   90.00     N/A
 1   80.00     N/A     N/A
 2     N/A     N/A     N/A
"""
XML = """\
<system version="1">
  <cpu numaid="0">
    <pci busid="0000:01:00.0" class="0x060400">
      <pci busid="0000:02:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="0" sm="80"><nvlink target="0000:03:00.0" count="12" tclass="0x030200"/></gpu>
      </pci>
      <pci busid="0000:03:00.0" class="0x030200">
        <gpu dev="1" sm="80"><nvlink target="0000:02:00.0" count="12" tclass="0x030200"/></gpu>
      </pci>
    </pci>
  </cpu>
  <cpu numaid="1">
    <pci busid="0000:81:00.0" class="0x030200"><gpu dev="2" sm="80"/></pci>
  </cpu>
</system>
"""
OWN = {"topo": TOPO, "p2p": P2P, "rocm": ROCM, "sample": SAMPLE, "nvb": NVBANDWIDTH, "xml": XML}
OWN["amd-smi"] = AMD_SMI


def each_line(change):
    return lambda text: "\n".join(map(change, text.split("\n")))


def broken_at(width):
    def lines(line):
        line = line.expandtabs()
        return "\n".join(line[at : at + width] for at in range(0, len(line), width))

    return each_line(lines)


MANGLINGS = {
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "no byte order mark": lambda text: text.encode("utf-16-be"),
    "carriage returns": lambda text: text.replace("\n", "\r"),
    "non-breaking spaces": lambda text: text.expandtabs().replace(" ", "\xa0").encode("cp1252"),
    "single spaces": lambda text: re.sub("[ \t]+", " ", text).strip(),
    "double spacing": lambda text: text.replace("\n", "\n\n"),
    "colours": each_line(lambda line: f"\x1b[4m{line}\x1b[0m"),
    "remains of colours": each_line(lambda line: f"^[[1;32m{line}[0m"),
    "mail": each_line(lambda line: "\n".join(f"> > {part}" for part in textwrap.wrap(line, 48))),
    "log": each_line(lambda line: f"[rank 0] 2024-05-06 07:08:09,123 0: {line}"),
    "report": lambda text: f"GPU0 and GPU1 are slow:\n```\nme@GPU1:~$ ./run\n{text}```\nGPU0 OK\n",
    "web page": lambda text: f"<pre>{html.escape(text)}</pre>",
    "logged string": lambda text: json.dumps({"stdout": text}),
    "narrow terminal": broken_at(60),
    "twice": lambda text: text + text,
}


def cells(survey):
    return [survey.kinds, survey.p2p, survey.p2p_cells, survey.rates, survey.staged_rates]


def matrix(kinds, count):
    rows = [["", *(f"GPU{b}" for b in range(count))]]
    rows += [[f"GPU{a}", *(kinds.get((a, b), "X") for b in range(count))] for a in range(count)]
    return "".join("\t".join(row) + "\n" for row in rows)


@pytest.mark.parametrize("name", EXPECTED)
def test_real_reports(name):
    survey = read((MACHINES / name).read_bytes(), name)
    found = {"bandwidth": survey.rates, "p2p": survey.p2p_cells}.get(name.split("--")[0])
    assert len(survey.gpus) == EXPECTED[name]["gpus"]
    for pair, cell in EXPECTED[name]["pairs"].items():
        assert (found or survey.kinds)[tuple(map(int, pair.split("-")))] == cell


@pytest.mark.parametrize("mangling", MANGLINGS)
def test_mangled_reports_read_the_same(mangling):
    for name, text in (OWN | {name: (MACHINES / name).read_text() for name in EXPECTED}).items():
        mangled, survey = read(MANGLINGS[mangling](text), name), read(text)
        assert (cells(mangled), mangled.distances) == (cells(survey), survey.distances), name


def test_topo_matrix():
    survey = read(TOPO)
    assert (survey.gpus, survey.kinds[1, 0], survey.pcie_paths[0, 2]) == ([0, 1, 2], "NV12", "SYS")
    assert survey.sockets == {0: "0", 1: "0", 2: "1"}
    assert survey.nics == {"mlx5_4": {0: "PXB", 1: "PXB", 2: "SYS"}}


@pytest.mark.parametrize(
    "text",
    [
        TOPO.replace("\tGPU1\tGPU2\tNIC0", "GPU1GPU2NIC0"),
        TOPO.replace("\tGPU0", "", 1),
        TOPO.split("\n", 1)[1],
        TOPO.replace("\t", " | ").replace("GPU1", "**GPU 1**").replace("ID\n", "ID\n|--|:-:|\n"),
        TOPO.replace("\nGPU2", "\nWARNING: the fan is slow\nGPU2"),
        " ".join(TOPO.split()),
        broken_at(19)(TOPO),
    ],
    ids=["fused", "name lost", "no header", "Markdown", "stray line", "one line", "NV1 and 2"],
)
def test_damaged_but_legible(text):
    assert read(text).kinds == read(TOPO).kinds


def test_an_overwritten_cell_is_not_guessed():
    survey = read(TOPO.replace("PXB\t0-7", "PX0-7"))
    assert survey.nics == {"mlx5_4": {2: "SYS"}}
    assert "overwritten" in survey.notes[0]


def test_p2p_status():
    survey = read(P2P)
    assert (survey.p2p[0, 1], survey.p2p[0, 2], survey.p2p_cells[1, 2]) == (True, False, "U")
    assert (1, 2) not in survey.p2p
    atomics = "$ nvidia-smi topo -p2p a\n" + P2P.replace("OK", "NS")
    assert cells(read(P2P + atomics)) == cells(survey)


def test_rocm():
    survey = read(ROCM)
    assert (survey.kinds[0, 1], survey.kinds[2, 0], survey.sockets[2]) == ("XGMI", "PCIE", "1")


def test_amd_smi():
    survey = read(AMD_SMI)
    assert (survey.gpus, survey.kinds[0, 1], survey.kinds[2, 0]) == ([0, 1, 2], "XGMI", "PCIE")
    assert (survey.p2p[0, 1], survey.p2p[1, 2]) == (True, False)
    assert (survey.distances[0, 1], survey.distances[0, 2]) == (1, 4)
    assert read("LINK TYPE TABLE:\n  0000:0a:00.0\n0000:0a:00.0 SELF\n").gpus == [0]


def test_illegible_weights_cost_only_themselves():
    survey = read(AMD_SMI.replace("15", "l5", 1))
    assert (survey.kinds, survey.distances) == (read(AMD_SMI).kinds, {})
    assert "illegible" in survey.notes[0]


@pytest.mark.parametrize(
    ("lines", "model"),
    [
        ("GPU 0,1,2: NVIDIA B200\nGPU 0,1,2 Compute Capability: 10.0", "NVIDIA B200"),
        ("|   0  NVIDIA H100 80GB HBM3     On  | 00000000:18:00.0 Off |", "NVIDIA H100 80GB HBM3"),
        ("GPU[0]\t\t: Card Series: \t\tAMD Instinct MI300X", "AMD Instinct MI300X"),
        ("GPU[1]\t\t: GFX Version: \t\tgfx942", "gfx942"),
        ("    MARKET_NAME: AMD Instinct MI355X", "AMD Instinct MI355X"),
        ("GPU models and configuration: AMD Instinct MI210 (gfx90a)", "AMD Instinct MI210"),
        ("GPU 0,1: NVIDIA H200\nGPU 2: NVIDIA H100", "NVIDIA H200"),
        ("GPU 0,1: NVIDIA H100\nGPU 2: Tesla T4", "Tesla T4"),
    ],
)
def test_lines_that_name_the_model(lines, model):
    assert read(f"{lines}\n{P2P}").model == model


def test_a_card_without_links_does_not_speak_for_those_with_them():
    assert read("GPU 0,1: NVIDIA A100\nGPU 2: NVIDIA L4\n" + TOPO).model is None


@pytest.mark.parametrize(
    ("gcn", "model"),
    [("910", "gfx90a"), ("908", "gfx908"), ("gfx942:xnack-", "gfx942"), ("", None)],
)
def test_amds_compute_units_name_no_model(gcn, model):
    text = XML.replace("nvlink", "xgmi").replace('sm="80"', f'sm="80" gcn="{gcn}"')
    assert read(text).model == model


def test_benchmarks():
    survey = read(SAMPLE)
    assert (survey.rates[1, 0], survey.staged_rates[1, 0]) == (92.75, 12.1)
    assert (survey.p2p[0, 2], survey.model) == (False, "NVIDIA A30")
    assert read(SAMPLE.replace(".", ",")) == survey
    survey = read(NVBANDWIDTH)
    assert survey.rates == {(1, 0): 90, (0, 1): 80}
    assert survey.upload_rates == {0: 25.1, 1: 25.2, 2: 25.35}


def test_xml():
    survey = read(XML)
    assert (survey.kinds[0, 1], survey.pcie_paths[0, 1]) == ("NV12", "PIX")
    assert (survey.kinds[0, 2], survey.switched, survey.model) == ("SYS", False, "sm_80")
    assert survey.pcie_rates == {0: pytest.approx(31.5, abs=0.01)}
    switched = read(XML.replace('tclass="0x030200"', 'tclass="0x068000"'))
    assert (switched.kinds[0, 1], switched.switched) == ("NV12", True)


def test_what_refers_to_nothing_is_set_aside():
    survey = read(re.sub('target="[^"]*"', 'target="0000:99:00.0"', XML))
    assert survey.kinds[0, 1] == "PIX"
    assert "0000:99:00.0" in survey.notes[0]
    assert merge([survey, read(TOPO)]).kinds[0, 1] == "NV12"
    assert "GPU7" in read("GPU 7: NVIDIA A30\n" + TOPO).notes[0]


def test_merging():
    texts = [XML, TOPO, P2P, SAMPLE]
    surveys = list(map(read, texts))
    merged = merge(surveys)
    assert (merged.kinds[0, 1], merged.rates[0, 1], merged.model) == ("NV12", 91.25, "NVIDIA A30")
    assert cells(merged) == cells(read("".join(texts))) == cells(merge(surveys[::-1]))
    assert surveys == list(map(read, texts))
    assert merge([merged, read(SAMPLE.replace("91.25", "95.00"))]).rates[0, 1] == 95


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (matrix({}, 1), "number of GPUs, 1 against 3"),
        (TOPO.replace("NV12", "NV4"), "GPU0 to GPU1, NV4 against NV12"),
        (re.sub("<nvlink[^>]*>", "", XML), "GPU0 to GPU1, PIX against NV12"),
    ],
    ids=["GPUs", "cells", "tree"],
)
def test_contradictions(other, difference):
    with pytest.raises(TopologyError, match=difference):
        merge([read(TOPO), read(other)])
    with pytest.raises(TopologyError, match=r"line \d+: this report and another differ"):
        read(TOPO + other)


REFUSALS = {
    "no matrix of GPUs": "NVIDIA-SMI has failed",
    "line 3: the matrix lacks the row of GPU2": TOPO[: TOPO.index("\nGPU2")],
    "line 1: the matrix has a header and no rows": TOPO.split("\n")[0],
    "line 2: 'NVl2' is no cell": TOPO.replace("NV12", "NVl2", 1),
    "line 2: GPU0 has 3 legible cells": TOPO.replace("NV12\t", "", 1),
    "line 2: GPU0 has more cells": P2P.replace("OK", "OK\tOK", 1),
    "line 15: row 2 of the matrix should follow": SAMPLE[: SAMPLE.rindex("     2  13")],
    "line 4: the row's last figure is cut short": NVBANDWIDTH[: NVBANDWIDTH.index("5\n")],
    "line 12: the XML is damaged or cut short": XML[: XML.index('numaid="1"')],
    "line 8: a second GPU has dev=0": XML.replace('dev="1"', 'dev="0"'),
    "line 1: XML entities are refused": '<!DOCTYPE system [<!ENTITY a "b">]>\n' + XML,
    "deeper": '<system version="1">' + "<pci>" * 5000,
    "1,025 GPUs": " ".join(f"GPU{n}" for n in range(1025)) + "\nGPU0 X",
    "1,030 GPUs": '<system version="1">' + '<pci class="0x030200"/>' * 1030 + "</system>",
    "too much": P2P * 1001,
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_refusals(cause):
    with pytest.raises(TopologyError, match=rf"^paste\.txt\b.*{cause}.*; .+\Z"):
        read(REFUSALS[cause], "paste.txt")


def test_too_many_bytes():
    with pytest.raises(TopologyError, match="over 16 MB"):
        read(bytes(MOST_BYTES + 1))


@pytest.mark.parametrize("name", OWN)
def test_a_print_out_cut_anywhere_is_refused_or_right(name):
    whole = read(OWN[name])
    for end in range(len(OWN[name])):
        with suppress(TopologyError):
            part = read(OWN[name][:end])
            assert part.gpus == whole.gpus
            assert all(a in ({}, b) for a, b in zip(cells(part), cells(whole), strict=True))


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.integers(1, 12), st.randoms(use_true_random=True), st.sampled_from(list(MANGLINGS)))
def test_round_trip(count, random, mangling):
    kinds = {}
    for a in range(count):
        for b in range(a):
            kinds[a, b] = kinds[b, a] = random.choice(["NV1", "NV18", "PIX", "NODE", "SYS"])
    survey = read(MANGLINGS[mangling](matrix(kinds, count)))
    assert (survey.gpus, survey.kinds) == (list(range(count)), kinds)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.sampled_from(list(OWN.values())), st.integers(0, 600), st.integers(0, 9), st.binary())
def test_noise_raises_nothing_else(text, at, length, noise):
    with suppress(TopologyError):
        read(text[:at].encode() + noise + text[at + length :].encode())
