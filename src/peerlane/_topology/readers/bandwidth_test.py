"""`p2pBandwidthLatencyTest` of the CUDA samples. Its two-way rates and latencies are not used."""

import re

from peerlane._topology.readers.numbered import FLAG, TITLE_END, matrix
from peerlane._topology.readers.text import Findings, Text, phrase
from peerlane._topology.survey import Survey

_CONNECTIVITY = re.compile(phrase("P2P Connectivity Matrix") + TITLE_END)
_ONE_WAY = re.compile(
    rf"{phrase('Unidirectional P2P=')}\s*+(?:(?P<direct>{phrase('Enabled')})|{phrase('Disabled')})"
    rf"\s*+{phrase('Bandwidth')}\s*+"
    rf"(?:{phrase('(P2P Writes)')}|(?P<reads>{phrase('(P2P Reads)')}))?"
    rf"\s*+{phrase('Matrix')}(?:\s*+{phrase('(GB/s)')})?{TITLE_END}"
)


def read(text: Text) -> Findings:
    for title in _CONNECTIVITY.finditer(text.body):
        gpus, flags = matrix(text, title, FLAG)
        yield title.start(), Survey(gpus, p2p={pair: bool(flag) for pair, flag in flags.items()})
    for title in _ONE_WAY.finditer(text.body):
        gpus, rates = matrix(text, title)
        if title["reads"]:  # the row's GPU fetches from the column's
            rates = {(b, a): rate for (a, b), rate in rates.items()}
        if title["direct"]:
            yield title.start(), Survey(gpus, rates=rates)
        else:
            yield title.start(), Survey(gpus, staged_rates=rates)
