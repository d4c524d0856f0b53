"""The C++ core. It trusts its arguments: the Python layers check them."""

import enum
from collections.abc import Callable, Sequence
from mmap import mmap
from typing import Any, ClassVar, Literal, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from peerlane._devices.device import Arena, Device
from peerlane._memory.store import Store
from peerlane._planning.plan import Plan
from peerlane._transfer.routes import PlannedRoute

_Result = TypeVar("_Result")

# Views

class View:
    """An array in a device's memory. It never changes, and keeps `owner` alive."""

    @property
    def owner(self) -> object: ...
    @property
    def device(self) -> Device: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def address(self) -> int: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def size(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def writable(self) -> bool: ...
    @property
    def managed(self) -> bool:
        """Whether its owner tells the hazard tracker when the memory is freed."""
    @property
    def contiguous(self) -> bool: ...
    @property
    def run(self) -> int:
        """The bytes that are adjacent both in its order and in memory."""
    @property
    def fd(self) -> int:
        """The descriptor of the file behind it, or -1."""
    @property
    def hull(self) -> tuple[int, int]:
        """Its lowest address, and the one after its highest."""
    def near(self, other: View, /) -> bool:
        """Whether the two hulls overlap."""
    def derive(
        self, dtype: np.dtype[Any], offset: int, shape: Sequence[int], strides: Sequence[int], /
    ) -> View: ...
    def owned_by(self, owner: object) -> View: ...
    def to_dlpack(self, owner: object, type_code: int, device: tuple[int, int], /) -> Any: ...

def make_view(
    owner: object,
    device: Device,
    dtype: np.dtype[Any],
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    writable: bool,
    fd: int,
    /,
) -> View: ...
def from_numpy(array: NDArray[Any], device: Device, dtype: np.dtype[Any], /) -> View: ...
def unpack_dlpack(
    capsule: object, /
) -> tuple[object, tuple[int, int, int], int, list[int], list[int], bool]:
    """Its owner, type, address, shape, strides in elements, and whether it is writable."""

class Untracked:
    """The garbage collector does not see its instances, so they must stay out of cycles."""

class BufferExporter(Untracked):
    """Answers the buffer protocol with the subclass's `_buffer_exporter(with_format)`."""

    def __buffer__(self, flags: int, /) -> memoryview: ...

# Pools

class FreeList:
    @property
    def bytes(self) -> int: ...
    def add(self, address: int, size: int, /) -> None: ...
    def take(self, size: int, alignment: int, /) -> int | None: ...
    def remove(self, address: int, size: int, /) -> bool:
        """False, and nothing changes, unless all of it is free."""
    def take_up_to(self, most: int, unit: int, /) -> tuple[int, int] | None:
        """The address and size of whole units from the smallest range that has one."""

class Counters:
    """What a pool's heaps have in common."""

    closed: bool
    allocated_bytes: int
    peak_bytes: int
    allocations: int
    deallocations: int
    hits: int
    def __init__(self, limit: int, /) -> None: ...

class Heap:
    """Hands out blocks. One that cannot go straight back to `free` goes to `store.release`."""

    def __init__(
        self,
        counters: Counters,
        free: FreeList,
        device: Device,
        dtype: np.dtype[Any],
        store: Store,
        alignment: int,
        streams_reach: bool,
        splits_freely: bool,
        /,
    ) -> None: ...
    def take(self, nbytes: object) -> View | None:
        """None unless `nbytes` is a valid size that the free list can serve."""
    def adopt(self, address: int, size: int, nbytes: int, pooled: bool, /) -> View: ...

def lend(owner: object, loan: int, /) -> None:
    """Raises the loan of a view's owner to `loan`, if that is a block."""

def mark_shared(owner: object, /) -> tuple[Store, int, int] | None:
    """For a block: has its release go to its store, and gives that, its address and its size."""

def export_state_of(owner: object, /) -> int: ...
def next_block_serial() -> int: ...
def intercept_blocks_below(serial: int, /) -> None:
    """Blocks with a lower number go to their heap's store."""

# GPUs

def load_driver(
    find: Callable[[str, int], int], error_for_code: Callable[[int], Exception], /
) -> None: ...
def open_gpu(context: int, takes_batches: bool, /) -> Gpu: ...
def copy_now(
    source_gpu: Gpu | None,
    target_gpu: Gpu | None,
    target: int,
    source: View,
    offset: int,
    size: int,
) -> None:
    """Copies to an address, outside the engine and its order. One end may be None, the host."""

def copy_view_now(
    source_gpu: Gpu | None,
    target_gpu: Gpu | None,
    target: View,
    source: View,
    kernel: Kernel | None,
) -> None:
    """Copies all of `source` as `copy_now` does, to any layout, and with a kernel if given one."""

class Tables:
    """The pinned memory in which the kernel that copies runs reads its tables."""

    def __init__(self, memory: View, /) -> None: ...

class Kernel:
    """A loaded kernel. The one that copies runs needs `tables`, and the strided one has none."""

    MOST_AXES: ClassVar[int]
    """A strided array must have fewer."""
    def __init__(self, function: int, most_blocks: int, tables: Tables | None) -> None: ...

class Gpu:
    def can_address(self, arrays: Sequence[View], /) -> bool:
        """Whether its kernels can use these arrays of the host or a peer. None may be empty."""
    def run(self, call: Callable[..., _Result], /, *arguments: object) -> _Result:
        """Calls it with this GPU's context current."""
    def locate(self, address: int, /) -> tuple[int, int, int]:
        """The driver's memory type, the GPU's index and the start of the allocation; or zeros."""
    def stream(self, handle: int, /) -> Stream: ...
    def new_stream(self) -> Stream: ...
    def mark_all_streams(self) -> Fence | None:
        """`None` before CUDA 12.5."""

class Fence:
    def has_passed(self) -> bool: ...

class Stream:
    handle: int
    gpu: Gpu
    identity: int
    def is_capturing(self) -> bool: ...
    def mark(self) -> Fence | None:
        """A fence behind its work so far, unless it has none."""
    def wait_for(self, fence: Fence, /) -> None: ...
    def follow(self, job: Job, /) -> bool:
        """Makes it wait for the job. False if it cannot yet: try again when the job has changed."""

# Routes

class Meter:
    bytes: int
    busy_seconds: float
    peak_rate: float
    track: int
    def snapshot(self) -> Self: ...

class Connection:
    transfers: int
    bytes: int
    def __init__(self, source: str, target: str, /) -> None: ...
    def snapshot(self) -> Self: ...

class Staging:
    def __init__(self, memory: View, slot_size: int, /) -> None: ...

class Wire:
    def __init__(self, bytes_per_second: float, /) -> None: ...
    def set_rate(self, bytes_per_second: float, /) -> None: ...

class NetworkQueue:
    """`native/engine/network_queue.hpp` describes it."""

    def __init__(self, wake_fd: int, /) -> None: ...
    def close(self) -> None: ...

WINDOW_BITS: int

class Transport:
    """`native/network/transport.hpp` describes it. A region is five values, as `Region` has."""

    def close(self) -> None: ...
    def register_memory(
        self, view: View, on_gpu: bool, is_staging: bool, /
    ) -> tuple[int, int, int, bool, bytes]: ...
    def deregister_memory(self, key: int, is_in_doubt: bool, /) -> None: ...
    def is_registered(self, key: int, /) -> bool: ...
    def open_window(
        self, window: int, key: int, address: int, size: int, on_gpu: bool, metadata: bytes, /
    ) -> None: ...
    def close_window(self, window: int, /) -> None: ...
    def connect(self, peer: str, metadata: bytes, /) -> None: ...
    def forget(self, peer: str, /) -> None: ...
    def send(self, peer: str, message: bytes, /) -> None: ...
    def attach(self, queue: NetworkQueue, peer: str, /) -> None: ...
    def detach(self, queue: NetworkQueue, /) -> None: ...
    def has_chunks_out(self, queue: NetworkQueue, /) -> bool: ...
    def has_abandoned_chunks(self, queue: NetworkQueue, /) -> bool: ...
    def take_messages(self) -> list[tuple[bytes, bytes]]: ...
    def broken_links(self) -> set[str]: ...
    def last_heard(self, peer: str, /) -> tuple[float, float]: ...

def open_transport(
    library: str,
    name: str,
    parameters: dict[str, str],
    timeout: float,
    wake_fd: int,
    news_fd: int,
    /,
) -> tuple[Transport, bytes]:
    """Returns a transport, and the metadata with which others connect to it."""

class Hop:
    def __init__(
        self,
        lane: str,
        meter: Meter,
        staging: Staging | None,
        source: Gpu | None,
        target: Gpu | None,
        position: tuple[int, int, int],
        wires: list[Wire],
        verifies: bool = False,
        network_queue: NetworkQueue | None = None,
        kernel: Kernel | None = None,
    ) -> None: ...

class Route:
    window: int
    bytes_per_second: float
    failed_hop: int
    """For a way on which a chunk has failed; otherwise -1."""
    def commit_by(self, direct: Route, /) -> None:
        """The route to take instead if a stream is to wait before the first chunk has left."""
    def multipath(self, paths: Sequence[Route], targets: int, /) -> None: ...
    def __init__(
        self,
        connection: Connection,
        hops: list[Hop],
        chunk_size: int,
        caller_limit: int,
        bypass_cache_from: int,
        incremental: bool,
        unattended: bool,
        shut_to_peers: bool,
    ) -> None: ...

# Jobs

class Blocks:
    def __init__(self, numbers: NDArray[np.int64], /) -> None: ...

class Part:
    source_owner: object
    target_owner: object
    @property
    def route(self) -> PlannedRoute: ...
    def sequence(self, phase: int, delivers: bool, /) -> None: ...

def range_part(
    route: Route, source: View, target: View, source_offset: int, target_offset: int, count: int, /
) -> Part: ...
def block_part(
    route: Route,
    source: View,
    target: View,
    source_axis: int,
    target_axis: int,
    source_blocks: Blocks,
    target_blocks: Blocks,
    count: int,
    /,
) -> Part: ...
def joined_part(parts: Sequence[Part], source_owner: object, target_owner: object, /) -> Part: ...
def runs_part(
    route: Route,
    like_sources: View,
    like_targets: View,
    sources: NDArray[np.int64],
    targets: NDArray[np.int64],
    sizes: NDArray[np.int64],
    /,
) -> Part:
    """Runs between addresses; at least one, and none empty.

    The views give the owners, and the file that the sources are in, if any.
    """

class Cause(enum.Enum):
    CANCELLED = 1
    MISMATCH = 2
    IO = 3
    DRIVER = 4
    REFUSED = 5
    FORKED = 6
    LOST = 7

class Job:
    serial: int
    changes: int
    size: int
    """Bytes to move, those into scratch memory included."""
    nbytes: int
    moved: int
    waiting: bool
    """It has not begun, because of other jobs, futures or streams."""
    done: bool
    retired: bool
    failed_paths: int
    committed: bool
    """A stream counts on it, so it cannot be cancelled."""
    poisoned: bool
    failure: tuple[Cause, int, int, bool] | None
    """The cause, its code, the first wrong byte, and whether it befell a job that this needed."""
    def settle(self) -> bool:
        """Whether it has succeeded. Also reaps, so that a finished job holds no array."""
    def has_landed(self, view: View, /) -> bool: ...
    def wait(self, seen: int, seconds: float, may_help: bool, /) -> None: ...
    def watch(self, seen: int, /) -> bool: ...
    def cancel(self) -> bool: ...
    def lose(self) -> None:
        """Fails it, since a process on another host is out of reach."""
    def acknowledge(self) -> None:
        """The failure has been reported, so what it left in its target may be read."""
    def open(self) -> None:
        """Makes a gate succeed."""
    def refuse(self) -> None:
        """Makes a gate fail."""

class Account:
    """One scheduler's jobs. Once it is closed, `submit` and `new_gate` return None."""

    closed: bool
    succeeded: int
    failed: int
    cancelled: int
    queued: int
    active: int
    meter: Meter
    def snapshot(self) -> Self: ...
    def submit(
        self,
        parts: list[Part],
        priority: int,
        after: Sequence[Job],
        fences: Sequence[Fence],
        fills: bool,
        /,
    ) -> Job | None: ...
    def new_gate(self) -> Job | None: ...

class Shortcuts:
    """Makes tiny copies at once, over the routes that it has been given."""

    def __init__(self, account: Account, host: Device, /) -> None: ...
    def add(self, source: Device, target: Device, route: Route, tag: tuple[Plan], /) -> None: ...
    def copy(
        self,
        source: View | NDArray[Any],
        target: View | NDArray[Any],
        source_offset: object,
        target_offset: object,
        count: object,
    ) -> tuple[Job, tuple[Plan]] | None:
        """Copies on the host. Returns the finished job and its route's tag, or else None."""

    def part(
        self,
        source: View,
        target: View | NDArray[Any],
        source_offset: object,
        target_offset: object,
        count: object,
    ) -> Part | None:
        """Returns the part to submit for a tiny copy between GPUs, or None for any other."""

def pending(
    account: Account | None = None, device: str | None = None, gated: bool | None = None
) -> list[Job]:
    """Unfinished jobs, oldest first. A gated one is a gate, or waits for one however remotely."""

def blockers(view: View, /) -> list[tuple[Job, bool]]:
    """The jobs with a claim on these bytes, and whether each writes them."""

def forget(address: int, size: int, /) -> None:
    """Tells the hazard tracker that this memory is being freed."""

def reap() -> None:
    """Drops the arrays that retired jobs kept alive."""

def keep_trace_spans(most: int, /) -> None:
    """Records the latest so many uses of a link by a job. With 0, it forgets them."""

def trace_spans() -> list[tuple[int, float, float, int, int, int, bool]]:
    """Each one's track, begin, end and bytes; its job's serial, priority and failure."""

def start_workers(count: int, /) -> None: ...
def start_progress_thread() -> None: ...
def stop_workers() -> None: ...
def next_listener() -> int:
    """Dismisses the thread in `wait_for_completions`, and returns the turn of the next."""

def wait_for_completions(turn: int, /) -> tuple[list[Job], bool]:
    """The watched jobs that have changed, and whether it is still the caller's turn."""

def restart_after_fork() -> None: ...
def stream_copy(target: int, source: int, size: int, /) -> None: ...

# Deltas, as `native/python/deltas.cpp` describes them

def encode_deltas(rows: NDArray[np.int64], codes: int, threads: int = 1) -> None: ...
def apply_deltas(rows: NDArray[np.int64], threads: int = 1) -> bool: ...

# Casts

class Floating(enum.Enum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2

def cast(
    sources: NDArray[np.int64],
    targets: NDArray[np.int64],
    counts: NDArray[np.int64],
    source_type: Floating,
    target_type: Floating,
    threads: int,
    bypass_cache: bool,
    portable: bool = False,
) -> None:
    """Converts runs of elements between addresses on the host. The two types must differ."""

# Queues

class Role(enum.IntEnum):
    SENDS = 1
    RECEIVES = 2

class Interest(enum.Enum):
    NONE = 0
    HOLDS = 1
    RECEIVES = 2

class Policy(enum.Enum):
    BLOCK = 0
    DROP_OLDEST = 1
    DROP_NEW = 2
    GROW = 3

class Refusal(enum.Enum):
    NONE = 0
    """The queue is empty."""
    FULL = 1
    RESIZE_RING = 2
    SHUT_DOWN = 3
    BUSY = 4
    """A lock's holder is stopped, or is not being scheduled."""
    QUARANTINE = 5
    """Messages that have been dropped, and that streams may still be using, fill the bounds."""

class Lease:
    """A lock on one byte of a file, until this is dropped or its process ends."""

    def __init__(self, locked_fd: int, inherited: bool, /) -> None: ...
    @staticmethod
    def lock(fd: int, byte: int, only: bool, /) -> int: ...
    @staticmethod
    def add_to(leases: list[Lease], fd: int, byte: int, only: bool) -> bool:
        """Locks and appends in one call, which Ctrl-C cannot split. False if it is taken."""
    @staticmethod
    def is_held(fd: int, byte: int, /) -> bool: ...

class BlockRef(mmap):  # it is no subclass, but NumPy's stubs know no other way to take its buffer
    """Holds a block of a queue. In a `space` other than 0, that is a GPU's, at offset `address`."""

    space: int
    address: int
    nbytes: int
    cold: bool
    def mark_cold(self) -> None:
        """Says that no memory could be put behind this cold block."""
    def is_sole(self) -> bool:
        """Whether no other block reference holds its block, and no message either."""
    def fill(self, source: View, /) -> bool:
        """False, and nothing is copied, for a file or memory that a transfer is writing."""

class BlockMapping(mmap):  # no subclass either
    """A second mapping of bytes in a block."""

    address: int

def keeping_sigint_action(set_handler: Callable[..., object], handler: object, /) -> None:
    """Calls `set_handler(SIGINT, handler)`, and then restores the `sigaction` that there was."""

def arm_watcher() -> int: ...
def notify_watcher() -> None: ...
def sleep_on_all(
    awaited: Sequence[tuple[Channel, Role, int]], epoch: int, seconds: float, /
) -> bool:
    """Sleeps on these event counts and the watcher's own. True if any has been notified."""

def keep_block_refs_with(keep: Callable[[int, object], None], /) -> None:
    """Has `keep` get each dropped block reference that was live at a fork, and its serial."""

class Channel:
    """See `native/channels/channel.hpp`. An event count goes by the role that waits on it."""

    SPAN: ClassVar[int]
    MOST_READERS: ClassVar[int]
    LONGEST_INLINE: ClassVar[int]
    PINNED_FROM: ClassVar[int]
    def __init__(
        self,
        file: object,
        index: int,
        capacity: int,
        max_bytes: int,
        policy: Policy,
        readers: int,
        broadcast: bool,
        /,
    ) -> None: ...
    def join(self, roles: int, deadline: float, /) -> None: ...
    def attend(self, reader: int, interest: Interest, deadline: float, /) -> None: ...
    def take_leave(self) -> None: ...
    def sweep(self, now: bool, /) -> None: ...
    segment_revision: int
    def set_quarantined(self, arrays: int, nbytes: int, /) -> None: ...
    def quarantined(self) -> tuple[int, int]:
        """The dropped arrays that wait for streams in all members, and their bytes."""
    def count_death(self, role: Role, pid: int, /) -> None: ...
    def deaths(self, role: Role, /) -> tuple[int, int]:
        """Their number, and the latest one's process."""
    def allocate(self, size: int, deadline: float, /) -> BlockRef: ...
    def reuse(self, size: int, /) -> BlockRef | None:
        """Allocates only a block that has memory behind it."""
    def map_privately(self, address: int, size: int, holder: object, /) -> BlockMapping | None:
        """Maps copy-on-write what `holder` holds. Gives None if that is not the channel's."""
    def map_again(self, address: int, size: int, /) -> Arena:
        """Maps a block's own pages at another address. That does not hold the block."""
    punches: int
    """It changes before the memory of a free block is given back."""
    def allocate_in(
        self, space: int, capacity: int, sizes: Sequence[int], deadline: float, /
    ) -> list[BlockRef]: ...
    def trim_unless_busy(self) -> int: ...
    def trim_by(self, deadline: float, /) -> int: ...
    def resize(self, room: int, deadline: float, /) -> int: ...
    def shut_down(self) -> None: ...
    def clear(self, reader: int, deadline: float = ...) -> int: ...
    def arm(self, waiter: Role, /) -> int: ...
    def notify(self, waiter: Role, /) -> None: ...
    def was_notified(self, waiter: Role, epoch: int, /) -> bool: ...
    def sleep(self, waiter: Role, epoch: int, seconds: float, /) -> bool: ...
    def sleep_exclusively(self, waiter: Role, epoch: int, seconds: float, /) -> None:
        """A `put` or a `get` wakes only one of those who sleep so."""
    def exclusive_sleepers(self, waiter: Role, /) -> int: ...
    def available(self, waiter: Role, /) -> int:
        """Counts the messages for a receiver, or the free places for a sender."""
    def counters(self) -> tuple[Any, ...]: ...

def collapse(address: int, size: int, threads: int, /) -> None:
    """Tries to put huge pages behind a shared mapping that holds nothing yet."""

def set_tree_types(helpers: object, numpy_functions: object, /) -> None: ...
def encode_tree(message: object) -> bytes | None:
    """Returns None for a message that is no small tree."""

def decode_tree(payload: bytes, /) -> Any: ...

class Port:
    """Sends and receives on a channel.

    Where they are allowed to, `put` and `get` move short `bytes` and trees by themselves. For all
    else they call the subclass's `put_any`, `get_any` and `decode`.
    """

    takes_trees: bool
    def put(self, message: Any, block: bool = True, timeout: float | None = None) -> None: ...
    def get(self, block: bool = True, timeout: float | None = None) -> Any: ...
    def plug(
        self, channel: Channel | None, reader: int, staged: bool, of_records: bool
    ) -> None: ...
    def send_short(
        self, kind: int, payload: bytes, count: int, block: object, timeout: object
    ) -> int:
        """How many have gone."""
    def send_array(
        self, kind: int, label: bytes, array: NDArray[Any], block: object, timeout: object
    ) -> Literal[True] | BlockRef | None:
        """Returns None if nothing has happened, and the filled block if there was no room."""
    def allow(self, role: Role, allowed: bool, /) -> None: ...
    def send(
        self,
        kind: int,
        payload: bytes,
        first: int,
        count: int,
        block_refs: list[BlockRef],
        weight: int,
        checksum: int,
        staged: bool,
        spin: bool,
        /,
    ) -> tuple[int, Refusal]: ...
    def receive(
        self, takes: bool, spin: bool, /
    ) -> tuple[int, bytes, list[BlockRef], int, Any] | Refusal: ...
    def receive_joined(self, most: int, spin: bool, /) -> bytearray | Refusal: ...
