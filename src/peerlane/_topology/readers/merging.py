"""Several surveys of one machine as one."""

from collections.abc import Sequence
from typing import TypeVar

from peerlane._errors import TopologyError
from peerlane._topology.survey import Pair, Survey

_Key = TypeVar("_Key")
_Cell = TypeVar("_Cell")
_Figure = TypeVar("_Figure", int, float)

_PATHS = {"PIX", "PXB", "PHB", "NODE", "SYS", "SOC"}
_ARCHITECTURES = ("sm_", "gfx")


def merge(surveys: Sequence[Survey]) -> Survey:
    """Returns all that the surveys say, and leaves them as they are."""
    merged = Survey()
    for number, survey in enumerate(surveys, 1):
        try:
            absorb(merged, survey)
        except TopologyError as error:
            raise TopologyError(
                f"report {number} and an earlier one differ in {error};"
                " give those of one machine, with the same GPUs visible"
            ) from None
    merged.notes = list(dict.fromkeys(merged.notes))
    return merged


def absorb(whole: Survey, part: Survey) -> None:
    """Adds `part` to `whole`. An error says only what they differ in."""
    if whole.gpus and part.gpus and whole.gpus != part.gpus:
        if len(whole.gpus) != len(part.gpus):
            raise TopologyError(f"the number of GPUs, {len(part.gpus)} against {len(whole.gpus)}")
        raise TopologyError(f"whether there is a GPU{min(set(whole.gpus) ^ set(part.gpus))}")
    if {whole.switched, part.switched} == {True, False}:
        raise TopologyError("whether there are NVSwitches")
    whole.gpus = whole.gpus or list(part.gpus)
    whole.switched = part.switched if whole.switched is None else whole.switched
    whole.notes += part.notes

    _keep_best(whole.distances, part.distances)  # hops may count a routed copy as one
    _absorb_kinds(whole, part)
    _agree(whole.p2p_cells, part.p2p_cells, "the P2P status")
    _agree(whole.p2p, part.p2p, "the peer access")
    repeated = [
        _keep_best(whole.rates, part.rates),
        _keep_best(whole.staged_rates, part.staged_rates),
        _keep_best(whole.upload_rates, part.upload_rates),
        _keep_best(whole.download_rates, part.download_rates),
    ]
    if any(repeated):
        whole.notes.append("where a rate was measured twice, the lower figure is set aside")
    _keep_best(whole.pcie_rates, part.pcie_rates)  # an idle link slows down
    if len(part.sockets) > len(whole.sockets):  # two sources' names for them cannot be mixed
        whole.sockets = dict(part.sockets)
    for name, cells in part.nics.items():
        whole.nics[name] = cells | whole.nics.get(name, {})
    if part.model and (not whole.model or whole.model.startswith(_ARCHITECTURES)):
        whole.model = part.model
    elif part.model and part.model != whole.model and not part.model.startswith(_ARCHITECTURES):
        whole.notes.append(f"the name {part.model} is set aside for {whole.model}")


def _absorb_kinds(whole: Survey, part: Survey) -> None:
    for pair, path in part.pcie_paths.items():
        if pair not in whole.pcie_paths or (pair in part.kinds and pair not in part.implied):
            whole.pcie_paths[pair] = path
    for pair, kind in part.kinds.items():
        known = whole.kinds.get(pair)
        # A tree lists only neighbours' links, and so has a PCIe path where XGMI is routed.
        routed = "XGMI" in (known, kind) and whole.distances.get(pair, 1) > 1
        if known is None or _yields(whole, pair, kind) or (routed and pair in whole.implied):
            whole.kinds[pair] = kind
            (whole.implied.add if pair in part.implied else whole.implied.discard)(pair)
        elif routed and pair in part.implied:
            continue
        elif known != kind and {known, kind} != {"SOC", "SYS"} and not _yields(part, pair, known):
            raise _difference("the link", pair, kind, known)
    if part.implied:
        whole.silent_on_links = part.silent_on_links


def _yields(survey: Survey, pair: Pair, other: str) -> bool:
    """A tree cannot tell `PHB` from `NODE`, and some leave the NVLinks out."""
    return pair in survey.implied and (survey.silent_on_links or other in {*_PATHS, "PCIE"})


def _agree(whole: dict[Pair, _Cell], part: dict[Pair, _Cell], what: str) -> None:
    for pair, cell in part.items():
        if whole.setdefault(pair, cell) != cell:
            raise _difference(what, pair, cell, whole[pair])


def _difference(what: str, pair: Pair, one: object, other: object) -> TopologyError:
    return TopologyError(f"{what} from GPU{pair[0]} to GPU{pair[1]}, {one} against {other}")


def _keep_best(whole: dict[_Key, _Figure], part: dict[_Key, _Figure]) -> bool:
    """Whether any differ. Other traffic can only slow a measurement down."""
    differ = any(whole.get(key, rate) != rate for key, rate in part.items())
    whole |= {key: max(rate, whole.get(key, rate)) for key, rate in part.items()}
    return differ
