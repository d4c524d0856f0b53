"""`p2pBandwidthLatencyTest` of the CUDA samples. Its two-way rates and latencies are not used."""

import re

from peerlane._topology.readers.numbered import FLAG, matrix
from peerlane._topology.readers.text import Findings, Text
from peerlane._topology.survey import Survey

_CONNECTIVITY = re.compile(r"P2P\s+Connectivity\s+Matrix(?=[ :]*+$)", re.MULTILINE)
_ONE_WAY = re.compile(
    r"Unidirectional\s+P2P ?= ?(?P<access>Enabled|Disabled)\s+Bandwidth\s+"
    r"(?:\(P2P\s+(?P<way>Writes|Reads)\)\s+)?Matrix(?:\s+\(GB/s\))?(?=[ :]*+$)",
    re.MULTILINE,
)


def read(text: Text) -> Findings:
    for title in _CONNECTIVITY.finditer(text.body):
        gpus, flags = matrix(text, title, FLAG)
        yield title.start(), Survey(gpus, p2p={pair: bool(flag) for pair, flag in flags.items()})
    for title in _ONE_WAY.finditer(text.body):
        gpus, rates = matrix(text, title)
        if title["way"] == "Reads":  # the row's GPU fetches from the column's
            rates = {(b, a): rate for (a, b), rate in rates.items()}
        if title["access"] == "Enabled":
            yield title.start(), Survey(gpus, rates=rates)
        else:
            yield title.start(), Survey(gpus, staged_rates=rates)
