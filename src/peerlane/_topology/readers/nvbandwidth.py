"""`nvbandwidth`: the tests that copy one way, with one copy at a time."""

import re
from collections import defaultdict

from peerlane._topology.readers.numbered import TITLE_END, matrix
from peerlane._topology.readers.text import Findings, Text, phrase
from peerlane._topology.survey import Survey

_TITLE = re.compile(
    r"memcpy\s+(?P<engine>CE|SM)\s+(?P<row>[CG]PU) ?\(row\)\s+(?P<arrow><-|->)\s+"
    + phrase("GPU(column) bandwidth (GB/s)")
    + TITLE_END
)
_TEST = re.compile(r"(?:Running|SUM) +(\w+)")
_CROWDED = re.compile("all_to|to_all|bidirectional|multinode")


def read(text: Text) -> Findings:
    titles = defaultdict(list)
    for title in _TITLE.finditer(text.body):
        text.admit(title.start(), gpus=0, cells=0)
        if not _CROWDED.search(_test(text, title)):
            titles["between GPUs" if title["row"] == "GPU" else title["arrow"]].append(title)
    for alike in titles.values():
        # Transfers are writes by copy engines, so those tests speak for the others.
        best = min(map(_rank, alike))
        yield from (
            (title.start(), _survey(text, title)) for title in alike if _rank(title) == best
        )


def _test(text: Text, title: re.Match[str]) -> str:
    """Returns a test's name, since tests of all GPUs at once have the titles of those of one."""
    above = list(_TEST.finditer(text.before(title.start(), 300)))
    if above and above[-1][0].startswith("Running"):
        return above[-1][1]
    below = _TEST.search(text.body, title.end(), title.end() + 2000)
    return below[1] if below and below[0].startswith("SUM") else ""


def _rank(title: re.Match[str]) -> tuple[bool, bool]:
    return title["engine"] != "CE", title["arrow"] != "<-"


def _survey(text: Text, title: re.Match[str]) -> Survey:
    gpus, rates = matrix(text, title, square=title["row"] == "GPU")
    outward = title["arrow"] == "->"
    if title["row"] == "GPU":
        rates = rates if outward else {(b, a): rate for (a, b), rate in rates.items()}
        return Survey(gpus, rates=rates)
    by_gpu = {gpu: rate for (_, gpu), rate in rates.items()}
    return Survey(gpus, upload_rates=by_gpu) if outward else Survey(gpus, download_rates=by_gpu)
