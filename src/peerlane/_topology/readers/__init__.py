"""Reports into surveys. The kind is recognized from the content, wherever in a text it is."""

from contextlib import suppress
from dataclasses import replace

from peerlane._errors import TopologyError
from peerlane._topology.readers import (
    bandwidth_test,
    nccl,
    nvbandwidth,
    remarks,
    rocm,
    smi_matrix,
    smi_p2p,
)
from peerlane._topology.readers.labelled import tables
from peerlane._topology.readers.merging import absorb, merge
from peerlane._topology.readers.text import MOST_BYTES, Findings, Text, decode, unwrap
from peerlane._topology.survey import Survey

__all__ = ["MOST_BYTES", "merge", "read"]

_MOST_ON_A_SCREEN = 1_000_000


def read(content: str | bytes, name: str = "the text") -> Survey:
    """Reads all that the reports in `content` say of one machine. Errors begin with `name`."""
    raw = decode(content, name)
    try:
        survey = _survey(Text(raw, name))
    except TopologyError:
        if unwrapped := _unwrapped(raw, name):
            return unwrapped
        raise
    if survey.kinds and not survey.sockets:
        # A break may have spared the cells, and hit only an affinity or a NIC's name.
        unwrapped = _unwrapped(raw, name)
        if unwrapped and unwrapped.kinds == survey.kinds and _detail(unwrapped) > _detail(survey):
            return unwrapped
    return survey


def _unwrapped(raw: str, name: str) -> Survey | None:
    """A second reading, as if a terminal had broken lines in mid-word. The same checks hold."""
    if len(raw) < _MOST_ON_A_SCREEN:
        with suppress(TopologyError):
            return _survey(Text(unwrap(raw), name))
    return None


def _detail(survey: Survey) -> int:
    return len(survey.sockets) + len(survey.nics)


def _survey(text: Text) -> Survey:
    survey = Survey()
    for at, found in _findings(text):
        try:
            absorb(survey, found)
        except TopologyError as error:
            cause = f"this report and another differ in {error}"
            raise text.error(at, cause, "keep those of one machine and one query") from None
    if not survey.gpus:
        raise TopologyError(
            f"{text.name}: no matrix of GPUs is in it; give the whole output of nvidia-smi topo -m"
            " or -p2p r, rocm-smi --showtopo, amd-smi topology, p2pBandwidthLatencyTest or"
            " nvbandwidth, or NCCL's XML"
        )
    remarks.add(text, survey)
    return replace(survey, notes=list(dict.fromkeys(survey.notes)))


def _findings(text: Text) -> Findings:
    yield from nccl.read(text)
    for table in tables(text):
        if found := smi_p2p.read(table) or rocm.read(table) or smi_matrix.read(table):
            yield table.at, found
    yield from bandwidth_test.read(text)
    yield from nvbandwidth.read(text)
