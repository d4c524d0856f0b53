"""Undoes what terminals, editors, mail and Markdown do to a report."""

import html
import json
import quopri
import re
from collections.abc import Iterator

from peerlane._errors import TopologyError
from peerlane._topology.survey import Survey

MOST_BYTES = 16_000_000
MOST_GPUS = 1024
_MOST_CELLS = 4 * MOST_GPUS**2
_MOST_MATRICES = 1000

Findings = Iterator[tuple[int, Survey]]
"""Surveys, each with its place in the text."""

_LINE_END = re.compile(r"\r+\n|\r+|[\x85\u2028\u2029]")
_QUOTED_PRINTABLE = re.compile(r'GPU\d=09|GPU\d=20=20|=20bandwidth=20|P2P=3D|version=3D"')
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]{0,32}[@-~]|\][^\x07\x1b\n]{0,256}\x07|\(B)")
# What is left of a colour that was shown or logged, not obeyed.
_REMAINS = re.compile(r"\[[\d;]{0,16}+m")
_SPELLED_ESCAPE = re.compile(r"(?:\^\[|\\(?:e|x1[bB]|u001[bB]|033)|#033|ESC|\u241b|\u2190)(?=\[)")
_INVISIBLE = re.compile(r"[\0\xad\u200b-\u200f\u2060\ufeff]")
_SPACE = re.compile(r"[^\S\n ]|[\x01-\x1f\ufffd](?<!\n)|\xc2(?=\xa0)|\\[tr]|\^[IM]|#01[15]")
_MARGINS = re.compile(r"^ *+>[> ]*+|[\\$]$|<std(?:out|err)>", re.MULTILINE)
_TAG = re.compile(r"</?(?:t[dhr]|b|u|p|br|pre|code|span|strong)\b[^<>\n]{0,200}+>")
_RULES = re.compile(r"""[|*`;"'\u2500-\u257f]""")
_EMPHASIS = re.compile(r"_(?<!\w_)_*+|_(?<!__)_*+(?!\w)")  # but not in `mlx5_0`
_COMMA = re.compile(r",(?:(?!\d)|(?<!\d,)|(?<=NV\d,)|(?<=NV\d\d,))")  # but not in `0-7,16-23`
_GPU = re.compile(r"GPU ?\[?(0|[1-9]\d{0,5})(?!\d)\]?:?")
_AMD_SMI_TITLE = re.compile(r"\b(?:ACCESS|WEIGHT|HOPS|TYPE)\s++TABLE\b")
_BUS_ADDRESS = re.compile(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", re.IGNORECASE)


def decode(content: str | bytes, name: str) -> str:
    """Text with plain line ends and spaces, and without escape codes."""
    if len(content) > MOST_BYTES:
        raise TopologyError(f"{name}: it is over 16 MB; cut out the report and give that alone")
    if not isinstance(content, str):
        # All that matters is ASCII, so one 8-bit encoding is as good as another.
        content = content.decode(json.detect_encoding(content), "replace")
    content = _LINE_END.sub(lambda end: "\n" if "\n" in end[0] else "\n" * len(end[0]), content)
    if _QUOTED_PRINTABLE.search(content):
        content = quopri.decodestring(content.encode(errors="replace")).decode(errors="replace")
    for noise in (_INVISIBLE, _ESCAPE, _SPELLED_ESCAPE, _REMAINS):
        content = noise.sub("", content)
    return _SPACE.sub(" ", content)


def unwrap(raw: str) -> str:
    """Joins each of the longest lines to the next, as if a terminal of that width had broken it."""
    lines = raw.split("\n")
    width = max(map(len, lines))
    return "".join(line if len(line) == width else line + "\n" for line in lines).removesuffix("\n")


class Text:
    """One paste or file. Places in it are offsets into `body`."""

    def __init__(self, raw: str, name: str) -> None:
        self.name = name
        if "<system" not in raw:  # a web page's entities, not an XML file's
            raw = re.sub(r"&#?\w{2,6};", _character, raw)
        self.raw = _MARGINS.sub("", raw)
        """With its markup, and the same lines as `body`."""
        # A break inside a logged string counts as none of the file's lines.
        body = self.raw.replace("\\n", "\r").replace("\\_", "_").replace("\\\\", "\\")
        for layout in (_TAG, _RULES, _EMPHASIS, _COMMA):
            body = layout.sub(" ", body)
        self._counted = _GPU.sub(r" GPU\1 ", _numbered(body))
        self.body = self._counted.replace("\r", "\n")
        """Words between spaces. Each GPU's name is a word of the form `GPU0`."""
        self._cells = self._matrices = 0

    def lines(self, start: int) -> Iterator[tuple[int, list[str]]]:
        """The place and the words of each line from `start` on, but for blank lines and rules."""
        for line in re.compile(r"[^\s:=+-].*").finditer(self.body, start):
            yield line.start(), line[0].split()

    def before(self, at: int, reach: int) -> str:
        return self.body[max(at - reach, 0) : at]

    def admit(self, at: int, gpus: int, cells: int) -> None:
        """Refuses a matrix that is too large, or one too many, before any work goes into it."""
        self._cells += cells
        self._matrices += 1
        if gpus > MOST_GPUS:
            raise self.error(at, f"{gpus:,} GPUs are over {MOST_GPUS:,}", "give a part of them")
        if self._cells > _MOST_CELLS or self._matrices > _MOST_MATRICES:
            raise self.error(at, "there is too much to read at once", "give each report once")

    def place(self, line: int) -> int:
        """Where that line of `raw` begins in `body`."""
        return len(self.body) - len(self._counted.split("\n", line - 1)[-1])

    def error(
        self, at: int, cause: str, remedy: str = "copy the whole report again, unedited"
    ) -> TopologyError:
        line = self._counted.count("\n", 0, at) + 1
        return TopologyError(f"{self.name}, line {line}: {cause}; {remedy}")


def _numbered(body: str) -> str:
    """Names the GPUs that `amd-smi` lists by bus address, in the order of its tables."""
    if not (title := _AMD_SMI_TITLE.search(body)):
        return body
    numbers: dict[str, int] = {}

    def name(address: re.Match[str]) -> str:
        return f" GPU{numbers.setdefault(address[0].lower(), len(numbers))} "

    return body[: title.end()] + _BUS_ADDRESS.sub(name, body[title.end() :])


def _character(entity: re.Match[str]) -> str:
    character = html.unescape(entity[0])
    return " " if character.isspace() else character


def phrase(words: str) -> str:
    """A pattern for a title, wherever a line break or white space has fallen into it."""
    return r"\s*+".join(map(re.escape, words.replace(" ", "")))


def quote(word: str) -> str:
    """A word of the input, fit for a message of one line."""
    return repr(word if len(word) <= 40 else word[:40] + "...")
