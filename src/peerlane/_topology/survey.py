"""What reports, or a look at this machine, say about its wiring. Nothing here is inferred."""

from dataclasses import dataclass, field

Pair = tuple[int, int]
"""From one GPU to another, by their numbers as printed."""


@dataclass
class Survey:
    """Whatever a source does not say is absent, or `None`."""

    gpus: list[int] = field(default_factory=list)
    """Their numbers as printed, in ascending order."""
    kinds: dict[Pair, str] = field(default_factory=dict)
    """The connection as printed (`NV2`, `PIX`, `SOC`, `XGMI`, `PCIE`), or as a tree implies it."""
    distances: dict[Pair, int] = field(default_factory=dict)
    """How many links lie between two of AMD's GPUs. Its tools print `XGMI` for any number."""
    p2p: dict[Pair, bool] = field(default_factory=dict)
    p2p_cells: dict[Pair, str] = field(default_factory=dict)
    """As `nvidia-smi topo -p2p` has printed them: `OK`, `CNS` and so on."""
    rates: dict[Pair, float] = field(default_factory=dict)
    """Measured GB/s, one way, with peer access enabled."""
    staged_rates: dict[Pair, float] = field(default_factory=dict)
    """The same with it disabled."""
    upload_rates: dict[int, float] = field(default_factory=dict)
    """Measured GB/s from host memory."""
    download_rates: dict[int, float] = field(default_factory=dict)
    pcie_paths: dict[Pair, str] = field(default_factory=dict)
    """`PIX` to `SYS`, also for pairs that an NVLink joins."""
    pcie_rates: dict[int, float] = field(default_factory=dict)
    """GB/s of a GPU's own PCIe link, from its stated speed and width."""
    sockets: dict[int, str] = field(default_factory=dict)
    """GPUs with the same text, such as a NUMA node or a CPU affinity, share a processor."""
    nics: dict[str, dict[int, str]] = field(default_factory=dict)
    """For each NIC by name, its connection to each GPU."""
    switched: bool | None = None
    """Whether the NVLinks are said to end at NVSwitches."""
    model: str | None = None
    """A GPU's name as printed, or its capability or architecture: `sm_70`, `gfx942`."""
    notes: list[str] = field(default_factory=list)
    """What was set aside, and why."""
    implied: set[Pair] = field(default_factory=set)
    """Pairs whose kind is a PCIe path worked out from a tree. A printed path takes its place."""
    silent_on_links: bool = False
    """Whether NVLinks may join implied pairs all the same, as the tree does not tell."""
