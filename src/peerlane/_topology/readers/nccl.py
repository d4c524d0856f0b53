"""NCCL's and RCCL's XML: a dump, or a file written for `NCCL_TOPO_FILE`."""

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any

from peerlane._errors import TopologyError
from peerlane._topology.readers.text import Findings, Text, quote
from peerlane._topology.survey import Pair, Survey

_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
_SYSTEM = re.compile(r"<system(?=\s+version|>\s*+<cpu).*?(?:</system\s*>|\Z)", re.DOTALL)
_QUOTES = re.compile(r'[\u201c\u201d\u201e]|\\"')  # a word processor's, or a logged string's
_NVSWITCH = "0x068000"
_AMD = "0x1002"
_MOST_DEPTH = 32
_MOST_ELEMENTS = 200_000


@dataclass(eq=False)
class _Element:
    tag: str
    attributes: dict[str, str]
    line: int
    above: tuple["_Element", ...]
    children: list["_Element"] = field(default_factory=list)

    def __getitem__(self, name: str) -> str:
        return "".join(self.attributes.get(name, "").split())  # a line break may fall in a value

    @property
    def slot(self) -> "_Element":
        """The PCI device that it is, or is part of."""
        return next((e for e in (self, *self.above[::-1]) if e.tag == "pci"), self)

    @property
    def branch(self) -> tuple["_Element", ...]:
        """Returns its processor, and the switches on the way down from there."""
        return tuple(e for e in self.slot.above if e.tag in ("cpu", "pci"))


def read(text: Text) -> Findings:
    if (entity := text.raw.find("<!ENTITY")) >= 0:
        at = text.place(text.raw.count("\n", 0, entity) + 1)
        raise text.error(at, "XML entities are refused", "remove the DOCTYPE and write them out")
    xml = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text.raw)
    line, done = 1, 0
    for count, system in enumerate(_SYSTEM.finditer(xml)):
        line, done = line + xml.count("\n", done, system.start()), system.start()
        if count == 64:
            raise text.error(text.place(line), "there are over 64 XML files", "give one of them")
        yield text.place(line), _System(text, system[0], line).survey()


class _System:
    def __init__(self, text: Text, xml: str, line: int) -> None:
        self._text = text
        self._elements: list[_Element] = []
        self._notes: list[str] = []
        self._parse(_QUOTES.sub('"', xml).replace("\\n", " ").replace("<br>", ""), line)

    def survey(self) -> Survey:
        gpus = self._gpus()
        nics = self._nics()
        at = self._text.place(self._elements[0].line)
        self._text.admit(at, len(gpus), len(gpus) * (len(gpus) + len(nics)))
        branches = {number: gpu.branch for number, gpu in gpus.items()}
        paths = {(a, b): _path(branches[a], branches[b]) for a, b in permutations(gpus, 2)}
        links, switched, silent = self._links(gpus)
        models = {_model(gpu) for gpu in gpus.values()}
        return Survey(
            list(gpus),
            kinds=paths | links,
            distances={pair: 1 for pair, kind in links.items() if kind == "XGMI"},
            implied=paths.keys() - links.keys(),
            silent_on_links=silent,
            pcie_paths=paths,
            pcie_rates={n: rate for n, gpu in gpus.items() if (rate := _pcie_rate(gpu.slot))},
            sockets={n: _socket(branch[0]) for n, branch in branches.items() if branch},
            nics={
                name: {n: _path(place, branch) for n, branch in branches.items()}
                for name, place in nics.items()
            },
            switched=switched,
            model=models.pop() if len(models) == 1 else None,
            notes=self._notes,
        )

    def _parse(self, xml: str, first_line: int) -> None:
        # Imported here, as they take longer to load than most reports take to read.
        from xml.sax import SAXParseException
        from xml.sax.handler import ContentHandler

        from defusedxml.sax import make_parser  # type: ignore[import-untyped]

        parser, handler = make_parser(), ContentHandler()
        stack: list[_Element] = []

        def start(tag: str, attributes: Any) -> None:
            line = first_line + parser.getLineNumber() - 1
            element = _Element(tag, dict(attributes), line, tuple(stack))
            if len(stack) > _MOST_DEPTH or len(self._elements) > _MOST_ELEMENTS:
                raise self._error(element, "the XML is deeper or longer than any machine's")
            if stack:
                stack[-1].children.append(element)
            stack.append(element)
            self._elements.append(element)

        vars(handler).update(startElement=start, endElement=lambda tag: stack.pop())
        parser.setContentHandler(handler)
        try:
            parser.feed(xml.encode(errors="replace"))
            parser.close()
        except SAXParseException as error:
            at = self._text.place(first_line + (error.getLineNumber() or 1) - 1)
            cause = f"the XML is damaged or cut short ({error.getMessage()})"
            raise self._text.error(at, cause) from None

    def _tagged(self, tag: str, kind: str = "") -> list[_Element]:
        return [e for e in self._elements if e.tag == tag and e["class"].startswith(kind)]

    def _gpus(self) -> dict[int, _Element]:
        """Returns the GPUs by number. A file without `<gpu>` has only their PCI class to go by."""
        cards = self._tagged("pci", "0x0302") or self._tagged("pci", "0x03")
        gpus: dict[int, _Element] = {}
        for gpu in self._tagged("gpu"):
            number = self._number(gpu, "dev")
            if gpus.setdefault(number, gpu) is not gpu:
                raise self._error(gpu, f"a second GPU has dev={number}")
        if not gpus and not cards:
            raise self._error(self._elements[0], "the XML has no GPU")
        if gpus and (idle := set(cards) - {gpu.slot for gpu in gpus.values()}):
            self._notes.append(f"PCI devices without a <gpu> are set aside: {len(idle)} of them")
        return dict(sorted(gpus.items()) or enumerate(cards))

    def _nics(self) -> dict[str, tuple[_Element, ...]]:
        """Where each hangs. One that is in no slot is virtual."""
        named = {net["name"]: net.slot for net in self._tagged("net") if net.slot.tag == "pci"}
        taken = set(named.values())
        bare = {nic["busid"]: nic for nic in self._tagged("pci", "0x02") if nic not in taken}
        return {name: slot.branch for name, slot in (named | bare).items()}

    def _links(self, gpus: dict[int, _Element]) -> tuple[dict[Pair, str], bool | None, bool]:
        """Their kinds, whether they end at switches, and whether the file may leave some out."""
        numbers = {gpu.slot["busid"].lower(): number for number, gpu in gpus.items()}
        direct: Counter[Pair] = Counter()
        uplinks: Counter[int] = Counter()
        kinds: dict[Pair, str] = {}
        silent = not self._tagged("gpu")
        for a, gpu in gpus.items():
            for link in (child for child in gpu.children if child.tag in ("nvlink", "xgmi")):
                count, b = self._number(link, "count"), numbers.get(link["target"].lower())
                if link["tclass"] == _NVSWITCH:
                    uplinks[a] += count
                elif b is None or b == a:
                    end = "itself" if b == a else f"{quote(link['target'])}, no GPU in the file,"
                    self._notes.append(f"the link from GPU{a} to {end} is set aside")
                    silent = True
                elif link.tag == "xgmi":
                    kinds[a, b] = "XGMI"
                else:
                    direct[a, b] += count
        switched = True if +uplinks else False if +direct else None
        direct.update({(a, b): min(uplinks[a], uplinks[b]) for a, b in permutations(uplinks, 2)})
        return kinds | {pair: f"NV{n}" for pair, n in direct.items() if n}, switched, silent

    def _number(self, element: _Element, name: str) -> int:
        if not re.fullmatch(r"\d{1,6}", element[name]):
            cause = f"the {name} of <{element.tag}> is {quote(element[name])}, not a number"
            raise self._error(element, cause)
        return int(element[name])

    def _error(self, element: _Element, cause: str) -> TopologyError:
        remedy = "have NCCL write the file anew, with NCCL_TOPO_DUMP_FILE"
        return self._text.error(self._text.place(element.line), cause, remedy)


def _path(one: tuple[_Element, ...], other: tuple[_Element, ...]) -> str:
    if one[:1] != other[:1]:
        return "SYS"
    if len(one) < 2 or one[:2] != other[:2]:
        return "PHB"
    return "PIX" if one == other else "PXB"


def _model(gpu: _Element) -> str | None:
    """Returns its architecture. For AMD's, `sm` counts compute units, and `gcn` names it."""
    if gcn := re.match(r"(?:gfx)?([0-9a-f]{3,4})\b", gpu["gcn"]):
        return "gfx90a" if gcn[1] == "910" else f"gfx{gcn[1]}"
    amd = gpu["gcn"] or gpu.slot["vendor"] == _AMD or any(e.tag == "xgmi" for e in gpu.children)
    return f"sm_{gpu['sm']}" if gpu["sm"].isdecimal() and not amd else None


def _socket(cpu: _Element) -> str:
    return cpu["numaid"] or f"line {cpu.line}"


def _pcie_rate(slot: _Element) -> float:
    """Returns a slot's GB/s after the line code, or 0 where the file does not say."""
    speed = re.match(r"(\d{1,3}(?:\.\d{1,3})?)GT/s", slot["link_speed"])
    if not speed or not re.fullmatch(r"\d{1,2}", slot["link_width"]):
        return 0
    transfers = float(speed[1])
    return transfers * int(slot["link_width"]) / 8 * (0.8 if transfers < 8 else 128 / 130)
