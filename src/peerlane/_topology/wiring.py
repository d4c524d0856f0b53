"""From what a survey says to a graph with capacities. Each assumption leaves a note."""

import functools
import itertools
from dataclasses import dataclass

from peerlane._errors import TopologyError
from peerlane._topology import generations
from peerlane._topology.measurements import calibrated, checked_rate
from peerlane._topology.model import HOST, Graph, Hop, Link
from peerlane._topology.nvlink import NvLinks
from peerlane._topology.pcie import PcieTree
from peerlane._topology.survey import Pair, Survey

_NOISE = 1.05  # two runs of one measurement differ by less


@dataclass(frozen=True)
class Overrides:
    """What the user knows, and a report does not say."""

    gpu: str | None = None
    nvlink_gb_per_s: float | None = None
    pcie_gb_per_s: float | None = None

    def __post_init__(self) -> None:
        if self.gpu is not None and not isinstance(self.gpu, str):
            raise TypeError(f"gpu is a name such as 'h100', not {self.gpu!r}")
        if self.gpu is not None and not generations.named(self.gpu):
            raise ValueError(f"unknown GPU {self.gpu!r}: try {', '.join(generations.GENERATIONS)}")
        for name, rate in ("NVLink", self.nvlink_gb_per_s), ("PCIe", self.pcie_gb_per_s):
            if rate is not None:
                checked_rate(rate, f"the {name} rate")


def wired(survey: Survey, overrides: Overrides) -> Graph:
    if not survey.gpus:
        raise TopologyError("no GPU is described")
    return _Wiring(survey, overrides).topology()


class _Wiring:
    def __init__(self, survey: Survey, overrides: Overrides) -> None:
        self._survey, self._overrides = survey, overrides
        self._names = {gpu: f"cuda:{gpu}" for gpu in survey.gpus}
        self._model = generations.named(overrides.gpu or survey.model or "")
        self._nvlinks = NvLinks(survey, self._names, self._model)
        self._notes = [*survey.notes, *self._nvlinks.notes]
        self._link_rate, pcie_rates = self._label_rates()
        self._rates, self._staged = self._measurements()
        # A copy that outruns PCIe has a link which no label names. Such copies and PCIe's share
        # one port for each GPU, as nothing shows that they can run side by side.
        self._unnamed = {
            pair
            for pair, rate in self._rates.items()
            if pair not in survey.kinds and pair not in self._staged and rate > pcie_rates[pair[0]]
        }
        ported = sorted({gpu for pair in self._unnamed for gpu in pair})
        self._pcie = PcieTree(survey, self._names, pcie_rates, ported, self._slow())
        self._notes += self._pcie.notes

    def topology(self) -> Graph:
        survey, names, pcie = self._survey, self._names, self._pcie
        place = {gpu: number for number, gpu in enumerate(names)} | {HOST: HOST}
        capacities = pcie.capacities | {
            wire: count * self._link_rate for wire, count in self._nvlinks.counts.items()
        }
        link = functools.cache(Link)  # a large machine has a million, nearly all alike
        links = {(place[gpu], place[gpu]): link("X", None, True) for gpu in names}
        hops, measured = {}, self._host_rates() | self._rates
        for gpu, name in names.items():
            hops[HOST, place[gpu]] = Hop("PCIe", pcie.down(name))
            hops[place[gpu], HOST] = Hop("PCIe", pcie.up(name))
        guessed = False
        for pair in itertools.permutations(names, 2):
            key = place[pair[0]], place[pair[1]]
            hop, p2p = self._hop(pair)
            kind, rate = survey.kinds.get(pair), survey.rates.get(pair)
            if kind and rate is None:
                rate = min(map(capacities.__getitem__, hop.wires))
            hops[key], links[key] = hop, link(kind, rate, p2p)
            guessed |= p2p is None and pair not in measured
        if guessed:
            self._notes.append("peer access over PCIe is assumed where nothing denies it")
        if pcie.crossed and not self._rates:
            self._notes.append(
                f"copies from one processor to another are assumed to share "
                f"{pcie.between_processors:g} GB/s"
                + " out of each and into each"
                * (len(pcie.processors) > 2)
            )
        if any(pair not in survey.kinds for pair in self._rates):
            self._notes.append(
                "copies were measured one at a time and their links are unknown, "
                "so a GPU's total is taken to be that of its fastest copy"
            )
        nodes = pcie.nodes | self._nvlinks.nodes
        labelled = Graph(list(names.values()), links, hops, capacities, nodes, self._notes)
        if not measured:
            return labelled
        rates = {(place[a], place[b]): rate for (a, b), rate in measured.items()}
        return calibrated(labelled, rates, links)

    def _hop(self, pair: Pair) -> tuple[Hop, bool | None]:
        """The way of a copy, and whether the pair is known to have peer access."""
        source, target = self._names[pair[0]], self._names[pair[1]]
        kind, p2p = self._survey.kinds.get(pair), self._survey.p2p.get(pair)
        staged = pair in self._staged
        if wires := self._nvlinks.path(pair):
            if not staged:
                return Hop(kind or "", wires), True
            kind, p2p = self._survey.pcie_paths.get(pair), p2p is not False
        elif kind and kind.startswith(("NV", "XGMI")):  # its links were set aside
            kind = None
        if pair in self._unnamed:
            return Hop("P2P", (self._pcie.up(source)[0], self._pcie.down(target)[-1])), p2p
        return Hop(kind or "PCIe", self._pcie.path(source, target, staged=staged), not staged), p2p

    def _label_rates(self) -> tuple[float, dict[int, float]]:
        """The GB/s of one NVLink, and of each GPU's PCIe link."""
        survey, given, nvlinks = self._survey, self._overrides, self._nvlinks
        kinds = set(survey.kinds.values())
        if generation := self._model:
            why = f"the GPUs are {given.gpu or survey.model}"
        else:
            generation, why = generations.inferred(nvlinks.most, nvlinks.widest, kinds)
        link_rate = float(given.nvlink_gb_per_s or generation.link_gb_per_s)
        stated = {
            gpu: given.pcie_gb_per_s or round(survey.pcie_rates.get(gpu, 0), 2)
            for gpu in self._names
        }
        assumed = []
        if nvlinks.counts and not given.nvlink_gb_per_s:
            each = "an XGMI pair" if "XGMI" in kinds else "an NVLink"
            assumed.append(f"{link_rate:g} GB/s {each}")
        if not all(stated.values()):
            assumed.append(f"PCIe {generation.pcie} x16 at {generation.pcie_gb_per_s:g} GB/s")
        if assumed:
            unless = " where nothing was measured" * bool(survey.rates)
            self._notes.append(f"assuming {' and '.join(assumed)}{unless}, as {why}")
        default = generation.pcie_gb_per_s
        return link_rate, {gpu: float(rate or default) for gpu, rate in stated.items()}

    def _measurements(self) -> tuple[dict[Pair, float], set[Pair]]:
        """The better measured rate of each pair, and the pairs whose copies are staged."""
        survey = self._survey
        rates = {pair: rate for pair, rate in survey.rates.items() if rate > 0}
        staged = {pair for pair, p2p in survey.p2p.items() if not p2p}
        slower = []
        for pair, rate in survey.staged_rates.items():
            if pair in staged:
                rates.setdefault(pair, rate)
            elif pair in rates and rate > rates[pair] * _NOISE and pair[0] != pair[1]:
                slower.append(f"{pair[0]} to {pair[1]} ({rate:g} against {rates[pair]:g} GB/s)")
                rates[pair] = rate
                staged.add(pair)
        if slower:
            more = f" and {len(slower) - 3} more" * (len(slower) > 3)
            self._notes.append(
                f"staging beats peer access, and is used, from GPU {', '.join(slower[:3])}{more}"
            )
        return {(a, b): rate for (a, b), rate in rates.items() if a != b and rate > 0}, staged

    def _slow(self) -> list[Pair]:
        """Returns the pairs of unknown wiring that measure less than both ends' PCIe can do."""
        rates = {
            pair: rate
            for pair, rate in self._rates.items()
            if pair not in self._survey.kinds and pair not in self._unnamed
        }
        sent: dict[int, float] = {}
        taken: dict[int, float] = {}
        for (a, b), rate in rates.items():
            sent[a], taken[b] = max(rate, sent.get(a, 0)), max(rate, taken.get(b, 0))
        slow = [(a, b) for (a, b), rate in rates.items() if rate * _NOISE < min(sent[a], taken[b])]
        if slow:
            self._notes.append("the slower copies over PCIe are assumed to share one link")
        return slow

    def _host_rates(self) -> dict[Pair, float]:
        """Returns the rates to the host, as measured or inferred: a label would favour relays."""
        uploads, downloads = self._survey.upload_rates, self._survey.download_rates
        measured = {(HOST, gpu): rate for gpu, rate in uploads.items() if rate > 0}
        measured |= {(gpu, HOST): rate for gpu, rate in downloads.items() if rate > 0}
        rates: dict[Pair, float] = {}
        for pair, rate in self._rates.items():
            over_pcie = pair in self._staged or not self._nvlinks.path(pair)
            if over_pcie and pair not in self._unnamed and not self._overrides.pcie_gb_per_s:
                for ends in (pair[0], HOST), (HOST, pair[1]):
                    rates[ends] = max(rate, rates.get(ends, 0))
        if rates.keys() - measured.keys():
            self._notes.append(
                "a GPU's rate to and from the host is taken from its fastest copy over PCIe"
            )
        return rates | measured
