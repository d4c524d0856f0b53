"""What people see: the reprs of public objects, and the names that they chose themselves."""

import dataclasses
import enum
import json
import os
from xml.etree import ElementTree

import numpy as np
import pytest
from typer.testing import CliRunner

import peerlane as pl
from peerlane._cli.app import app, main
from peerlane.metrics import FabricCollector

MATRIX = "\tGPU0\tGPU1\tGPU2\nGPU0\t X \tNV4\tSYS\nGPU1\tNV4\t X \tSYS\nGPU2\tSYS\tSYS\t X \n"
MARKUP = "[/b]:smile:</text>&"
NAME = f"{MARKUP}\x1b[2J\x9b\a\r\u202e"
CLASSES = [
    public
    for name in pl.__all__
    if isinstance(public := getattr(pl, name), type)
    and not issubclass(public, BaseException | enum.Enum)
]


def parts(thing):
    """The thing, and all that its public fields hold."""
    yield thing
    if dataclasses.is_dataclass(thing):
        thing = [getattr(thing, field.name) for field in dataclasses.fields(thing) if field.repr]
    for part in thing if isinstance(thing, list | tuple) else ():
        yield from parts(part)


def test_each_public_class_has_a_repr_of_its_own():
    assert {kind.__name__ for kind in CLASSES if kind.__repr__ is object.__repr__} == set()


def test_what_the_calls_return_says_what_it_is_even_once_closed(fabric):
    buffer = fabric.buffers.create(np.ones(1 << 16), "cpu:1").wait()
    queue = fabric.queues.create_queue("cpu:0", "cpu:1", name=f"{os.getpid()}{NAME}")
    replica = fabric.coherence.replicate(buffer, "cpu:0")
    topology, pool = pl.Topology.parse(MATRIX), fabric.pool("cpu:1")
    counters = [fabric.scheduler, fabric.coherence, pool, queue]
    things = [
        *(fabric, fabric.devices, fabric.detector, fabric.buffers, fabric.queues, *counters),
        *(counter.statistics() for counter in counters),
        *(buffer, buffer.transfer, buffer.transfer.plan, fabric.share(buffer), queue.options),
        *(topology, topology.link(0, 1), pl.plan_broadcast(topology, 0, 1 << 30)),
        *(pl.Queue(), pl.get_context(), FabricCollector(fabric), fabric.coherence.read(replica)),
        *(publisher := fabric.coherence.publish([buffer], queue.name), publisher.handle),
        *(fabric.coherence.subscribe(queue.name), queue.get_stream(), fabric.trace(NAME)),
        pool.allocate_streaming(1024, 256).chunks(),
        fabric.buffers.connection_statistics(),
        fabric.detector.capability("cpu:0", "cpu:1"),
        fabric.queues.connection_info("cpu:0", "cpu:1"),
    ]
    things = [part for part in parts(things) if type(part).__module__.startswith("peerlane")]
    for _ in "open", "closed":
        shown = {repr(thing): type(thing).__name__ for thing in things}
        assert {name for text, name in shown.items() if " at 0x" in text} == set()
        assert all(map(str.isprintable, shown))
        buffer.close()
        fabric.close()


@pytest.fixture
def renamed(tmp_path):
    """A saved topology in which every free text is hostile."""
    path = tmp_path / "machine.json"
    pl.Topology.parse(MATRIX).save(path)
    text = path.read_text()
    for name in "cuda:1", "cpu1", "NV4":
        text = text.replace(f'"{name}"', json.dumps(f"{name}{NAME}"))
    path.write_text(json.dumps(json.loads(text) | {"notes": [NAME]}))
    return str(path)


def stays_text(shown):
    return MARKUP in shown and shown.replace("\n", "").isprintable()


@pytest.mark.parametrize("command", [["topo"], ["plan", "--to", "1"], ["plan", "--to", "all"]])
def test_names_in_a_file_stay_text_in_the_terminal(renamed, command):
    ended = CliRunner().invoke(app, [*command, renamed], env={"COLUMNS": "300"})
    assert ended.exit_code == 0
    assert stays_text(ended.stdout_bytes.decode())


def test_they_stay_text_in_the_picture(renamed, tmp_path):
    CliRunner().invoke(app, ["plan", renamed, "--svg", str(tmp_path / "plan.svg")])
    drawn = "".join(ElementTree.parse(tmp_path / "plan.svg").getroot().itertext())
    assert drawn.replace("\n", "").isprintable()
    assert MARKUP in drawn


@pytest.mark.parametrize("command", [["topo"], ["bench"], ["plan", "--svg"], ["doctor"], []])
def test_an_argument_stays_text_in_an_error(command, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["peerlane", *command, f"/missing/{NAME}"])
    monkeypatch.setattr("sys.stdin", None)
    with pytest.raises(SystemExit, match="2"):
        main()
    assert stays_text(capsys.readouterr().err)
