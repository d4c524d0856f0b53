"""Matrices of figures under a title, whose rows and columns are bare numbers."""

import re
from collections.abc import Iterator
from itertools import islice, takewhile

from peerlane._topology.readers.text import Text, quote
from peerlane._topology.survey import Pair

RATE = re.compile(r"\d{1,6}[.,]\d{1,6}|N/A")
FLAG = re.compile("[01]")
TITLE_END = r"(?=[ :=#-]*+(?:\n|\Z|D\\D|0 ))"
"""Tells a title from a mention of it in a sentence."""

_CORNER = re.compile(r"D\\*D")
_TITLE_WORDS = {"Matrix", "memcpy"}
_MOST_STRAY_LINES = 3

Lines = Iterator[tuple[int, list[str]]]


def matrix(
    text: Text, title: re.Match[str], cell: re.Pattern[str] = RATE, *, square: bool = True
) -> tuple[list[int], dict[Pair, float]]:
    """The columns, and the figures by row and column. Unless `square`, of the first row only."""
    lines = text.lines(title.end())
    width, margin = _header(text, title.end(), lines)
    text.admit(title.start(), width, width * width if square else width)
    figures: dict[Pair, float] = {}
    at = title.end()
    for row in range(width if square else 1):
        at, words = _row(text, at, lines, row, margin)
        while len(words) < width:  # a wrapped row goes on with figures, a new one with its number
            more = next(lines, (at, []))[1]
            if not more or not all(map(RATE.fullmatch, more)):
                break
            words += more
        for column, rate in _figures(text, at, words, width, cell).items():
            if column != row or not square:
                figures[row, column] = rate
    return list(range(width)), figures


def _figures(
    text: Text, at: int, words: list[str], width: int, cell: re.Pattern[str]
) -> dict[int, float]:
    if wrong := [word for word in words[:width] if not cell.fullmatch(word)]:
        raise text.error(at, f"{quote(wrong[0])} is not a whole figure")
    if len(words) < width or any(map(cell.fullmatch, words[width:])):
        raise text.error(at, f"the row has {len(words)} cells for {width} GPUs")
    printed = {b: word.replace(",", ".") for b, word in enumerate(words[:width]) if word != "N/A"}
    *decimals, last = [len(word.partition(".")[2]) for word in printed.values()] or [0]
    if last < min(decimals, default=0):
        raise text.error(at, "the row's last figure is cut short")
    return {b: float(word) for b, word in printed.items()}


def _nearby(lines: Lines) -> Lines:
    """The next few, as a log's other lines may come between, but none of the next matrix."""
    few = islice(lines, _MOST_STRAY_LINES + 1)
    return takewhile(lambda line: _TITLE_WORDS.isdisjoint(line[1]), few)


def _header(text: Text, at: int, lines: Lines) -> tuple[int, int]:
    """The number of columns, and of words in a log prefix."""
    for place, words in _nearby(lines):
        if "0" not in words:
            continue
        start = len(words) - 1 - words[::-1].index("0")
        width = len(words) - start
        if words[start:] != [str(column) for column in range(width)]:
            continue
        for _, more in islice(text.lines(place), 1, None):  # a wrapped header counts on
            if more != [str(width + column) for column in range(len(more))]:
                break
            width += len(more)
            next(lines)
        return width, start - any(map(_CORNER.fullmatch, words[:start]))
    raise text.error(at, "this title has no header of GPU numbers under it")


def _row(text: Text, above: int, lines: Lines, row: int, margin: int) -> tuple[int, list[str]]:
    """Finds a row, and returns its place and the words after its number."""
    for at, words in _nearby(lines):
        for start, word in enumerate(words[:-1]):
            cell = FLAG if start == margin and words[start + 1].isdecimal() else RATE
            if word == str(row) and cell.fullmatch(words[start + 1]):
                return at, words[start + 1 :]
    raise text.error(above, f"row {row} of the matrix should follow, and does not")
