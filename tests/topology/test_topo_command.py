import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from peerlane._cli.app import app

BRIDGED = "\tGPU0\tGPU1\tGPU3\nGPU0\t X \tNV4\tSYS\nGPU1\tNV4\t X \tSYS\nGPU3\tSYS\tSYS\t X \n"


def topo(*arguments, **options):
    return CliRunner().invoke(app, ["topo", *map(str, arguments)], **options)


@pytest.fixture
def bridged(tmp_path):
    (tmp_path / "topo.txt").write_text(BRIDGED)
    return tmp_path / "topo.txt"


def test_json_has_each_ordered_pair_by_its_printed_numbers(bridged):
    report = json.loads(topo(bridged, "--json").stdout)
    assert (report["gpus"], len(report["links"])) == (3, 6)
    assert report["links"][:2] == [
        {"source": 0, "target": 1, "kind": "NV4", "gb_per_s": 56.25, "p2p": True},
        {"source": 0, "target": 3, "kind": "SYS", "gb_per_s": 20.0, "p2p": None},
    ]


def test_the_matrix_comes_with_rates_a_legend_and_notes(bridged):
    lines = [" ".join(line.split()) for line in topo(bridged).stdout.splitlines()]
    assert {"GPU0 X NV4 SYS", "GPU0 X 56.25 20 31.5", "NV# that many NVLinks"} <= set(lines)
    assert any(line.startswith("Note:") and "RTX 3090" in line for line in lines)


def test_a_narrow_terminal_loses_no_cell(bridged):
    shown = topo(bridged, env={"COLUMNS": "22"}).stdout.partition("A rate")[0]
    assert max(map(len, shown.splitlines())) <= 22
    assert (shown.count("SYS"), shown.count("56.25")) == (4, 2)


def test_a_large_machine_is_summed_up():
    names = [f"GPU{i}" for i in range(72)]
    rows = [[a, *("X" if a == b else "NV18" for b in names)] for a in names]
    shown = topo("--gpu", "b200", input="\n".join(map("\t".join, [["", *names], *rows]))).stdout
    assert "NV18: 5112 links, at 900 GB/s" in shown


@pytest.mark.parametrize("dash", [[], ["-"]])
def test_it_reads_what_is_piped_in(dash):
    report = json.loads(topo(*dash, "--json", "--nvlink", 10, input=BRIDGED).stdout)
    assert report["links"][0]["gb_per_s"] == 40


def test_what_it_saves_reads_the_same(bridged, tmp_path):
    first = topo(bridged, "--gpu", "a100", "--save", tmp_path / "saved.json")
    assert topo(tmp_path / "saved.json").stdout == first.stdout


def test_text_from_a_file_stays_text(bridged, tmp_path):
    saved = tmp_path / "saved.json"
    topo(bridged, "--save", saved)
    text = saved.read_text().replace("SYS", "[red]\\u001b")
    saved.write_text(json.dumps(json.loads(text) | {"notes": ["[/b] :smile: \x1b[2J\ud800"]}))
    shown = topo(saved).stdout
    assert "[/b] :smile:" in shown
    assert "[red]" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize(
    "arguments",
    [["absent\n.txt"], ["."], ["-"], ["--gpu", "abacus"], ["--pcie", "-1"], ["--nvlink", "inf"]],
)
def test_bad_input_ends_with_one_line(arguments):
    ended = topo(*arguments, "--json", input="no matrix here")
    assert (ended.exit_code, ended.stdout, ended.stderr.count("\n")) == (2, "", 1)


def test_a_file_that_cannot_be_saved_is_bad_input(bridged, tmp_path):
    ended = topo(bridged, "--save", tmp_path / "no/such/folder")
    assert (ended.exit_code, ended.stdout) == (2, "")
    assert "cannot save" in ended.stderr


def test_without_a_gpu_it_shows_the_host_devices():
    ended = subprocess.run(
        [sys.executable, "-m", "peerlane", "topo"],
        stdin=subprocess.DEVNULL,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    assert "No GPU" in ended.stdout
    assert "cpu:1" in ended.stdout
