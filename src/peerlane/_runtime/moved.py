"""Keeps the module paths importable that the pickles of earlier releases name.

A handle from such a release then reaches the check of its layout version, and gets a clear error.
Options and statistics still load.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "_memory.buffer": "_arrays.buffer",
    "_memory.handles": "_arrays.handles",
    "_memory.tensor_files": "_arrays.tensor_files",
    "_network.queues": "_network.remote.queues",
    "_queues.file": "_channels.file",
    "_queues.handle": "_queues.queue",
    "_queues.options": "_channels.options",
    "_versions.board": "_versions.ranks",
}


def install() -> None:
    sys.meta_path.append(_Finder())


class _Finder:
    """An entry for `sys.meta_path`, which gives the new module under its old name."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, inside = name.partition(".")
        return ModuleSpec(name, self) if package == "peerlane" and inside in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = _MOVED[module.__name__.removeprefix("peerlane.")]
        sys.modules[module.__name__] = importlib.import_module(f"peerlane.{new}")
