from pathlib import Path

import pytest

TESTS = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    """The programs that these tests start can import `faults` and `helpers`."""
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=":")
