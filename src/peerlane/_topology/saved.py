"""A topology as versioned JSON."""

import itertools
import json
from typing import Any, TypeVar

from peerlane._errors import TopologyError
from peerlane._topology.measurements import checked_rate
from peerlane._topology.model import HOST, Graph, Hop, Link

FORMAT, VERSION = "peerlane-topology", 1

_NODE_KINDS = "gpu", "nvswitch", "pcie", "cpu", "nic"
_MOST_DEVICES = 1024

_T = TypeVar("_T")


def dumps(topology: Graph) -> str:
    place = {wire: number for number, wire in enumerate(topology.capacities)}
    pairs = itertools.product(range(len(topology.devices)), repeat=2)
    links = {pair: topology.link(*pair) for pair in pairs}
    document = {
        "format": FORMAT,
        "version": VERSION,
        "devices": topology.devices,
        "notes": topology.notes,
        "nodes": topology.nodes,
        "wires": [[*wire, rate] for wire, rate in topology.capacities.items()],
        "links": [[*pair, link.kind, link.gb_per_s, link.p2p] for pair, link in links.items()],
        "hops": [
            [*pair, hop.kind, hop.direct, [place[wire] for wire in hop.wires]]
            for pair, hop in topology.hops.items()
        ],
    }
    return json.dumps(document, separators=(",", ":")) + "\n"


def is_saved(content: str | bytes) -> bool:
    # Without its zero bytes, ASCII in UTF-16 or UTF-32 is plain ASCII.
    text = content if isinstance(content, str) else content.replace(b"\0", b"").decode("latin-1")
    return f'"{FORMAT}"' in text


def loads(content: str | bytes, name: str) -> Graph:
    try:
        document = json.loads(content.lstrip("\ufeff") if isinstance(content, str) else content)
        _require(_typed(document, dict)["format"] == FORMAT, f"its format is not {FORMAT}")
        version = _typed(document["version"], int)
        if version <= VERSION:
            _require(version == VERSION, f"there is no version {version}")
            return _topology(document)
    except (KeyError, ValueError, TypeError, OverflowError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise TopologyError(f"{name}: the saved topology is malformed: {cause:.200}") from None
    raise TopologyError(
        f"{name}: saved in version {version} of the format, and this Peerlane reads {VERSION}; "
        "upgrade it"
    )


def _topology(document: dict[str, Any]) -> Graph:
    def rows(key: str, kind: type) -> list[Any]:
        return [_typed(row, kind) for row in _typed(document[key], list)]

    devices, nodes = rows("devices", str), _typed(document["nodes"], dict)
    _require(0 < len(devices) <= _MOST_DEVICES, f"it must have 1 to {_MOST_DEVICES} devices")
    _require(len(set(devices)) == len(devices), "a device is listed twice")
    _require(all(kind in _NODE_KINDS for kind in nodes.values()), "a node is of no known kind")
    _require(all(nodes.get(device) == "gpu" for device in devices), "a device is not a GPU node")

    capacities = {}
    for a, b, rate in rows("wires", list):
        _require(a in nodes and b in nodes, f"the wire from {a} to {b} ends at no node")
        _require((a, b) not in capacities, f"the wire from {a} to {b} is listed twice")
        capacities[a, b] = checked_rate(rate, "a wire's capacity")
    wires, numbers = list(capacities), range(len(devices))

    links = {}
    for i, j, kind, rate, p2p in rows("links", list):
        links[_typed(i, int), _typed(j, int)] = Link(
            None if kind is None else _typed(kind, str),
            None if rate is None else _link_rate(rate),
            None if p2p is None else _typed(p2p, bool),
        )
    _require(links.keys() == set(itertools.product(numbers, repeat=2)), "each pair needs a link")

    hops = {}
    for i, j, kind, direct, crossed in rows("hops", list):
        places = [_typed(place, int) for place in _typed(crossed, list)]
        sound = len(set(places)) == len(places) > 0 and 0 <= min(places) <= max(places) < len(wires)
        _require(sound, f"the hop from {i} to {j} must cross listed wires, each once")
        hops[_typed(i, int), _typed(j, int)] = Hop(
            _typed(kind, str), tuple(wires[place] for place in places), _typed(direct, bool)
        )
    _require(hops.keys() >= set(itertools.permutations(numbers, 2)), "each pair needs a hop")
    _require(hops.keys() <= set(itertools.permutations([HOST, *numbers], 2)), "a hop leads nowhere")
    return Graph(devices, links, hops, capacities, nodes, rows("notes", str))


def _link_rate(rate: object) -> float:
    """A report may show a measured rate of zero."""
    return 0.0 if rate == 0 else checked_rate(rate, "a link's rate")


def _typed(value: Any, kind: type[_T]) -> _T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, not {value!r:.40}")
    return value


def _require(condition: bool, cause: str) -> None:
    if not condition:
        raise ValueError(cause)
