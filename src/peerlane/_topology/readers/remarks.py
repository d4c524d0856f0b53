"""Single lines around the matrices that name a GPU's model, its NUMA node or its peers."""

import re

from peerlane._topology.readers.text import Text
from peerlane._topology.survey import Survey

# As the two benchmarks, `nvidia-smi -L` and `collect_env` list GPUs.
_MODEL = re.compile(
    r"(?:Device:? {1,4}| GPU)(\d{1,6})[: ]{1,4}"
    r"((?:NVIDIA|Tesla|GeForce|Quadro|TITAN|AMD|[ABHV]\d00)[\w -]{0,60}?)"
    r" {0,200}+(?:pciBusID|\(|$)",
    re.MULTILINE,
)
_NUMA_NODE = re.compile(r" GPU(\d{1,6}) [ :]*+\(Topology\) +Numa +Node: +(\d{1,6})\b")
_ACCESS = re.compile(r"Device=(\d{1,6}) +CAN(NOT)? +Access +Peer +Device=(\d{1,6})\b")


def add(text: Text, survey: Survey) -> None:
    """Fills in what the matrices have left open."""
    models = {int(gpu): " ".join(name.split()) for gpu, name in _MODEL.findall(text.body)}
    nodes = {int(gpu): node for gpu, node in _NUMA_NODE.findall(text.body)}
    access = {(int(a), int(b)): not denied for a, denied, b in _ACCESS.findall(text.body)}

    gpus = set(survey.gpus)
    if absent := sorted(set(models).union(nodes, *access) - gpus):
        survey.notes.append(f"lines about GPU{absent[0]} are set aside, as no matrix has it")
    names = {name for gpu, name in models.items() if gpu in gpus}
    if len(names) == 1:
        survey.model = names.pop()
    elif names:
        survey.notes.append(f"the GPUs' names are set aside, as they are of {len(names)} models")
    if not survey.sockets and gpus <= set(nodes):
        survey.sockets = {gpu: nodes[gpu] for gpu in survey.gpus}
    for (a, b), able in access.items():
        if a != b and {a, b} <= gpus:
            survey.p2p.setdefault((a, b), able)
