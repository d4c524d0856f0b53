"""The link rates of each generation of GPU, and how to tell one from a name or from its wiring."""

import re
from dataclasses import dataclass

PCIE_LANE = {1: 0.25, 2: 0.5, 3: 0.984375, 4: 1.96875, 5: 3.9375, 6: 7.5625}
"""GB/s in one direction, for each version of PCIe."""


@dataclass(frozen=True)
class Generation:
    title: str
    names: str
    """A pattern for its products, its architecture and its compute capability."""
    link_gb_per_s: float
    """Of one NVLink or XGMI link, in one direction."""
    pcie: int
    links: int
    """The most NVLinks or XGMI links that one of its GPUs has."""

    @property
    def pcie_gb_per_s(self) -> float:
        return 16 * PCIE_LANE[self.pcie]


# The first match counts, so a product comes before the family whose number it shares.
GENERATIONS = {
    "k80": Generation("K80", r"k[248]0\w?|m[46]0|kepler|maxwell|sm_[35]\d", 20.0, 3, 0),
    "p100": Generation("P100", r"g?p100|p40?|gtx ?10\d0|titan xp?|pascal|sm_6\d", 20.0, 3, 4),
    "v100": Generation("V100", r"g?v100s?|titan v|volta|sm_70", 25.0, 3, 6),
    "t4": Generation("Turing", r"t4|(rtx ?)?20[678]0|(titan|quadro) rtx|turing|sm_75", 25.0, 3, 2),
    "a100": Generation("A100", r"a[18]00|a30|ampere|sm_80", 25.0, 4, 12),
    "rtx3090": Generation(
        "RTX 3090", r"(rtx ?)?(30[5-9]0|a[456]\d00)|a[14]0g?|sm_86", 14.0625, 4, 4
    ),
    "rtx4090": Generation("Ada", r"(rtx ?)?40[6-9]0|l4|l[24]0s?|ada|sm_89", 25.0, 4, 0),
    "h100": Generation("H100", r"g?h[128]00|h20|hopper|sm_90", 25.0, 5, 18),
    "rtx5090": Generation("RTX 5090", r"(rtx ?)?50[6-9]0|rtx pro|sm_12\d", 50.0, 5, 0),
    "b200": Generation("B200", r"g?b[123]00|blackwell|sm_1[01]\d", 50.0, 5, 18),
    "mi100": Generation("MI100", r"mi([56]0|100)|gfx90[68]", 46.0, 4, 3),
    "mi250": Generation("MI200", r"mi2[015]0x?|gfx90a", 50.0, 4, 8),
    "mi350": Generation("MI350", r"mi35\dx?|gfx950", 76.8, 5, 7),
    "mi300": Generation("MI300", r"mi3\d\d[ax]?|gfx94\d", 64.0, 5, 7),
}

_UNKNOWN = Generation("unknown", "", 25.0, 4, 18)
_BY_NVLINKS = {8: "a100", 12: "a100", 18: "h100"}


def named(name: str) -> Generation | None:
    """Finds a generation by a name such as `h100`, `Tesla V100-SXM2-16GB` or `sm_80`."""
    for generation in GENERATIONS.values():
        if re.search(rf"(?<![a-z0-9])({generation.names})(?![a-z0-9])", name.lower()):
            return generation
    return None


def inferred(nvlinks: int, widest: int, kinds: set[str]) -> tuple[Generation, str]:
    """The likeliest one and why, from the most NVLinks that a GPU has and that a pair has."""
    if "XGMI" in kinds:
        return GENERATIONS["mi250"], "XGMI links suggest MI200, whose successors are faster"
    if not nvlinks:
        if "SOC" in kinds:
            return GENERATIONS["p100"], "only drivers from the time of PCIe 3 print SOC"
        return _UNKNOWN, "nothing tells the GPUs' generation"
    if nvlinks == 4 and widest in (1, 4):  # a cube mesh, or one bridge
        generation = GENERATIONS["p100" if widest == 1 else "rtx3090"]
    elif nvlinks <= 6:
        generation = GENERATIONS["v100"]
    elif nvlinks in _BY_NVLINKS:
        generation = GENERATIONS[_BY_NVLINKS[nvlinks]]
    else:
        return _UNKNOWN, f"no known GPU has {nvlinks} NVLinks"
    why = f"{nvlinks} NVLink{'s' * (nvlinks > 1)} a GPU suggest {generation.title}"
    return generation, why + " or B200, and the first is the slower" * (widest == 18)
