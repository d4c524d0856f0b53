"""Peerlane's queues and their rivals, each behind the same few calls."""

import ctypes
import functools
import multiprocessing
import os
import pickle
import queue
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.timing import KIB, MIB

MESSAGE, BATCH = bytes(range(64)), 100
_DISTINCT = [bytes(range(64)) for _ in range(BATCH)]  # or pickle would fold them into one
STEP = {
    "obs": np.arange(64, dtype=np.float32),
    "act": np.arange(6, dtype=np.float32),
    "mask": np.ones(16, bool),
    "reward": 1.0,
    "done": False,
    "info": {"t": 3},
}
FORK = multiprocessing.get_context("fork")
PEERS: dict[str, type["Peer"]] = {}


class Peer:
    """A two-way link for messages of up to `nbytes`, made before the processes fork.

    Each then calls `open` with its side, 0 or 1, which binds `send` and `receive`, and for a peer
    that has a `batch`, `send_many` and `receive_many`. Arrays go from side 1 to side 0.
    """

    package: str | None = None
    python: str | Path = sys.executable
    opens_sockets = False
    launcher: tuple[str | Path, ...] = ()  # starts the two processes, where forking does not
    batch = None

    def __init_subclass__(cls, name: str) -> None:
        cls.name, PEERS[name] = name, cls

    def __init__(self, nbytes: int, folder: Path) -> None:
        self.nbytes, self.folder = nbytes, folder
        self.room = max(8 * MIB, 3 * nbytes + MIB)

    def send_array(self, array: np.ndarray) -> None:
        self.send(array)

    def receive_array(self) -> np.ndarray:
        return self.receive()

    def close(self) -> None:
        vars(self).clear()


class Standard(Peer, name="multiprocessing.Queue"):
    def __init__(self, nbytes: int, folder: Path) -> None:
        super().__init__(nbytes, folder)
        self.queues = self.make(0), self.make(1)

    def make(self, side: int):
        return FORK.Queue()

    def open(self, side: int) -> None:
        self.outbox, self.inbox = self.queues[side], self.queues[1 - side]
        self.send, self.receive = self.outbox.put, self.inbox.get
        if self.batch is not None:
            self.send_many, self.receive_many = self.outbox.put_many, self.inbox.get_many


class Peerlane(Standard, name="Peerlane"):
    @functools.cached_property
    def fabric(self):
        import peerlane as pl

        return pl.Fabric(["cpu:0", "cpu:1"])

    def make(self, side: int, **options):
        return self.fabric.queues.create_queue(f"cpu:{side}", f"cpu:{1 - side}", **options)


class Records(Peerlane, name="Peerlane-records"):
    batch = np.frombuffer(MESSAGE * BATCH, [("key", "i8"), ("values", "i8", 7)])

    def make(self, side: int):
        return super().make(side, dtype=self.batch.dtype if side else None)

    def open(self, side: int) -> None:
        super().open(side)
        self.receive_many = functools.partial(self.inbox.get_many, BATCH)


class Loan(Peerlane, name="Peerlane-loan"):
    """A message is the last bytes of a loan, whose rest is left unfilled."""

    def open(self, side: int) -> None:
        self.outbox, self.inbox = self.queues[side], self.queues[1 - side]

    def send(self, data: bytes) -> None:
        with self.outbox.loan((self.nbytes,), np.uint8) as buffer:
            np.asarray(buffer).data[-len(MESSAGE) :] = data

    def receive(self) -> bytes:
        return bytes(np.asarray(self.inbox.get()).data[-len(MESSAGE) :])


class SmallLoan(Loan, name="Peerlane-loan-64KiB"):
    def __init__(self, nbytes: int, folder: Path) -> None:
        super().__init__(64 * KIB, folder)


class DropIn(Standard, name="pl.Queue"):
    def make(self, side: int):
        import peerlane as pl

        return pl.Queue()


class Torch(Standard, name="torch.multiprocessing.Queue"):
    package = "torch"

    def make(self, side: int):
        import torch.multiprocessing

        self.from_numpy = torch.from_numpy
        return torch.multiprocessing.get_context("fork").Queue()

    def send_array(self, array: np.ndarray) -> None:
        # A new tensor each time: one that was sent before is in shared memory, and is not copied.
        self.send(self.from_numpy(array))

    def receive_array(self) -> np.ndarray:
        return self.receive().numpy()


class Fifo(Standard, name="faster-fifo"):
    package = "faster-fifo"

    def make(self, side: int):
        import faster_fifo

        return faster_fifo.Queue(self.room)


class FifoBatches(Fifo, name="faster-fifo-batches"):
    batch = _DISTINCT


class FifoPolling(Fifo, name="faster-fifo-polling"):
    def open(self, side: int) -> None:
        self.send, self.poll = self.queues[side].put, self.queues[1 - side].get_nowait

    def receive(self) -> object:
        while True:
            try:
                return self.poll()
            except queue.Empty:
                pass


class Zmq(Peer, name="pyzmq"):
    package, opens_sockets = "pyzmq", True

    def open(self, side: int) -> None:
        import zmq

        socket = zmq.Context().socket(zmq.PAIR)
        (socket.connect if side else socket.bind)(f"ipc://{self.folder}/zmq")
        self.send, self.receive = socket.send, socket.recv
        self.send_many, self.receive_many = socket.send_multipart, socket.recv_multipart

    def send_array(self, array: np.ndarray) -> None:
        self.send(array, copy=False)

    def receive_array(self) -> np.ndarray:
        return np.frombuffer(self.receive(copy=False).buffer, np.int64)


class ZmqBatches(Zmq, name="pyzmq-multipart"):
    batch = _DISTINCT


class ZmqPickle(Zmq, name="pyzmq-pickle"):
    def open(self, side: int) -> None:
        super().open(side)
        send, receive = self.send, self.receive
        self.send = lambda message: send(pickle.dumps(message, 5))
        self.receive = lambda: pickle.loads(receive())


class Vllm(Peer, name="vllm.MessageQueue"):
    """It runs in the environment that `make test-vllm` has made."""

    python, opens_sockets = Path(__file__).parents[1] / "build/vllm/bin/python", True

    def __init__(self, nbytes: int, folder: Path) -> None:
        super().__init__(nbytes, folder)
        os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
        from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

        self.kind, self.handles = MessageQueue, FORK.Pipe()

    def open(self, side: int) -> None:
        outbox = self.kind(1, 1, max_chunk_bytes=self.nbytes + 64 * KIB)
        self.handles[side].send(outbox.export_handle())
        inbox = self.kind.create_from_handle(self.handles[side].recv(), 0)
        for end in (outbox, inbox)[:: 1 - 2 * side]:
            end.wait_until_ready()
        self.send, self.receive = outbox.enqueue, inbox.dequeue


class Iceoryx(Peer, name="iceoryx2-event"):
    """Lossless publish-subscribe. Arrays are read in place, in the sender's memory."""

    package, opens_sockets, sleeps = "iceoryx2", True, True
    notify: Callable[[], object] | None = None
    wait: Callable[[], object] | None = None

    class Small(ctypes.Structure):
        _fields_ = [("data", ctypes.c_uint8 * len(MESSAGE))]

    def __init__(self, nbytes: int, folder: Path) -> None:
        super().__init__(nbytes, folder)
        self.connected = FORK.Barrier(2)

    def open(self, side: int) -> None:
        import iceoryx2 as iox

        iox.set_log_level(iox.LogLevel.Error)
        self.node = iox.NodeBuilder.new().create(iox.ServiceType.Ipc)
        arrays = self.nbytes > len(MESSAGE)

        def service(sender: int):
            return self.node.service_builder(iox.ServiceName.new(f"{self.folder.name}/{sender}"))

        outbox, inbox = (
            service(sender)
            .publish_subscribe(iox.Slice[ctypes.c_uint8] if arrays and sender else self.Small)
            .enable_safe_overflow(False)
            .max_subscribers(1)
            .history_size(0)
            .subscriber_max_buffer_size(min(1024, self.room // self.nbytes))
            .open_or_create()
            for sender in (side, 1 - side)
        )
        builder = outbox.publisher_builder()
        if arrays and side:
            builder = builder.initial_max_slice_len(self.nbytes)
        self.publisher, self.subscriber = builder.create(), inbox.subscriber_builder().create()
        if self.sleeps:
            ours, theirs = (service(sender).event().open_or_create() for sender in (side, 1 - side))
            self.notify = ours.notifier_builder().create().notify
            # In 0.10.0, `blocking_wait` can sleep for ever while a sample waits.
            listener = theirs.listener_builder().create()
            self.wait = functools.partial(listener.timed_wait, iox.Duration.from_millis(10))
        self.connected.wait()
        self.publisher.update_connections()

    def publish(self, sample, source: bytes | int, nbytes: int) -> None:
        ctypes.memmove(sample.payload_ptr, source, nbytes)
        sample.assume_init().send()
        if self.notify:
            self.notify()

    def take(self) -> int:
        """The address of the next message, which stays valid until the next call."""
        self.sample = None
        while (sample := self.subscriber.receive()) is None:
            if self.wait:
                self.wait()
        self.sample = sample
        return sample.payload_ptr

    def send(self, data: bytes) -> None:
        self.publish(self.publisher.loan_uninit(), data, len(data))

    def receive(self) -> bytes:
        return ctypes.string_at(self.take(), len(MESSAGE))

    def send_array(self, array: np.ndarray) -> None:
        self.publish(self.publisher.loan_slice_uninit(self.nbytes), array.ctypes.data, self.nbytes)

    def receive_array(self) -> ctypes.Array:
        return (ctypes.c_int64 * (self.nbytes // 8)).from_address(self.take())


class IceoryxPolling(Iceoryx, name="iceoryx2-polling"):
    sleeps = False


class Mpi(Peer, name="mpi4py-buffers"):
    """The receiver knows the size, and reuses one buffer. MPICH polls while it waits."""

    package, opens_sockets = "mpi4py", True
    launcher = (
        Path(sys.executable).with_name("mpiexec"),
        *("-launcher", "fork", "-localhost", "127.0.0.1", "-genv", "UCX_TLS", "self,sm", "-n", "2"),
    )

    def open(self, side: int) -> None:
        from mpi4py import MPI

        send, receive, byte, other = MPI.COMM_WORLD.Send, MPI.COMM_WORLD.Recv, MPI.BYTE, 1 - side
        data, array = bytearray(len(MESSAGE)), np.ones(self.nbytes // 8, np.int64)
        into_data, into_array = [MPI.buffer(data), byte], [MPI.buffer(array), byte]
        self.send = self.send_array = lambda message: send([message, byte], other)
        self.receive = lambda: receive(into_data, other) or data
        self.receive_array = lambda: receive(into_array, other) or array


class MpiPickle(Mpi, name="mpi4py-pickle"):
    def open(self, side: int) -> None:
        from mpi4py import MPI
        from mpi4py.util import pkl5

        world = pkl5.Intracomm(MPI.COMM_WORLD) if self.nbytes > len(MESSAGE) else MPI.COMM_WORLD
        send, other = world.send, 1 - side
        self.send = lambda message: send(message, other)
        self.receive = functools.partial(world.recv, None, other)


RIVALS = Standard, Torch, Fifo, FifoPolling, Zmq, Iceoryx, IceoryxPolling, Mpi, MpiPickle, Vllm
BATCHING_RIVALS = FifoBatches, ZmqBatches
PICKLING_RIVALS = Standard, Fifo, FifoPolling, ZmqPickle, MpiPickle, Vllm
ALL_RIVALS = *RIVALS, *BATCHING_RIVALS, ZmqPickle
