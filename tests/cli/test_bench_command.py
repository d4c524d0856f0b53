import errno
import functools
import json
import multiprocessing.synchronize
import os
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import stand_in
import torch
from queues.workers import die
from safetensors import SafetensorError
from safetensors.torch import save_file
from typer.testing import CliRunner

import peerlane as pl
from peerlane._cli import blocks, messages, updates, weights
from peerlane._cli.app import app

BENCH = [sys.executable, "-m", "peerlane", "bench"]
RELEASED_ROWS = [
    "numpy copy",
    *(f"host -> cpu:{n}{pool}" for n in (0, 1) for pool in (", cold pool", "")),
    "numpy copyto",
    *("cpu:0 -> cpu:1", "cpu:1 -> host", "cpu:1 -> cpu:0", "cpu:0 -> host"),
    "weight update to another process",
    *(
        f"{queue}: {work}"
        for work in ("64-byte round trip", "64-byte messages", "1 MiB arrays")
        for queue in ("queue", "multiprocessing.Queue")
    ),
]


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("COLUMNS", "80")


def bench_here(*arguments):
    """Without the second that a new interpreter takes to load the program."""
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def only(monkeypatch):
    """Leaves out the other jobs, since two of them take a second to start a process."""

    def keep(*kept):
        for job in {updates, messages, blocks} - {*kept}:
            monkeypatch.setattr(job, "measure", lambda *_: [])

    return keep


@pytest.fixture
def model(tmp_path):
    """Without bfloat16, which takes each process a second to load."""
    save_file({"a": torch.randn(300, 500), "b": torch.randn(64)}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.fixture
def odd_model(tmp_path):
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


def test_json_has_the_released_rows_and_the_jobs_and_no_file_stays(
    odd_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [*BENCH, odd_model, "--json"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=100)
    report = json.loads(ended.stdout)
    assert (ended.returncode, ended.stderr, report["notes"]) == (0, "", [])
    assert (report["verified"], report["bytes"]) == (True, 300_000 + 64 + 4 + 4)
    assert [row["name"] for row in report["results"] if row["value"] > 0] == RELEASED_ROWS
    jobs = report["jobs"]
    assert [job["job"] for job in jobs] == ["weights", "arrays", *["kv_blocks"] * 4]
    assert jobs[0]["rival"].startswith("safetensors")
    assert jobs[1]["rival"] == "multiprocessing.Queue"
    for job in jobs:
        assert job["ratio"] == pytest.approx(job["value"] / job["rival_value"])
    assert list(tmp_path.iterdir()) == [odd_model]


def test_on_gpus_without_pytorch_it_names_them_and_claims_no_rival(model, monkeypatch):
    """tests/simulated runs the other two jobs on the stand-in driver."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("COLUMNS", "200")
    code = """if True:
        import sys
        sys.modules["torch"] = None
        from peerlane._cli import app, messages, updates
        messages.measure = updates.measure = lambda *_: []
        app.main()
    """
    command = [stand_in.RUN, sys.executable, "-c", code, "bench", model]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (ended.returncode, ended.stderr) == (0, "")
    jobs = ended.stdout.partition("The three jobs")[2]
    for row in ("cuda:0 -> host", "host -> cuda:0"):
        assert re.search(rf"{row} +[\d.]+ +not measured +- +-", jobs)
    assert re.search(r"Devices +cuda:0, cuda:1 .*simulated", jobs)


def test_without_a_file_it_generates_tensors_and_shows_a_loss_as_a_loss(monkeypatch, only):
    small = functools.partial(weights.generated, layers=2, width=64, vocabulary=1000)
    monkeypatch.setattr(weights, "generated", small)
    only(blocks)
    seconds = {"ours": 1e-3, "indexing": 1e-2, "loop": 5e-4, "system_calls": 2.5e-4}
    monkeypatch.setattr(blocks.racing, "timed", lambda way: seconds[way.__name__])
    ended = bench_here()
    before, _, jobs = ended.stdout.partition("The three jobs")
    assert ended.exit_code == 0
    assert all(text in before for text in ("direct", "generated", "Against NumPy"))
    assert re.search(r"KV blocks, cpu:1 -> host +2.10 +NumPy loop +4.19 +2.0x slower", jobs)
    assert re.search(r"KV blocks, host -> disk +2.10 +os.pwritev loop +8.39 +4.0x slower", jobs)
    assert all(text in jobs for text in ("No GPU was used", "Every byte verified"))


def test_pytorchs_ways_of_moving_blocks_are_right(model, monkeypatch, only):
    """On the host, since the stand-in driver lacks PyTorch's indexing kernels."""
    only(blocks)
    monkeypatch.setattr(blocks, "pytorch_for", lambda _: torch)
    report = json.loads(bench_here(model, "--json").stdout)
    assert (report["verified"], report["notes"]) == (True, [])
    assert report["jobs"][0]["rival"].startswith("PyTorch")


@pytest.mark.parametrize("lazy", ["create", "schedule", "blocks", "rival", "update", "put"])
def test_a_copy_that_is_skipped_fails_the_check(model, monkeypatch, only, lazy):
    scheduler, put, update = pl.P2PTransferScheduler, pl.Queue.put, pl.Publisher.update
    schedule, schedule_blocks = scheduler.schedule, scheduler.schedule_blocks

    def all_but_a_layer(self, source, target, *rest):
        ends = (source[1:], target[1:]) if isinstance(source, list) else (source, target)
        return schedule_blocks(self, *ends, *rest)

    def one_wrong_message(self, message, *rest):
        put(self, message[::-1] if message is messages._ARRAYS[40] else message, *rest)

    def empty(self, array, device):
        return self.create_empty(device, array.shape, array.dtype)

    def half(*ends):
        return schedule(*ends, count=ends[1].size // 2)

    job, *fault = {
        "create": (None, pl.P2PBufferFactory, "create", empty),
        "schedule": (None, scheduler, "schedule", half),
        "blocks": (blocks, scheduler, "schedule_blocks", all_but_a_layer),
        "rival": (blocks, os, "pwritev", lambda *_: 0),
        "update": (updates, pl.Publisher, "update", lambda self: update(self, [0])),
        "put": (messages, pl.Queue, "put", one_wrong_message),
    }[lazy]
    only(job)
    monkeypatch.setattr(*fault)
    monkeypatch.setattr(multiprocessing.synchronize.SemLock, "__init__", refuse)  # no /dev/shm
    ended = bench_here(model, "--json")
    report = json.loads(ended.stdout)
    assert (ended.exit_code, report["verified"]) == (1, False)
    if job is messages:
        assert report["jobs"][0]["rival"] is None
        assert "needs /dev/shm" in report["notes"][0]


def refuse(*_, **__):
    raise OSError(errno.EROFS, os.strerror(errno.EROFS))


def test_what_cannot_be_written_is_a_note_and_no_failure(model, monkeypatch, tmp_path, only):
    def full(_, path):
        assert path.parent.parent == tmp_path
        path.touch()
        raise SafetensorError("No space left on device")

    usage = shutil.disk_usage
    monkeypatch.setattr(
        shutil, "disk_usage", lambda at: usage(at)._replace(free=0) if "shm" in at else usage(at)
    )
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(updates, "save_file", full)
    only(updates, blocks)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    ended = bench_here(model)
    assert (ended.exit_code, ended.stdout.count("\nNote ")) == (0, 2)
    assert re.search(r"Weights to a worker +[\d.]+ +not measured", ended.stdout)
    assert "-> disk" not in ended.stdout
    assert not list(tmp_path.glob("peerlane*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_no_file_and_no_process(model, monkeypatch, tmp_path, number):
    start, started = multiprocessing.context.SpawnProcess.start, []

    def start_and_interrupt(process):
        start(process)
        started.append(process)
        (directory,) = tmp_path.glob("peerlane-bench-*")
        (directory / "weights.safetensors").touch()
        signal.raise_signal(number)

    monkeypatch.setattr(updates, "_TMPFS", str(tmp_path))
    monkeypatch.setattr(multiprocessing.context.SpawnProcess, "start", start_and_interrupt)
    ended = bench_here(model)
    assert (ended.exit_code, ended.stderr) == (128 + number, "")
    assert (list(tmp_path.iterdir()), started[0].is_alive()) == ([model], False)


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


@pytest.mark.parametrize(("job", "worker"), [(updates, "_work"), (messages, "_answer")])
def test_a_second_process_that_dies_gets_one_line(model, monkeypatch, only, job, worker):
    only(job)
    monkeypatch.setattr(job, worker, die)
    ended = bench_here(model)
    assert (ended.exit_code, "has ended with status -9" in ended.stderr) == (2, True)


def test_a_wrong_setting_gets_one_line_and_status_2(monkeypatch):
    monkeypatch.setenv("PEERLANE_THREADS", "0")
    ended = subprocess.run(BENCH, capture_output=True, text=True, timeout=100)
    assert (ended.returncode, ended.stdout, ended.stderr.count("\n")) == (2, "", 1)
