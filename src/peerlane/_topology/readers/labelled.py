"""Matrices whose rows and columns are named `GPU0`, `GPU1` and so on."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from peerlane._topology.readers.text import MOST_GPUS, Text, quote
from peerlane._topology.survey import Pair

PATH = "PIX|PXB|PHB|NODE|SYS|SOC"
LINK = rf"NV[1-9]\d?|C2C|{PATH}"
STATUS = "OK|CNS|GNS|TNS|NS|DR|U"
AFFINITY = r"\d[\d,-]*|N/A"
OVERWRITTEN = rf"(?:PHB?|PIX?|PXB?|NO(?:DE?)?|SYS?|SOC?|[PNS])({AFFINITY})"
"""A last cell that the terminal has run into the CPU affinity: `PHB` and `0-115` as `PH0-115`."""

_CELL = f"[Xx]|{LINK}|{STATUS}|XGMI|PCIE|True|False|SELF|ENABLED|DISABLED"
_NAME = re.compile(r" GPU(\d{1,6}) ")
_ROW = re.compile(rf" GPU(\d{{1,6}}) \s*+(?:{_CELL}|0)(?!\S)")
_RUN_ON = re.compile(f"{_CELL}|{AFFINITY}|{OVERWRITTEN}")
_MOST_STRAY_LINES = 8
_REACH = 32 * MOST_GPUS  # the characters of the longest header or row


@dataclass
class Row:
    at: int
    words: list[str]
    wrapped: bool


@dataclass
class Table:
    text: Text
    at: int
    end: int
    lead: str
    """What comes before the header: a title, or the command."""
    columns: list[int]
    """Empty if the header is lost."""
    rest: str
    """The header after the last GPU."""
    rows: dict[int, Row]

    @property
    def gpus(self) -> list[int]:
        return sorted(self.rows)

    def holds(self, pattern: str) -> bool:
        """Whether the first rows have such a cell where a GPU's is expected."""
        rows = list(self.rows.values())[:2]
        width = len(self.columns or self.rows)
        return any(re.fullmatch(pattern, word) for row in rows for word in row.words[:width])

    def cells(self, pattern: str, diagonal: str, *, alone: bool = True) -> dict[Pair, str]:
        """Returns the checked cells between GPUs. Unless `alone`, other columns may follow."""
        text, columns, known = self.text, self.columns or self.gpus, re.compile(pattern)
        if missing := set(columns) - set(self.rows):
            raise text.error(self.end, f"the matrix lacks the row of GPU{min(missing)}")
        if extra := set(self.rows) - set(columns):
            raise text.error(self.rows[min(extra)].at, f"GPU{min(extra)} is not in the header")
        cells, width = {}, len(columns)
        for a, row in self.rows.items():
            if len(row.words) < width:
                raise text.error(row.at, f"GPU{a} has {len(row.words)} cells for {width} GPUs")
            for b, word in zip(columns, row.words, strict=False):
                if a == b and not re.fullmatch(diagonal, word):
                    raise text.error(row.at, f"GPU{a} has {quote(word)} in its own column")
                if a != b:
                    if not known.fullmatch(word):
                        raise text.error(row.at, f"{quote(word)} is no cell for GPU{a} to GPU{b}")
                    cells[a, b] = word
            if alone and any(map(known.fullmatch, row.words[width : width + 1])):
                raise text.error(row.at, f"GPU{a} has more cells than the {width} GPUs")
        return cells


def tables(text: Text) -> Iterator[Table]:
    """Each is found by its first row, since a header is more often damaged."""
    done = 0
    while first := _ROW.search(text.body, done):
        at = first.start()
        lead, columns, rest = _header(text.body[max(done, at - _REACH) : at])
        if len(columns) < 2 and first[0][-1] not in "Xx" and "link type" not in lead.lower():
            done = first.end()  # such as "GPU0 OK" in a health check
            continue
        text.admit(at, len(columns), len(columns) ** 2)
        if len(set(columns)) < len(columns):
            raise text.error(at, "the header above names a GPU twice")
        rows, done = _rows(text, first, set(columns))
        if not columns and len(rows) == 1 and 0 not in rows:
            continue  # a scrap, such as a row cut in the middle of `XGMI`
        if len(columns) < len(rows) and columns == list(rows)[len(rows) - len(columns) :]:
            columns = list(rows) if columns else []  # an escape code has taken a name with it
        yield Table(text, at, done, lead, columns, rest, rows)
    # A header with nothing under it is a report cut short.
    if cut := re.compile(r"^ *+(?:GPU\d++ ++){2}.*+\s*+\Z", re.M).search(text.body, done):
        raise text.error(cut.start(), "the matrix has a header and no rows")


def _header(above: str) -> tuple[str, list[int], str]:
    """What leads up to the last run of names, their numbers, and what follows them."""
    above = above.rpartition("\n")[0] or above  # without the first row's log prefix
    names = list(_NAME.finditer(above))
    if not names or len(_filled(above[names[-1].end() :])) > _MOST_STRAY_LINES:
        return above, [], ""
    run = [names[-1]]
    for name, earlier in pairwise(reversed(names)):
        between = above[earlier.end() : name.start()]
        if between.strip() or ("\n" in between and int(earlier[1]) >= int(name[1])):
            break
        run.append(earlier)
    return above[: run[-1].start()], [int(name[1]) for name in run[::-1]], above[run[0].end() :]


def _rows(text: Text, name: re.Match[str], columns: set[int]) -> tuple[dict[int, Row], int]:
    """Returns the rows from the one of that name on, and where the last one ends."""
    rows: dict[int, Row] = {}
    while True:
        gpu, start = int(name[1]), name.end(1)
        following = _NAME.search(text.body, start, start + _REACH)
        span = text.body[start : following.start() if following else start + _REACH]
        words, *below = (line.split() for line in span.split("\n"))
        above = next(reversed(rows.values()), None)
        row = rows[gpu] = Row(start, words, wrapped=False)
        if above and not above.wrapped and len(words) >= len(above.words):
            below = []  # it is whole
        if following and below and not re.fullmatch(_CELL, "".join(below[-1][:1])):
            below.pop()  # the next row's log prefix
        for words in filter(None, below):
            if not all(map(_RUN_ON.fullmatch, words)):
                break
            row.words += words
            row.wrapped = True
        if len(rows) > MOST_GPUS:
            text.admit(start, len(rows), cells=0)
        if not following or len(_filled(span)) > _MOST_STRAY_LINES + len(row.words) // 4:
            return rows, start
        number = int(following[1])
        unheaded = number == gpu + 1 and _ROW.match(text.body, following.start())
        if number in rows or not (number in columns or unheaded):
            return rows, start
        name = following


def _filled(span: str) -> list[str]:
    return [line for line in span.split("\n") if line.strip()]
