"""`nvidia-smi topo -p2p`."""

import re

from peerlane._topology.readers.labelled import STATUS, Table
from peerlane._topology.survey import Survey

_OTHER_QUERIES = {"n": "NVLink", "a": "atomics", "p": "PCIe"}


def read(table: Table) -> Survey | None:
    if not table.holds(STATUS):
        return None
    cells = table.cells(STATUS, "[Xx]")
    # Every query prints the same matrix. Only the command, where it was pasted, tells them apart.
    query = re.findall(r"-p2p[ =]+([rwnap])\b", table.lead[-300:])
    if query and query[-1] in _OTHER_QUERIES:
        note = (
            f"-p2p {query[-1]} asks about {_OTHER_QUERIES[query[-1]]} alone,"
            " so its cells other than OK are set aside"
        )
        working = {pair: True for pair, cell in cells.items() if cell == "OK"}
        return Survey(table.gpus, p2p=working, notes=[note] * (len(working) < len(cells)))
    p2p = {pair: cell == "OK" for pair, cell in cells.items() if cell != "U"}
    return Survey(table.gpus, p2p=p2p, p2p_cells=cells)
