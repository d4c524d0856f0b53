"""From files and pasted text, of any kind, to a topology."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from peerlane._errors import TopologyError
from peerlane._topology import readers, saved
from peerlane._topology.model import Graph
from peerlane._topology.wiring import Overrides, wired

Source = tuple[str | bytes, str]
"""Content, and its name for messages."""


def fetch(path: str | os.PathLike[str]) -> Source:
    """The content of a file, or of standard input for `-`."""
    piped = os.fspath(path) == "-"
    name = "standard input" if piped else os.fspath(path)
    # A pipe or a device has no size, so reading stops just past the limit.
    enough = readers.MOST_BYTES + 1
    try:
        if piped:
            return getattr(sys.stdin, "buffer", sys.stdin).read(enough) if sys.stdin else b"", name
        with Path(path).open("rb") as file:
            _check_size(os.fstat(file.fileno()).st_size, name)
            return file.read(enough), name
    except OSError as error:
        raise TopologyError(f"cannot read {name}: {error.strerror or error}") from error


def understand(sources: Sequence[Source], overrides: Overrides) -> Graph:
    for content, name in sources:
        if not isinstance(content, str | bytes):
            raise TypeError(f"a report is text or bytes, not {type(content).__name__}")
        _check_size(len(content), name)
        if saved.is_saved(content):
            if len(sources) > 1 or overrides != Overrides():
                raise TopologyError(
                    f"{name} is a saved topology, which takes no other file, GPU name or rate"
                )
            return saved.loads(content, name)
    return wired(readers.merge([readers.read(*source) for source in sources]), overrides)


def store(topology: Graph, path: str | os.PathLike[str]) -> None:
    text = saved.dumps(topology)
    _check_size(len(text), f"the JSON for {len(topology.devices)} GPUs")  # it would never load
    Path(path).write_text(text, encoding="ascii")


def _check_size(size: int, name: str) -> None:
    if size > readers.MOST_BYTES:
        raise TopologyError(f"{name} is too large: the limit is 16 MB")
