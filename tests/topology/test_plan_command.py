import json
import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

import peerlane as pl
from peerlane._cli.app import app
from peerlane._cli.drawing import drawing
from peerlane._topology.graph import Hop

GENERATED = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/machines.py"))
REAL = sorted((Path(__file__).parents[3] / "shared/machines").glob("*--*"))


def plan(*arguments, machine=GENERATED["dgx1"]()):  # noqa: B008
    return CliRunner().invoke(app, ["plan", *map(str, arguments)], input=machine)


def texts(svg):
    return [node.text or "" for node in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_json_has_routes_over_gpu_numbers():
    report = json.loads(plan("--from", 0, "--to", 7, "--size", "1GiB", "--json").stdout)
    assert list(report) == ["gb_per_s", "bound_gb_per_s", "seconds", "routes"]
    assert report["routes"][0] == {"gb_per_s": 50, "edges": [[0, 4, "NV2"], [4, 7, "NV2"]]}
    assert report["gb_per_s"] == pytest.approx(report["bound_gb_per_s"])


@pytest.mark.parametrize(
    ("source", "to", "targets"),
    [(2, "all", {0, 1, 3, 4, 5, 6, 7}), (0, "1, 2,3", {1, 2, 3}), (3, "host", {"host"})],
)
def test_every_route_reaches_the_targets(source, to, targets):
    for route in json.loads(plan("--from", source, "--to", to, "--json").stdout)["routes"]:
        assert route["edges"][0][0] == source
        assert targets <= {edge[1] for edge in route["edges"]}


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [("512", 512), ("64KiB", 65536), ("1.5GB", 15 * 10**8), ("2 mib", 2 << 20), ("0", 0)],
)
def test_sizes(size, nbytes):
    expected = pl.plan_transfer(pl.Topology.parse(GENERATED["dgx1"]()), "host", 5, nbytes)
    report = json.loads(plan("--from", "host", "--to", 5, "--size", size, "--json").stdout)
    assert report["seconds"] == expected.seconds


def test_the_text_explains_the_plan():
    shown = plan("--to", 7).stdout
    for part in ("0 -NV2-> 4 -NV2-> 7", "Bound", "out of cuda:0", "times a plain copy", "V100"):
        assert part in shown
    assert "times a chain (50 GB/s)" in plan("--to", "all").stdout


def test_the_text_counts_launches_where_they_matter():
    assert "74.9 GB/s and 1.5 ms" in plan("--to", "all", "--size", "64MiB").stdout
    assert "launches" not in plan("--to", 7, "--size", "1GiB").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--to", "8"], "from 0 to 7"),
        (["--from", "-1"], "from 0 to 7"),
        (["--to", "1,,2"], "--to"),
        (["--to", "0"], "itself"),
        (["--size", "lots"], "64KiB"),
        (["--size", "-1"], "64KiB"),
        (["--size", "1.5"], "whole number"),
        (["--size", "99999999999TB"], "64 bits"),
        (["--svg", "no/such/folder.svg"], "cannot write"),
        (["no-such-file.txt"], "no-such-file.txt"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause):
    ended = plan(*arguments, "--json")
    assert (ended.exit_code, ended.stdout) == (2, "")
    (line,) = ended.stderr.splitlines()
    assert cause in line


def test_the_picture_has_the_gpus_and_the_routes(tmp_path):
    assert plan("--to", 7, "--svg", tmp_path / "plan.svg").exit_code == 0
    assert {*"01234567", "0 → 4 → 7", "50 GB/s"} <= set(texts((tmp_path / "plan.svg").read_bytes()))


@pytest.mark.parametrize("path", REAL, ids=lambda path: path.name)
def test_every_real_machine_is_drawn(path, tmp_path):
    requests = [("host", "all"), (0, "host"), (0, "all"), (1, 0)]
    for source, to in requests[: 2 * len(pl.Topology.load(path).devices)]:
        ended = plan(path, "--from", source, "--to", to, "--svg", tmp_path / "plan.svg")
        assert ended.exit_code == 0, ended.output
        assert "0" in texts((tmp_path / "plan.svg").read_bytes())


def test_names_cannot_break_the_picture():
    ids = ["<a>&\x1b", "</text>"]
    topology = pl.Topology(ids, {}, {(0, 1): Hop("<b>", (tuple(ids),))}, {tuple(ids): 1.0}, {})
    svg = drawing(topology, pl.plan_transfer(topology, 0, 1, 1), ids, "<script>", ["]]>&"])
    assert {"<script>", "]]>&"} <= set(texts(svg))
