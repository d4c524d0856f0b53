"""What all commands share: help, the version, wrong options and narrow terminals."""

import re
import sys

import pytest
from rich.console import Console

import peerlane as pl
from benchmarks import machines
from peerlane._cli import bench_command
from peerlane._cli.app import main
from peerlane._cli.racing import Figure


@pytest.fixture
def peerlane(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "40")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["peerlane", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, "".join(capsys.readouterr())

    return run


def test_it_tells_its_version(peerlane):
    assert peerlane("--version") == (0, f"peerlane {pl.__version__}\n")


@pytest.mark.parametrize("command", ["", "bench", "doctor", "topo", "plan"])
def test_help_is_whole_in_a_narrow_terminal(peerlane, command):
    status, text = peerlane(*command.split(), "-h")
    assert (status, text.split()[:2]) == (0, ["Usage:", "peerlane"])
    assert not re.search(r"…|\w\.\.\.$|\[\[|<bool>", text, re.M)


@pytest.mark.parametrize("arguments", [["--pace", "slow"], ["--fast"]])
def test_a_wrong_option_or_value_gets_one_line_that_names_it(peerlane, arguments):
    status, text = peerlane("bench", *arguments)
    assert (status, text.count("\n")) == (2, 1)
    assert arguments[0] in text


def test_notes_are_wrapped_between_words_in_a_terminal(peerlane, monkeypatch, tmp_path):
    (tmp_path / "dgx1.txt").write_text(machines.dgx1())
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    _, text = peerlane("topo", tmp_path / "dgx1.txt")
    assert "Note:" in text
    assert max(map(len, re.sub(r"\x1b\[[0-9;]*m", "", text).splitlines())) <= 40


def test_narrow_tables_lose_no_letter(capsys):
    figure = Figure("round trip", "µs", {"Peerlane": 2, "multiprocessing.Queue": 238}, True)
    Console(width=40).print(bench_command._message_table([figure]))
    Console(width=40).print(bench_command._job_table([bench_command._Job("", "Arrays", figure)]))
    text = capsys.readouterr().out
    assert "…" not in text
    assert "faster" in text
