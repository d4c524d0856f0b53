"""Peerlane moves arrays between GPUs, processes and hosts.

Start with `publish` and `subscribe` for model weights, with `Queue` or `ProcessPoolExecutor` for
arrays between processes, and with `Fabric` for buffers, transfers and queues on given devices.

A method whose name is another's with an `a` in front, such as `aget`, is that method's async
version. The examples in the docstrings assume `import numpy as np`, `import peerlane as pl` and
`fabric = pl.Fabric()`.
"""

# Every import has a private name, so that editors complete `peerlane.` to the public names alone.
import importlib as _importlib
import typing as _typing

from peerlane._runtime import moved as _moved

__version__ = "0.2.0"

_moved.install()

if _typing.TYPE_CHECKING:
    from peerlane._public import *  # noqa: F403
else:
    # Only a program that uses Peerlane pays for loading it.

    def __getattr__(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):
            public = _importlib.import_module("peerlane._public")
            globals().update({each: getattr(public, each) for each in ["__all__", *public.__all__]})
        if name not in globals():
            raise AttributeError(f"module 'peerlane' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
