"""`peerlane doctor`, on this machine and on simulated GPUs."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import stand_in
from helpers import LIMIT, wait_until

DOCTOR = [sys.executable, "-m", "peerlane", "doctor"]
PAIR = "cuda:0 <-> cuda:1"


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("STAND_IN_", "PEERLANE_", "CUDA_VISIBLE")):
            monkeypatch.delenv(name)


def doctor(*launcher, **environment):
    """The checks by name, once what holds for every report has been asserted."""
    ended = subprocess.run(
        [*launcher, *DOCTOR, "--json"], env=os.environ | environment, capture_output=True, text=True
    )
    assert ended.stderr == ""
    report = json.loads(ended.stdout)
    checks = {check["name"]: check for check in report["checks"]}
    assert len(checks) == len(report["checks"])
    assert report["ok"] is all(check["ok"] for check in checks.values())
    assert ended.returncode == (0 if report["ok"] else 1)
    for check in checks.values():
        assert check["detail"]
        assert check["ok"] is (check["status"] != "failed")
        assert bool(check["fix"]) == (check["status"] != "ok")
    assert "GPU-" not in ended.stdout  # a UUID has no place in a public report
    return checks


def simulated(options="", **environment):
    return doctor(stand_in.RUN, *options.split(), **environment)


def failed(checks):
    return [name for name, check in checks.items() if not check["ok"]]


def pairs(checks):
    return [check for name, check in checks.items() if "<-> cuda" in name]


def test_it_is_useful_without_a_gpu():
    checks = doctor(CUDA_VISIBLE_DEVICES="", PEERLANE_THREADS="3", PEERLANE_TOKEN="secret")
    assert not failed(checks)
    assert {"extras", "memory", "descriptors", "driver", "IOMMU", "ACS", "NUMA"} <= set(checks)
    assert "GB/s" in checks["cpu:0 <-> cpu:1"]["detail"]
    assert checks["settings"]["detail"] == "PEERLANE_THREADS=3 CUDA_VISIBLE_DEVICES="


def test_tight_limits_are_findings_and_not_tracebacks():
    checks = doctor("prlimit", "--nofile=200", "--fsize=1000000", CUDA_VISIBLE_DEVICES="")
    assert "ulimit -n" in checks["descriptors"]["fix"]
    assert checks["descriptors"]["detail"] == "200 may be open"
    assert checks["memory limits"]["status"] == "warning"
    assert failed(checks) == ["queues", "cpu:0 <-> cpu:1"]


def test_a_setting_gives_no_uuid_away():
    checks = doctor(CUDA_VISIBLE_DEVICES="GPU-8932f937-d72c-4106,MIG-41b3359c")
    assert checks["settings"]["detail"] == "CUDA_VISIBLE_DEVICES=<uuid>,<uuid>"


def test_a_bad_setting_fails():
    assert failed(doctor(PEERLANE_THREADS="many")) == ["settings"]


@pytest.mark.parametrize(
    ("p2p", "environment", "works", "detail", "fix"),
    [
        ("none", {}, True, "not advertised; staged through the host, at up to", "peerlane topo"),
        ("zeros", {}, False, "advertised, but a test pattern arrived damaged", "iommu=pt"),
        ("hang", {"PEERLANE_P2P": "0"}, True, "turned off and so not tested", "PEERLANE_P2P"),
    ],
)
def test_what_is_advertised_is_set_against_what_arrives(p2p, environment, works, detail, fix):
    checks = simulated(f"--p2p {p2p}", **environment)
    assert failed(checks) == ([] if works else [PAIR])
    assert detail in checks[PAIR]["detail"]
    assert fix in checks[PAIR]["fix"]


@pytest.mark.slow
def test_links_that_hang_cost_a_few_timeouts_however_many_they_are():
    links = pairs(simulated("--gpus 4 --p2p hang", PEERLANE_PROBE_TIMEOUT="1"))
    assert "did not end within 1 s" in links[0]["detail"]
    assert [link["status"] for link in links[3:]] == ["unknown"] * 3


def test_ctrl_c_ends_it_quietly_while_it_waits_for_a_helper():
    with subprocess.Popen(
        [stand_in.RUN, "--p2p", "hang", *DOCTOR],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        children = Path(f"/proc/{command.pid}/task/{command.pid}/children")

        def is_probing():
            with contextlib.suppress(OSError):
                lines = (
                    Path(f"/proc/{n}/cmdline").read_text() for n in children.read_text().split()
                )
                return any("GPU-" in line for line in lines)

        wait_until(is_probing)
        command.send_signal(signal.SIGINT)
        assert (command.communicate(timeout=LIMIT)[1], command.returncode) == (b"", 130)


def test_each_pair_of_a_dgx1_has_its_kind_and_rate():
    checks = simulated("--wiring dgx1", CUDA_VISIBLE_DEVICES="0,3,5,1")
    assert not failed(checks)
    assert checks["cuda:0 PCIe"]["detail"] == "x16 of x16, generation 3"
    assert all(re.search(r"\d GB/s", link["detail"]) for link in pairs(checks))
    kinds = [(link["detail"][:3], "verified" in link["detail"]) for link in pairs(checks)]
    assert [kind for kind, _ in kinds] == ["NV2", "SYS", "NV1", "SYS", "NV1", "NV2"]
    assert all(verified == (kind != "SYS") for kind, verified in kinds)


def test_a_driver_that_does_not_start_fails_and_hidden_gpus_warn():
    assert failed(simulated("--fail 1")) == ["driver"]
    assert "CUDA_VISIBLE_DEVICES" in simulated(CUDA_VISIBLE_DEVICES="")["driver"]["fix"]


def test_a_missing_extra_fails_where_there_is_a_driver(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['cuda.bindings'] = None")
    checks = simulated(PYTHONPATH=str(tmp_path))
    assert (failed(checks), checks["driver"]["fix"]) == (["driver"], 'pip install "peerlane[cuda]"')


@pytest.mark.parametrize("columns", [32, 80])
def test_a_terminal_gets_lines_that_fit_and_settings_as_text(columns):
    hostile = {"CUDA_VISIBLE_DEVICES": "", "CUDA_DEVICE_ORDER": "[/red]\x1b]0;x\a"}
    environment = os.environ | hostile | {"COLUMNS": str(columns), "TERM": "xterm"}
    ours, theirs = pty.openpty()
    shown = b""
    with (
        subprocess.Popen(DOCTOR, stdout=theirs, env=environment),
        os.fdopen(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        with contextlib.suppress(OSError):  # how a terminal says that the other end has closed
            while more := screen.read(4096):
                shown += more
    text = re.sub(r"\x1b\[[0-9;]*m", "", shown.decode())
    assert max(map(len, text.splitlines())) <= columns
    assert ("[/red]" in text, "\x1b" in text, "Nothing failed" in text) == (True, False, True)
