import functools
import subprocess
from pathlib import Path

import pytest

TESTS = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    """The programs that these tests start can import `faults` and `helpers`."""
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=":")


@pytest.fixture(scope="session")
def build_shim(tmp_path_factory):
    """Compiles a library of this folder, for a program to preload."""

    @functools.cache
    def build(name):
        source, built = TESTS / "faults" / f"{name}.cpp", tmp_path_factory.mktemp("shim") / name
        subprocess.run(["c++", "-shared", "-fPIC", source, "-o", built], check=True)
        return built

    return build
