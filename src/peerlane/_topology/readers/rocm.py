"""`rocm-smi --showtopo`. Weights and hops add nothing to the link types."""

from peerlane._topology.readers.labelled import Table
from peerlane._topology.survey import Survey


def read(table: Table) -> Survey | None:
    if table.holds("XGMI|PCIE") or "Link Type between" in table.lead[-200:]:
        cells = table.cells("XGMI|PCIE|N/A", "0|[Xx]")
        kinds = {pair: cell for pair, cell in cells.items() if cell != "N/A"}
        return Survey(table.gpus, kinds=kinds)
    if table.holds("True|False") and "Link accessibility" in table.lead[-200:]:
        cells = table.cells("True|False", "True|False")
        return Survey(table.gpus, p2p={pair: cell == "True" for pair, cell in cells.items()})
    return None
