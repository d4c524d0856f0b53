"""A pool for each device, made on first need."""

import logging

from peerlane._devices.device import Device
from peerlane._memory.pool import DeviceBufferPool
from peerlane._runtime.component import Component


class Pools(Component):
    def __init__(self, limit: int | None, logger: logging.Logger | None) -> None:
        super().__init__(logger, "memory")
        self._limit = limit
        self._pools: dict[str, DeviceBufferPool] = {}

    def on(self, device: Device) -> DeviceBufferPool:
        with self._lock:
            self._check_open()
            if device.id not in self._pools:
                pool = DeviceBufferPool(device, limit=self._limit, logger=self._given_logger)
                self._pools[device.id] = self._own(pool)
            return self._pools[device.id]

    def all(self) -> list[DeviceBufferPool]:
        return list(self._pools.values())
