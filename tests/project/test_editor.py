"""What a user sees in an editor and at the prompt. `make lint` checks the types."""

import ast
import dataclasses
import functools
import inspect
import pydoc
import re
import rlcompleter
import textwrap
import typing
from pathlib import Path

import numpy as np
import pytest

import peerlane as pl
from peerlane._buffers.options import BufferKeywords
from peerlane._channels.options import BackpressureLike, QueueKeywords, QueueModeLike
from peerlane._transfer.strategy import PriorityLike, TransferKindLike

SOURCE = Path(pl.__file__).parent.parent
MODULES = "_public", "metrics", "integrations.torch", "integrations.ray"
_DEFINITIONS = ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef


# The source is read and not imported: a field's docstring exists only there, and Ray may be absent.


@functools.cache
def _statements(module):
    path = SOURCE.joinpath(*module.split("."))
    files = path / "__init__.py", path.with_suffix(".py"), path.with_suffix(".pyi")
    return ast.parse(next(filter(Path.exists, files)).read_text()).body


def _find(module, name):
    """The module and the node that define a name, or None if Peerlane does not define it."""
    for node in reversed(_statements(module)):  # a function comes after its overloads
        if isinstance(node, _DEFINITIONS) and node.name == name:
            return module, node
        if isinstance(node, ast.ImportFrom) and node.module.startswith("peerlane."):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return _find(node.module, alias.name)
    return None


def _members(module, kind):
    """Each member's name with a docstring or None, once for each place that defines it."""
    for node in kind.body:
        if isinstance(node, _DEFINITIONS):
            yield node.name, ast.get_docstring(node)
            if node.name == "__init__":
                yield from _fields(node.body, "self.")
    yield from _fields(kind.body, "")
    for base in kind.bases:
        if found := _find(module, ast.unparse(base).partition("[")[0]):
            yield from _members(*found)


def _fields(body, prefix):
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            is_text = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            for each in map(ast.unparse, getattr(target, "elts", [target])):
                if each.startswith(prefix) and (name := each.removeprefix(prefix)).isidentifier():
                    yield name, following.value.value if is_text else None


def _public(module):
    """Each public name, with its module and its node."""
    module = f"peerlane.{module}"
    (exports,) = (
        node.value for node in _statements(module) if ast.unparse(node).startswith("__all__ = ")
    )
    return {name: _find(module, name) for name in ast.literal_eval(exports)}


@functools.cache
def _docstrings(module):
    found = {}
    for name, (home, node) in _public(module).items():
        found[name] = ast.get_docstring(node)
        for member, text in _members(home, node) if isinstance(node, ast.ClassDef) else ():
            if not member.startswith("_"):
                found[f"{name}.{member}"] = found.get(f"{name}.{member}") or text
    return found


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_has_a_docstring(module):
    assert not [name for name, text in _docstrings(module).items() if not text]


@pytest.mark.parametrize("module", MODULES)
def test_no_public_call_hides_its_keywords_from_a_type_checker(module):
    untyped = {
        name if function is node else f"{name}.{function.name}"
        for name, (_, node) in _public(module).items()
        for function in (node.body if isinstance(node, ast.ClassDef) else [node])
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef)
        and not function.name.startswith("_")
        and function.args.kwarg
        and "Unpack" not in ast.unparse(function.args.kwarg)
    }
    assert untyped <= {"ProcessPoolExecutor.submit"}  # whose keywords are the task's


def test_the_examples_of_queues_buffers_and_transfers_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layers = "_arrays", "_buffers", "_coherence", "_fabric", "_memory", "_queues", "_transfer"
    chosen = {
        name for name, (home, _) in _public("_public").items() if home.split(".")[1] in layers
    } - {"ProcessPoolExecutor"}  # which would fork this process, threads and all
    examples = {
        textwrap.dedent(code): name
        for name, text in _docstrings("_public").items()
        if name.partition(".")[0] in chosen
        for code in re.findall(r"```python\n(.*?) *```", text or "", re.DOTALL)
    }
    assert examples
    for code, name in examples.items():
        with pl.Fabric(["cpu:0", "cpu:1"]) as fabric:
            exec(compile(code, name, "exec"), {"np": np, "pl": pl, "fabric": fabric})


@pytest.mark.parametrize("name", ["put", "get", "put_many", "get_many"])
def test_help_on_a_queue_shows_the_public_method(name):
    with pl.Fabric(["cpu:0"]) as fabric, pl.Queue() as drop_in:
        for queue in fabric.queues.create_queue("cpu:0", "cpu:0"), drop_in:
            method, public = getattr(queue, name), getattr(type(queue), name).__get__(queue)
            assert inspect.signature(method) == inspect.signature(public)
            text = pydoc.render_doc(method, renderer=pydoc.plaintext)
            assert inspect.getdoc(public).splitlines()[0] in text
            assert text.count(f"{name}(") - inspect.getdoc(public).count(f"{name}(") == 1
            assert not re.search("overload|nanobind|object at 0x", text, re.IGNORECASE)


def test_a_queue_takes_the_type_of_its_messages():
    with pl.Queue[int](1) as queue:
        queue.put(obj=1)
        assert type(queue) is pl.Queue
        assert queue.get() == 1
    assert typing.get_args(pl.P2PMessageQueue[int]) == (int,)


def test_the_package_completes_to_its_public_names():
    matches = rlcompleter.Completer({"pl": pl}).attr_matches("pl.")
    assert {each.removeprefix("pl.").rstrip("()") for each in matches} == set(pl.__all__)
    # An editor reads the source instead, and offers whatever that imports.
    imports = [node for node in _statements("peerlane") if hasattr(node, "names")]
    assert all((each.asname or each.name)[0] == "_" for node in imports for each in node.names)


@pytest.mark.parametrize("alias", [BackpressureLike, PriorityLike, QueueModeLike, TransferKindLike])
def test_the_literals_are_the_names_of_their_enum(alias):
    kind, literals = typing.get_args(alias)
    assert set(typing.get_args(literals)) == {member.name.lower() for member in kind}


@pytest.mark.parametrize(
    ("keywords", "options"),
    [(BufferKeywords, pl.P2PBufferOptions), (QueueKeywords, pl.P2PMessageQueueOptions)],
)
def test_the_keywords_are_the_fields_of_their_options(keywords, options):
    assert keywords.__annotations__ == {
        each.name: each.type for each in dataclasses.fields(options)
    }
