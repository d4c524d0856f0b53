"""The public names, which `peerlane` loads on first use."""

from peerlane._arrays.buffer import Chunks, P2PBuffer, wrap
from peerlane._arrays.handles import BufferHandle
from peerlane._buffers.factory import ConnectionStatistics, P2PBufferFactory, P2PConnection
from peerlane._buffers.options import P2PBufferOptions
from peerlane._channels.options import Backpressure, P2PMessageQueueOptions, QueueMode
from peerlane._coherence.history import AccessPattern
from peerlane._coherence.manager import P2PMemoryCoherenceManager
from peerlane._coherence.options import AccessKind, ConflictPolicy, SyncMode
from peerlane._coherence.placement import Placement
from peerlane._coherence.statistics import CoherenceStatistics
from peerlane._devices.device import Device, DeviceCapabilities
from peerlane._devices.registry import device, devices
from peerlane._errors import (
    ClosedError,
    ConflictError,
    DeviceError,
    OutOfMemoryError,
    PeerlaneError,
    PeerLostError,
    ShutDown,
    StaleHandleError,
    TopologyError,
    TransferCancelledError,
    TransferError,
    UnknownDeviceError,
    VersionGoneError,
)
from peerlane._fabric import Fabric, default_fabric
from peerlane._memory.pool import DeviceBufferPool, PoolStatistics
from peerlane._network.network import Network
from peerlane._planning.plan import Plan, Route, TransferKind
from peerlane._planning.planner import plan_broadcast, plan_transfer
from peerlane._queues.drop_in import Queue, get_context
from peerlane._queues.executor.executor import ProcessPoolExecutor
from peerlane._queues.factory import P2PMessageQueueFactory, QueueConnectionInfo, open_queue
from peerlane._queues.queue import P2PMessageQueue, QueueStatistics
from peerlane._queues.several import wait
from peerlane._queues.streams.receiver import ArrayStream
from peerlane._topology.detector import P2PCapabilityDetector, P2PConnectionCapability
from peerlane._topology.graph import Link, Topology
from peerlane._tracing import Trace
from peerlane._transfer.scheduler import P2PTransferScheduler
from peerlane._transfer.statistics import LinkStatistics, PairStatistics, TransferStatistics
from peerlane._transfer.strategy import Priority, TransferStrategy
from peerlane._transfer.transfer import Transfer
from peerlane._versions.publisher import Publisher, PublisherStatistics
from peerlane._versions.ranks import PublisherHandle
from peerlane._versions.roster import SubscriberInfo
from peerlane._versions.shards import Shard, Shards
from peerlane._versions.subscriber import Subscriber, SubscriberStatistics
from peerlane._versions.weights import Weights
from peerlane._weights import apublish, asubscribe, publish, subscribe

__all__ = [
    "AccessKind",
    "AccessPattern",
    "ArrayStream",
    "Backpressure",
    "BufferHandle",
    "Chunks",
    "ClosedError",
    "CoherenceStatistics",
    "ConflictError",
    "ConflictPolicy",
    "ConnectionStatistics",
    "Device",
    "DeviceBufferPool",
    "DeviceCapabilities",
    "DeviceError",
    "Fabric",
    "Link",
    "LinkStatistics",
    "Network",
    "OutOfMemoryError",
    "P2PBuffer",
    "P2PBufferFactory",
    "P2PBufferOptions",
    "P2PCapabilityDetector",
    "P2PConnection",
    "P2PConnectionCapability",
    "P2PMemoryCoherenceManager",
    "P2PMessageQueue",
    "P2PMessageQueueFactory",
    "P2PMessageQueueOptions",
    "P2PTransferScheduler",
    "PairStatistics",
    "PeerLostError",
    "PeerlaneError",
    "Placement",
    "Plan",
    "PoolStatistics",
    "Priority",
    "ProcessPoolExecutor",
    "Publisher",
    "PublisherHandle",
    "PublisherStatistics",
    "Queue",
    "QueueConnectionInfo",
    "QueueMode",
    "QueueStatistics",
    "Route",
    "Shard",
    "Shards",
    "ShutDown",
    "StaleHandleError",
    "Subscriber",
    "SubscriberInfo",
    "SubscriberStatistics",
    "SyncMode",
    "Topology",
    "TopologyError",
    "Trace",
    "Transfer",
    "TransferCancelledError",
    "TransferError",
    "TransferKind",
    "TransferStatistics",
    "TransferStrategy",
    "UnknownDeviceError",
    "VersionGoneError",
    "Weights",
    "apublish",
    "asubscribe",
    "default_fabric",
    "device",
    "devices",
    "get_context",
    "open_queue",
    "plan_broadcast",
    "plan_transfer",
    "publish",
    "subscribe",
    "wait",
    "wrap",
]
