"""The check of the public interface, on a small package that is laid out like the real one."""

import pytest

check = pytest.importorskip("checks.interface.check", reason="griffe is not installed")

PACKAGE = {
    "__init__.py": "",
    "_public.py": """
from peerlane._inside import Full, Mode, Options, Queue
__all__ = ["Full", "Mode", "Options", "Queue"]
""",
    "_inside.py": """
import enum
from dataclasses import dataclass
_PATIENCE = 10
class Full(ValueError): ...
class Mode(enum.Enum):
    FAST = "fast"
@dataclass
class Options:
    capacity: int = 64
class _Base:
    def close(self, *, timeout=_PATIENCE): ...
class Queue(_Base):
    def put(self, message, block=True): ...
    async def aget(self): ...
    def _send(self, raw): ...
""",
    "integrations/__init__.py": "",
    "integrations/other.py": '__all__ = ["load"]\ndef load(file): ...',
}


@pytest.fixture
def check_after(tmp_path):
    def run(old, new, *arguments):
        assert any(old in text for text in PACKAGE.values())
        for name, text in PACKAGE.items():
            path = tmp_path / "peerlane" / name
            path.parent.mkdir(exist_ok=True)
            path.write_text(text.replace(old, new))
        check.main([f"--source={tmp_path}", f"--snapshot={tmp_path / 'snapshot'}", *arguments])

    run("", "", "--renew")
    return run


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"Full", ', "", "Full: Public object was removed"),
        ("def close", "def _close", "Queue.close: Public object was removed"),
        ("message", "item", r"Queue.put\(message\): Parameter was removed"),
        ("load(file)", "load(file, device)", "other: .*added as required"),
        ('["load"]', "[]", "other: Public module was removed"),
        ("block=True", "block=False", "default was changed: True -> False"),
        ("_PATIENCE = 10", "_PATIENCE = 5", "default was changed: 10 -> 5"),
        ("int = 64", "int = 32", "default was changed: 64 -> 32"),
        ("ValueError", "KeyError", "Full: Base class was removed"),
        ('"fast"', '"quick"', "Mode.FAST: Value was changed"),
        ("async def", "def", "Queue.aget: Changed between"),
    ],
)
def test_a_break_fails_until_the_snapshot_is_renewed(check_after, old, new, complaint):
    with pytest.raises(SystemExit, match=complaint):
        check_after(old, new)
    check_after(old, new, "--renew")
    check_after(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("block=True", "block=True, timeout=None"),
        ("_send", "send"),
        ("raw", "payload"),
        ("_Base", "_Handle"),
        ("_PATIENCE", "_SECONDS"),
    ],
)
def test_additions_and_private_changes_pass(check_after, old, new):
    check_after(old, new)
