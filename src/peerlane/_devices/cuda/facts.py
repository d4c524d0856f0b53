"""What the driver and NVML say about GPUs and their links. None of it needs a context."""

import contextlib
import importlib
import os
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from peerlane._devices.cuda import driver

_MOST_NVLINKS = 36
_NVSWITCH = 2
_UNSEEN_DOMAIN = "fffffff"  # of a switch that is outside this machine or virtual machine
_C2C_LINKS, _C2C_MB_PER_S = 170, 172  # fields of NVML
_PCIE_PATHS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}


@dataclass(frozen=True)
class GpuFacts:
    index: int
    uuid: str
    name: str
    bus_id: str
    """As sysfs spells it."""
    memory_bytes: int
    copy_engines: int
    page_size: int
    """Of its virtual memory; 0 if it has none."""
    shareable: bool
    takes_batches: bool
    takes_rdma: bool
    """Whether its virtual memory can be opened to network cards."""
    peers: int
    """A bit for each GPU whose memory the driver says that this one can reach."""

    def reaches(self, other: "GpuFacts") -> bool:
        return bool(self.peers & (1 << other.index))


@dataclass(frozen=True)
class Ports:
    """How one GPU is plugged in. What NVML does not tell is 0, or absent."""

    nvlink_ends: list[str | None]
    """The bus id at the other end of each live NVLink, or `None` for a switch."""
    pcie_version: int
    pcie_lanes: int
    most_pcie_lanes: int
    pcie_paths: dict[int, str]
    """`PIX` to `SYS`, for each other GPU by its index."""
    c2c_gb_per_s: float = 0
    """Beside a Grace processor, copies to the host take NVLink-C2C, and PCIe is a stub."""

    def kind_to(self, other: GpuFacts, theirs: "Ports") -> str | None:
        """The link to another GPU, as `nvidia-smi topo -m` writes it."""
        switched = min(self.nvlink_ends.count(None), theirs.nvlink_ends.count(None))
        count = switched + self.nvlink_ends.count(other.bus_id)
        return f"NV{count}" if count else self.pcie_paths.get(other.index)


def device_list() -> list[GpuFacts]:
    """The visible GPUs. It initializes CUDA, after which a forked child cannot use it."""
    try:
        driver.call("cuInit", 0)
    except driver.DriverError as error:
        if error.code != driver.NO_DEVICE:
            raise
        return []
    count = driver.call("cuDeviceGetCount")
    return [_facts(index, count) for index in range(count)]


def uuid_of(index: int) -> str:
    """A MIG instance's own. In the bindings for CUDA 12, the plain name gives its card's."""
    name = (
        "cuDeviceGetUuid_v2" if hasattr(driver.api(), "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    )
    return f"GPU-{uuid.UUID(bytes=driver.call(name, index).bytes)}"


def allocation_properties(index: int, shareable: bool, takes_rdma: bool) -> Any:
    api = driver.api()
    properties = api.CUmemAllocationProp()
    properties.type = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = index
    properties.allocFlags.gpuDirectRDMACapable = takes_rdma
    if shareable:
        properties.requestedHandleTypes = as_descriptor()
    return properties


def as_descriptor() -> Any:
    return driver.api().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _facts(index: int, count: int) -> GpuFacts:
    api = driver.api()

    def attribute(name: str) -> int:
        key = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(driver.call("cuDeviceGetAttribute", key, index))

    def text(call: str) -> str:
        return bytes(driver.call(call, 256, index)).partition(b"\0")[0].decode(errors="replace")

    # WSL 2 offers it too, and then cannot grant access to such memory.
    on_wsl = "microsoft" in os.uname().release.lower()
    takes_rdma = bool(attribute("GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED")) and not on_wsl
    shareable, page_size = False, 0
    if attribute("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED"):
        shareable = bool(attribute("HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED"))
        page_size = driver.call(
            "cuMemGetAllocationGranularity",
            allocation_properties(index, shareable, takes_rdma),
            api.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM,
        )
    others = [other for other in range(count) if other != index]
    return GpuFacts(
        index=index,
        uuid=uuid_of(index),
        name=text("cuDeviceGetName"),
        bus_id=_sysfs_bus_id(text("cuDeviceGetPCIBusId")),
        memory_bytes=driver.call("cuDeviceTotalMem", index),
        copy_engines=attribute("ASYNC_ENGINE_COUNT"),
        page_size=page_size,
        shareable=shareable,
        # Without this, as under WSL 2, a batch that touches registered memory ruins the context.
        takes_batches=bool(attribute("CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM")),
        takes_rdma=takes_rdma,
        peers=sum(driver.call("cuDeviceCanAccessPeer", index, other) << other for other in others),
    )


def link_kind(source: GpuFacts | None, target: GpuFacts | None) -> str:
    """Returns a link's kind as `nvidia-smi topo -m` writes it. An end of None is the host."""
    if source == target:
        return "device memory"
    with _nvml() as nvml:
        if nvml is not None:
            here, *there = [
                nvml.nvmlDeviceGetHandleByPciBusId(gpu.bus_id) for gpu in (source, target) if gpu
            ]
            if source is None or target is None:
                if _c2c_rate(nvml, here):
                    return "C2C"
                generation = nvml.nvmlDeviceGetMaxPcieLinkGeneration(here)
                return f"PCIe {generation} x{nvml.nvmlDeviceGetCurrPcieLinkWidth(here)}"
            if count := sum(end in (None, target.bus_id) for end in _nvlink_ends(nvml, here)):
                return f"NV{count}"
            return _PCIE_PATHS.get(nvml.nvmlDeviceGetTopologyCommonAncestor(here, *there), "SYS")
    return "unknown"


def driver_release() -> str | None:
    """Such as `580.65.06`, or `None` where NVML is absent."""
    with _nvml() as nvml:
        if nvml is not None:
            return str(nvml.nvmlSystemGetDriverVersion())
    return None


def ports(gpus: Sequence[GpuFacts]) -> list[Ports] | None:
    """Returns each GPU's ports, or None where NVML is absent or does not know the GPUs."""
    with _nvml() as nvml:
        if nvml is not None:
            handles = {gpu.index: nvml.nvmlDeviceGetHandleByPciBusId(gpu.bus_id) for gpu in gpus}
            return [_ports(nvml, gpu.index, handles) for gpu in gpus]
    return None


def _ports(nvml: Any, index: int, handles: dict[int, object]) -> Ports:
    here, version, lanes, most_lanes, paths = handles[index], 0, 0, 0, {}
    # Virtual machines refuse some of these questions, and answer the rest.
    with contextlib.suppress(nvml.NVMLError):
        version = nvml.nvmlDeviceGetMaxPcieLinkGeneration(here)  # the current one drops when idle
        lanes = nvml.nvmlDeviceGetCurrPcieLinkWidth(here)
        most_lanes = nvml.nvmlDeviceGetMaxPcieLinkWidth(here)
    for other, there in handles.items():
        with contextlib.suppress(nvml.NVMLError):
            if other != index:
                ancestor = nvml.nvmlDeviceGetTopologyCommonAncestor(here, there)
                paths[other] = _PCIE_PATHS.get(ancestor, "SYS")
    ends = list(_nvlink_ends(nvml, here))
    return Ports(ends, version, lanes, most_lanes, paths, _c2c_rate(nvml, here))


def _c2c_rate(nvml: Any, gpu: object) -> float:
    with contextlib.suppress(nvml.NVMLError):
        links, speed = nvml.nvmlDeviceGetFieldValues(gpu, [_C2C_LINKS, _C2C_MB_PER_S])
        if not (links.nvmlReturn or speed.nvmlReturn):
            return float(links.value.uiVal * speed.value.uiVal / 1000)
    return 0


def _nvlink_ends(nvml: Any, gpu: object) -> Iterator[str | None]:
    """The bus id at the other end of each live NVLink, or `None` for a switch."""
    for link in range(_MOST_NVLINKS):
        with contextlib.suppress(nvml.NVMLError):
            if nvml.nvmlDeviceGetNvLinkState(gpu, link):
                yield _nvlink_end(nvml, gpu, link)


def _nvlink_end(nvml: Any, gpu: object, link: int) -> str | None:
    with contextlib.suppress(nvml.NVMLError):
        if nvml.nvmlDeviceGetNvLinkRemoteDeviceType(gpu, link) == _NVSWITCH:
            return None
    bus_id = _sysfs_bus_id(nvml.nvmlDeviceGetNvLinkRemotePciInfo(gpu, link).busId)
    return None if bus_id.startswith(_UNSEEN_DOMAIN) else bus_id


@contextlib.contextmanager
def _nvml() -> Iterator[Any]:
    """NVML only names links, so where it is absent or fails, the block just ends."""
    try:
        nvml = importlib.import_module("pynvml")
        nvml.nvmlInit()
    except Exception:
        yield None
        return
    with contextlib.suppress(nvml.NVMLError):
        try:
            yield nvml
        finally:
            nvml.nvmlShutdown()


def _sysfs_bus_id(bus_id: str) -> str:
    domain, _, rest = bus_id.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"
