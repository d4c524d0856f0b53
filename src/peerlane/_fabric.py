"""`Fabric`: every component, wired together."""

import logging
from collections.abc import Iterable

from peerlane._buffers.factory import P2PBufferFactory
from peerlane._component import Component
from peerlane._devices import registry
from peerlane._devices.device import Device
from peerlane._devices.registry import DeviceLike
from peerlane._memory.buffer import P2PBuffer, open_shared, share
from peerlane._memory.handles import BufferHandle
from peerlane._memory.pool import DeviceBufferPool
from peerlane._queues.factory import P2PMessageQueueFactory
from peerlane._topology.detector import P2PCapabilityDetector
from peerlane._transfer.scheduler import P2PTransferScheduler


class Fabric(Component):
    """The components for a set of devices: by default every GPU, or else `cpu:0` and `cpu:1`.

    Any device serves in every fabric, listed or not, and no GPU is touched until it is used.
    `memory_limit` is bytes for each device.
    """

    devices: list[Device]
    detector: P2PCapabilityDetector
    scheduler: P2PTransferScheduler
    buffers: P2PBufferFactory
    queues: P2PMessageQueueFactory

    def __init__(
        self,
        devices: Iterable[DeviceLike] | None = None,
        *,
        memory_limit: int | None = None,
        logger: logging.Logger | None = None,
    ) -> None:
        super().__init__(logger, "fabric")
        self.devices = registry.select(devices)
        self.detector = self._own(P2PCapabilityDetector(logger=logger))
        self.scheduler = self._own(P2PTransferScheduler(self.detector, logger=logger))
        self.buffers = self._own(
            P2PBufferFactory(
                self.detector, scheduler=self.scheduler, memory_limit=memory_limit, logger=logger
            )
        )
        self.queues = self._own(
            P2PMessageQueueFactory(self.detector, buffers=self.buffers, logger=logger)
        )
        for device in self.devices:
            self.pool(device)

    def __repr__(self) -> str:
        state = ", closed" if self._closed else ""
        return f"<Fabric of {', '.join(map(str, self.devices))}{state}>"

    def pool(self, device: DeviceLike) -> DeviceBufferPool:
        self._check_open()
        return self.buffers.pool(device)

    def share(self, buffer: P2PBuffer) -> BufferHandle:
        """A small, picklable handle, which opens for as long as this process holds the buffer."""
        self._check_open()
        return share(buffer)

    def open(self, handle: BufferHandle) -> P2PBuffer:
        """The same memory as the shared buffer. It stays valid whatever its owner does."""
        self._check_open()
        return open_shared(handle)
