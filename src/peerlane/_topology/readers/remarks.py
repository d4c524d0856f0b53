"""Single lines around the matrices that name a GPU's model, its NUMA node or its peers."""

import re

from peerlane._topology import generations
from peerlane._topology.readers.text import Text
from peerlane._topology.survey import Survey

_NAME = r"(?:NVIDIA|Tesla|GeForce|Quadro|TITAN|AMD|Instinct|gfx|[ABHV]\d00)[\w /-]{0,60}?"
# As the two benchmarks, `nvidia-smi` and its `-L`, `rocm-smi`, `collect_env` and SGLang list GPUs.
_MODEL = re.compile(
    r"(?:Device:? {1,4}| GPU|^ {0,8}+(?=\d.{0,80} (?:On|Off) ))"
    r"(\d{1,6}(?: ?,\d{1,6}){0,1024}+)[: ]{1,4}"
    r"(?:[: ]{0,40}+(?:Card [Ss]eries|GFX Version): {1,40}+)?"
    rf"({_NAME}) {{0,200}}+(?:pciBusID|\(|\b(?:On|Off) |$)",
    re.MULTILINE,
)
# As `amd-smi static`, and `collect_env` on ROCm, name them without their numbers.
_ANY_MODEL = re.compile(
    rf"(?:MARKET_NAME|models and configuration): {{1,8}}+({_NAME}) {{0,200}}+(?:\(|$)", re.MULTILINE
)
_NUMA_NODE = re.compile(r" GPU(\d{1,6}) [ :]*+\(Topology\) +Numa +Node: +(\d{1,6})\b")
_ACCESS = re.compile(r"Device=(\d{1,6}) +CAN(NOT)? +Access +Peer +Device=(\d{1,6})\b")


def add(text: Text, survey: Survey) -> None:
    """Fills in what the matrices have left open."""
    models = [
        (int(n), name) for listed, name in _MODEL.findall(text.body) for n in listed.split(",")
    ]
    nodes = {int(gpu): node for gpu, node in _NUMA_NODE.findall(text.body)}
    access = {(int(a), int(b)): not denied for a, denied, b in _ACCESS.findall(text.body)}

    gpus = set(survey.gpus)
    if absent := sorted({gpu for gpu, _ in models}.union(nodes, *access) - gpus):
        survey.notes.append(f"lines about GPU{absent[0]} are set aside, as no matrix has it")
    names = [name for gpu, name in models if gpu in gpus] + _ANY_MODEL.findall(text.body)
    _choose_model(list(dict.fromkeys(" ".join(name.split()) for name in names)), survey)
    if not survey.sockets and gpus <= set(nodes):
        survey.sockets = {gpu: nodes[gpu] for gpu in survey.gpus}
    for (a, b), able in access.items():
        if a != b and {a, b} <= gpus:
            survey.p2p.setdefault((a, b), able)


def _choose_model(names: list[str], survey: Survey) -> None:
    known = {name: found for name in names if (found := generations.named(name))}
    if len(names) == 1:
        survey.model = names[0] if known else survey.model or names[0]
    elif len(set(known.values())) == 1 and len(known) == len(names):
        survey.model = names[0]
    elif known and not any(kind.startswith(("NV", "XGMI")) for kind in survey.kinds.values()):
        survey.model = min(known, key=lambda name: known[name].pcie)
        survey.notes.append(f"the GPUs' models differ, and all are taken as {survey.model}")
    elif names:  # the links tell more, as the slowest model may be one that has none
        survey.notes.append(f"the GPUs' names are set aside, as they are of {len(names)} models")
