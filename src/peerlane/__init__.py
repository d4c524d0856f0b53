"""Move arrays between devices at memory speed."""

# Every import has a private name, so that editors complete `peerlane.` to the public names alone.
import importlib as _importlib
import typing as _typing

from peerlane._runtime import moved as _moved

__version__ = "0.1.0"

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
