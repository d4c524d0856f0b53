"""What sysfs says about a PCI device. Whatever it does not say is `None`."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path

from peerlane._devices import system

_BUS_ID = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_GENERATIONS = {2.5: 1, 5: 2, 8: 3, 16: 4, 32: 5, 64: 6}  # by GT/s
_WIDTHS = "1", "2", "4", "8", "12", "16", "32"  # a link that is down shows 0, 63 or 255

_EXTENDED_CAPABILITIES = 0x100
_ACS = 0x000D
_ACS_DETOURS = 0x04 | 0x08 | 0x20  # request redirect, completion redirect and egress control


@dataclass(frozen=True)
class PciDevice:
    folder: Path

    @classmethod
    def at(cls, bus_id: str, root: Path) -> "PciDevice":
        return cls((root / "sys/bus/pci/devices" / bus_id).resolve())

    @classmethod
    def all(cls, root: Path) -> list["PciDevice"]:
        return [cls(link.resolve()) for link in sorted(root.glob("sys/bus/pci/devices/*"))]

    def __str__(self) -> str:
        return self.folder.name

    @property
    def is_listed(self) -> bool:
        return self.folder.is_dir()

    @property
    def is_nvidia_gpu(self) -> bool:
        return self._text("vendor") == _NVIDIA and self._text("class").startswith(_DISPLAY_CLASS)

    @property
    def bridges(self) -> list["PciDevice"]:
        """Returns the bridges from the one that it is plugged into, up to the root port."""
        return [PciDevice(above) for above in self.folder.parents if _BUS_ID.fullmatch(above.name)]

    @property
    def lanes(self) -> int | None:
        return self._width("current_link_width")

    @property
    def most_lanes(self) -> int | None:
        return self._width("max_link_width")

    @property
    def generation(self) -> int | None:
        """The newest that it can speak. The current one drops whenever a GPU is idle."""
        rate = re.match(r"\d+(\.\d+)?", self._text("max_link_speed"))
        return _GENERATIONS.get(float(rate[0])) if rate else None

    @property
    def near_processors(self) -> set[int]:
        return system.number_set(self._text("local_cpulist"))

    @property
    def iommu(self) -> str | None:
        """One of `off`, `pass-through` and `translating`."""
        if not (self.folder / "iommu_group").exists():
            return "off" if self.is_listed else None
        modes = {"identity": "pass-through", "DMA": "translating", "DMA-FQ": "translating"}
        return modes.get(self._text("iommu_group/type"))

    @property
    def redirects(self) -> bool | None:
        """Whether ACS has this bridge send peer traffic up to the processor."""
        config = self._bytes("config")
        if len(config) < _EXTENDED_CAPABILITIES:  # without CAP_SYS_ADMIN, it ends after 64 bytes
            return None
        offset, seen = _EXTENDED_CAPABILITIES, set()
        while _EXTENDED_CAPABILITIES <= offset <= len(config) - 8 and offset not in seen:
            seen.add(offset)
            capability, link, _, control = struct.unpack_from("<4H", config, offset)
            if capability == _ACS:
                return bool(control & _ACS_DETOURS)
            offset = link >> 4 & ~3
        return False

    def _width(self, name: str) -> int | None:
        text = self._text(name)
        return int(text) if text in _WIDTHS else None

    def _text(self, name: str) -> str:
        return self._bytes(name).decode(errors="replace").strip()

    def _bytes(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes()
        except OSError:  # any error can come from a device that is asleep or has left the bus
            return b""
