"""`nvidia-smi topo -m`."""

import re
from collections import Counter
from itertools import takewhile

from peerlane._topology.readers.labelled import AFFINITY, LINK, OVERWRITTEN, PATH, Table
from peerlane._topology.survey import Survey

_LINK = re.compile(f"[Xx]|{LINK}")
_OVERWRITTEN = re.compile(OVERWRITTEN)
_NIC = re.compile(r"[A-Za-z][\w.-]{0,40}\d")
_FUSED = re.compile(r"(?=NIC\d|mlx\d|CPU|NUMA)")
_HEADINGS = ("CPUAffinity", "NUMAAffinity", "GPUNUMAID")


def read(table: Table) -> Survey | None:
    if not table.holds(_LINK.pattern):
        return None
    survey = Survey(table.gpus, kinds=table.cells(LINK, "[Xx]", alone=False))
    paths = set(PATH.split("|"))
    survey.pcie_paths = {pair: kind for pair, kind in survey.kinds.items() if kind in paths}
    _compare_directions(table, survey)
    width = _width(table)
    _read_nics(table, width, survey)
    cpus, nodes = _affinities(table, width)
    if not nodes and len(set(cpus.values())) == 1 and {"SYS", "SOC"} & set(survey.kinds.values()):
        survey.notes.append("the affinities are set aside, as they do not tell processors apart")
    else:
        survey.sockets = nodes or cpus
    return survey


def _compare_directions(table: Table, survey: Survey) -> None:
    for (a, b), kind in survey.kinds.items():
        if kind != (back := survey.kinds[b, a]):
            cause = f"GPU{a} to GPU{b} is {kind}, but the way back is {back}"
            if table.rows[a].wrapped or table.rows[b].wrapped:  # `NV12` broken after `NV1`?
                raise table.text.error(table.rows[a].at, cause, "copy it from a wider window")
            survey.notes.append(f"{cause}; each cell is kept as printed")
            return


def _width(table: Table) -> int:
    """The cells in a row. Where one row lacks one, a NIC's cell may stand in a GPU's column."""
    widths = {}
    for gpu, row in table.rows.items():
        count = len(list(takewhile(_LINK.fullmatch, row.words)))
        widths[gpu] = count + any(map(_OVERWRITTEN.fullmatch, row.words[count : count + 1]))
    usual = Counter(widths.values()).most_common(1)[0][0]
    for gpu, width in widths.items():
        if width != usual:
            cause = f"GPU{gpu} has {width} legible cells, and other rows have {usual}"
            raise table.text.error(table.rows[gpu].at, cause)
    return usual


def _read_nics(table: Table, width: int, survey: Survey) -> None:
    text, first = table.text, len(table.rows)
    names = list(takewhile(_NIC.fullmatch, _FUSED.sub(" ", table.rest).split()))
    below = text.body[table.end : table.end + 200 * (width + 20)]
    if not table.columns:  # the NICs' rows tell that no GPU's row is missing
        names = re.findall(rf"(?<!\S)(?!NV\d)({_NIC.pattern}) +(?:{PATH})\b", below)
    if first + len(names) != width:
        if first + len(names) < width and "Affinity" not in table.rest:
            raise text.error(table.at, f"{width} columns have only {first + len(names)} names")
        survey.notes.append("the NICs are set aside, as their names and cells do not line up")
        return
    legend = dict(re.findall(r"\b(NIC\d+): +(\S+)", below)[::-1])
    for column, label in enumerate(names, first):
        cells = {gpu: row.words[column] for gpu, row in table.rows.items()}
        name = legend.get(label, label)
        if legible := {gpu: cell for gpu, cell in cells.items() if re.fullmatch(LINK, cell)}:
            survey.nics[name] = legible
        if legible != cells:
            survey.notes.append(f"the overwritten cells of {name} are set aside")


def _affinities(table: Table, width: int) -> list[dict[int, str]]:
    """Returns the CPUs, which a job's limits may narrow or leave empty, and the NUMA nodes."""
    header = "".join(table.rest.split())
    headings = sum(heading in header for heading in _HEADINGS)
    cpus, nodes = {}, {}
    for gpu, row in table.rows.items():
        last, *words = row.words[width - 1 :]
        if not _LINK.fullmatch(last) and (fused := _OVERWRITTEN.fullmatch(last)):
            words.insert(0, fused[1])
        words = list(takewhile(re.compile(AFFINITY).fullmatch, words))
        if headings == 3 and words[1:] == ["N/A"]:
            words.insert(0, "N/A")  # an empty CPU affinity
        if len(words) != headings:
            return [{}, {}]
        cpus[gpu], nodes[gpu], *_ = *words, "N/A", "N/A"
    return [{} if "N/A" in found.values() else found for found in (cpus, nodes)]
