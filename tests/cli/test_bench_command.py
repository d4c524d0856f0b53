import functools
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

import peerlane as pl
from peerlane._cli import messages, weights
from peerlane._cli.app import app


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def bench(*arguments):
    command = [sys.executable, "-m", "peerlane", "bench", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def bench_here(*arguments):
    """Without the seconds that a new interpreter takes to load the program and bfloat16."""
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def model(tmp_path):
    tensors = {
        "[bold]weight": torch.randn(300, 500).bfloat16(),
        "quantized": torch.randn(64).to(torch.float8_e4m3fn),
        "packed": torch.ones(4, dtype=torch.uint8).view(
            getattr(torch, "float4_e2m1fn_x2", torch.int8)
        ),
        "scalar": torch.tensor(float("nan")),
        "empty": torch.empty(0, 3),
    }
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path / "model.safetensors"


def test_json_is_one_object_and_nothing_else(model):
    ended = bench(model, "--json")
    report = json.loads(ended.stdout)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert (report["verified"], report["bytes"]) == (True, 300_000 + 64 + 4 + 4)
    assert {"numpy copyto", "host -> cpu:1", "cpu:0 -> cpu:1", "cpu:1 -> host"} <= {
        row["name"] for row in report["results"] if row["value"] > 0 and row["unit"] == "GB/s"
    }
    assert "queue: 64-byte round trip" in [row["name"] for row in report["results"]]


def test_without_a_file_it_generates_tensors_and_prints_tables(monkeypatch):
    small = functools.partial(weights.generated, layers=2, width=64, vocabulary=1000)
    monkeypatch.setattr(weights, "generated", small)
    ended = bench_here()
    assert ended.exit_code == 0
    for text in ("cpu:1", "direct", "generated", "Against NumPy", "Every byte verified"):
        assert text in ended.stdout


@pytest.mark.parametrize("lazy", ["create", "schedule"])
def test_a_copy_that_is_skipped_fails_the_check(model, monkeypatch, lazy):
    schedule = pl.P2PTransferScheduler.schedule
    monkeypatch.setattr(messages, "measure", list)
    if lazy == "create":
        monkeypatch.setattr(
            pl.P2PBufferFactory,
            "create",
            lambda self, a, to: self.create_empty(to, a.shape, a.dtype),
        )
    else:
        monkeypatch.setattr(
            pl.P2PTransferScheduler,
            "schedule",
            lambda *ends: schedule(*ends, count=ends[1].size // 2),
        )
    ended = bench_here(model, "--json")
    assert ended.exit_code == 1
    assert json.loads(ended.stdout)["verified"] is False


DAMAGE = {
    "empty": lambda whole: b"",
    "cut in the header": lambda whole: whole[:40],
    "cut in the data": lambda whole: whole[:-1],
    "text": lambda whole: b"version https://git-lfs.github.com/spec/v1\n",
    "noise": lambda whole: np.random.default_rng(0).bytes(1000),
    "no tensors": lambda whole: (2).to_bytes(8, "little") + b"{}",
}


@pytest.mark.parametrize("fault", [*DAMAGE, "missing", "folder"])
def test_a_bad_file_gets_one_line_and_status_2(model, fault):
    whole = model.read_bytes()
    model.unlink()
    if fault in DAMAGE:
        model.write_bytes(DAMAGE[fault](whole))
    elif fault == "folder":
        model.mkdir()
    ended = bench_here(model)
    assert (ended.exit_code, ended.stdout, ended.stderr.count("\n")) == (2, "", 1)
    assert str(model) in ended.stderr


@pytest.mark.parametrize(("arguments", "threads"), [(["--fast"], ""), ([], "0")])
def test_a_wrong_option_or_setting_gets_one_line_and_status_2(monkeypatch, arguments, threads):
    monkeypatch.setenv("PEERLANE_THREADS", threads)
    ended = bench(*arguments)
    assert (ended.returncode, ended.stdout, ended.stderr.count("\n")) == (2, "", 1)
