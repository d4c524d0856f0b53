"""`rocm-smi --showtopo` and `amd-smi topology`, which print the same tables."""

import re

from peerlane._errors import TopologyError
from peerlane._topology.readers.labelled import Table
from peerlane._topology.survey import Survey

_TITLE = re.compile(
    r"\b(weight|hops|type|access)(?:ibility)?\s++(?:between|table)\b", re.IGNORECASE
)
_WEIGHT_OF_A_LINK = 15
_ACCESS = "True|False|ENABLED|DISABLED"


def read(table: Table) -> Survey | None:
    *_, title = "", *map(str.lower, _TITLE.findall(table.lead[-200:]))
    if table.holds("XGMI|PCIE") or title == "type":
        cells = table.cells("XGMI|PCIE|N/A", "0|[Xx]|SELF")
        kinds = {pair: cell for pair, cell in cells.items() if cell != "N/A"}
        return Survey(table.gpus, kinds=kinds)
    if table.holds(_ACCESS) and title == "access":
        cells = table.cells(f"{_ACCESS}|N/A", f"{_ACCESS}|SELF|N/A")
        p2p = {pair: cell in ("True", "ENABLED") for pair, cell in cells.items() if cell != "N/A"}
        return Survey(table.gpus, p2p=p2p)
    if table.holds("0") and title in ("weight", "hops"):
        return _distances(table, _WEIGHT_OF_A_LINK if title == "weight" else 1)
    return None


def _distances(table: Table, unit: int) -> Survey:
    """Lists no GPUs, as distances without link types describe no machine."""
    try:
        cells = table.cells(r"\d{1,6}|N/A", "0")
    except TopologyError:
        return Survey(notes=["an illegible table of weights or hops is set aside"])
    return Survey(distances={pair: int(n) // unit for pair, n in cells.items() if n != "N/A"})
