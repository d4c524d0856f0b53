"""Runs every check, in the order in which one would read them."""

from collections.abc import Iterator
from pathlib import Path

from peerlane._cli.doctor import board, cuda, host, kernels, links, network
from peerlane._cli.doctor.check import Check, failure
from peerlane._cli.doctor.pci import PciDevice
from peerlane._devices import system
from peerlane._devices.cuda import gpus
from peerlane._errors import PeerlaneError


def examine(root: Path = system.ROOT) -> Iterator[Check]:
    yield from host.versions(root)
    yield (settings := host.settings())
    yield from _guarded("memory", host.memory(root))
    yield from host.limits()
    if settings.ok:  # or all that follows would fail for the same reason
        yield from _guarded("queues", host.queues())
        yield from _guarded("cluster", network.cluster(root))
        yield from _guarded("devices", _devices(root))


def _devices(root: Path) -> Iterator[Check]:
    on_the_bus = [device for device in PciDevice.all(root) if device.is_nvidia_gpu]
    driver, found = cuda.find_gpus(len(on_the_bus), root)
    yield driver
    if not found:
        yield from _board({str(card): card for card in on_the_bus}, root)
        yield from (board.pcie(str(card), card, None) for card in on_the_bus)
        yield from links.between_hosts(len(system.numa_nodes()))
        return
    # All that asks the hardware comes before the probes, since a copy that hangs may wedge it.
    nvml, ports = cuda.ask_nvml(found)
    yield nvml
    cards = {gpu.id: PciDevice.at(gpus.backend_of(gpu).facts.bus_id, root) for gpu in found}
    yield from map(cuda.describe, found)
    yield from (board.pcie(gpu.id, cards[gpu.id], ports.get(gpu)) for gpu in found)
    yield from _board(cards, root)
    yield from links.of_gpus(found, ports)
    yield kernels.check(found)


def _board(cards: board.Cards, root: Path) -> Iterator[Check]:
    yield board.iommu(cards, root)
    yield board.acs(cards, root)
    yield from board.numa(cards, root)


def _guarded(name: str, checks: Iterator[Check]) -> Iterator[Check]:
    """Runs the checks. On a broken machine, the error that they raise is the finding."""
    try:
        yield from checks
    except (PeerlaneError, OSError, MemoryError) as error:
        yield failure(name, error, "check the limits above, and what the sandbox forbids")
