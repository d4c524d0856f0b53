"""`Topology`: a machine's wiring, and the ways to detect, read and save one."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace

from peerlane._topology.model import HOST as HOST
from peerlane._topology.model import Graph
from peerlane._topology.model import Hop as Hop
from peerlane._topology.model import Link as Link
from peerlane._topology.model import Wire as Wire


class Topology(Graph):
    """A topology describes a machine's GPUs, the links between them and the rate of each.

    Get one from `detect`, `load`, `parse` or `fabric.topology`, and pass it to `plan_transfer`,
    `plan_broadcast` or `Fabric.rehearse`. It is a graph of GPUs, NVSwitches, PCIe switches, CPUs
    and NICs, so a bottleneck that several copies share counts once. A topology never changes.

    Example:
        ```python
        import peerlane as pl

        report = '''
                GPU0  GPU1
        GPU0     X    NV12
        GPU1    NV12   X
        '''
        topology = pl.Topology.parse(report, gpu="a100")
        assert topology.link(0, 1).kind == "NV12"
        assert topology.rate(0, 1) == 300
        ```
    """

    # Few programs need the modules that make and store topologies, so they load late.

    @classmethod
    def detect(
        cls,
        *,
        gpu: str | None = None,
        nvlink_gb_per_s: float | None = None,
        pcie_gb_per_s: float | None = None,
    ) -> Topology:
        """Returns the topology of the GPUs that this process can see, without initializing them.

        On a machine without GPUs, it describes the host devices. `gpu`, `nvlink_gb_per_s` and
        `pcie_gb_per_s` are as for `parse`.
        """
        from peerlane._topology import live, wiring

        return topology_of(live.detect(wiring.Overrides(gpu, nvlink_gb_per_s, pcie_gb_per_s)))

    @classmethod
    def parse(
        cls,
        text: str | bytes,
        *,
        gpu: str | None = None,
        nvlink_gb_per_s: float | None = None,
        pcie_gb_per_s: float | None = None,
    ) -> Topology:
        """Reads a topology from the output of a tool, or from the JSON that `save` writes.

        It recognizes `nvidia-smi topo -m` and `-p2p`, `rocm-smi --showtopo`, `amd-smi topology`,
        `p2pBandwidthLatencyTest`, `nvbandwidth`, and NCCL's and RCCL's XML. The text may hold
        several of these for one machine, also inside a longer log. Rates that a report has measured
        take precedence over the three keywords.

        Args:
            text: The report.
            gpu: The model of the GPUs, such as `"h100"`, which determines the rates of the links.
                By default it is inferred from the report.
            nvlink_gb_per_s: The one-way rate of one NVLink, instead of the model's.
            pcie_gb_per_s: The one-way rate of a GPU's PCIe link, instead of the model's.

        Returns:
            The topology. Its `notes` say what had to be assumed.

        Raises:
            TopologyError: The text is not recognized, is truncated, contradicts itself, or exceeds
                16 MB or 1,024 GPUs. It is also raised if a keyword is given with saved JSON.
            ValueError: `gpu` is not a known model, or a rate is out of range.
        """
        from peerlane._topology import sources, wiring

        overrides = wiring.Overrides(gpu, nvlink_gb_per_s, pcie_gb_per_s)
        return topology_of(sources.understand([(text, "the text")], overrides))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *more: str | os.PathLike[str],
        gpu: str | None = None,
        nvlink_gb_per_s: float | None = None,
        pcie_gb_per_s: float | None = None,
    ) -> Topology:
        """Reads a topology from one or more files about the same machine.

        The formats and the keywords are those of `parse`.

        Args:
            path: A file with a report, or with the JSON that `save` writes. `"-"` is standard
                input.
            *more: Further reports to merge with the first, such as measured rates.

        Raises:
            TopologyError: A file cannot be read, or its content is refused as by `parse`.
        """
        from peerlane._topology import sources, wiring

        overrides = wiring.Overrides(gpu, nvlink_gb_per_s, pcie_gb_per_s)
        return topology_of(sources.understand(list(map(sources.fetch, (path, *more))), overrides))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the topology to a file as JSON, which `load` reads back.

        Raises:
            OSError: The file cannot be written.
            TopologyError: The JSON would exceed the 16 MB that `load` accepts.
        """
        from peerlane._topology import sources

        sources.store(self, path)

    def measured(self, rates: Mapping[tuple[int, int], float]) -> Topology:
        """Returns a copy of the topology in which measured rates replace the inferred ones.

        Args:
            rates: The one-way GB/s for pairs `(source, target)` of device numbers, such as
                `{(0, 1): 48.5}`. The number -1 stands for host memory.

        Raises:
            ValueError: A pair names the same device twice, or a rate is out of range.
            IndexError: There is no device with such a number.
        """
        from peerlane._topology.measurements import calibrated, checked_rate

        checked, links = {}, dict(self._links)
        for ends, rate in rates.items():
            i, j = (HOST if end == HOST else self.number(end) for end in ends)
            if i == j:
                raise ValueError(f"a rate is measured between two different devices, not {ends}")
            checked[i, j] = checked_rate(rate, f"the rate from {i} to {j}")
            if HOST not in (i, j):
                links[i, j] = replace(links[i, j], gb_per_s=checked[i, j])
        return topology_of(calibrated(self, checked, links))


def topology_of(graph: Graph) -> Topology:
    topology = Topology.__new__(Topology)
    vars(topology).update(vars(graph))
    return topology
