"""What each rival of `cluster.py` runs on the two hosts. Rank 0 has the bytes for rank 1."""

import os
import threading
import time
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

import peerlane as pl
from benchmarks.timing import KIB, MIB

SIZE, BLOCK, BLOCKS = 64 * MIB, 16 * KIB, 10_000
ROWS, MODEL_BYTES = 2 * BLOCKS, 274_045_440
SEGMENTS = {"UCX_TCP_TX_SEG_SIZE": "256K", "UCX_TCP_RX_SEG_SIZE": "1M"}  # reads gain from these


def timed(call: Callable[[], object], repeats: int = 3) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def block_numbers(seed: int) -> np.ndarray:
    """Pairs of neighbours at random places, so that every other block follows the one before."""
    firsts = 2 * np.random.default_rng(seed).permutation(ROWS // 2)[: BLOCKS // 2]
    return np.stack([firsts, firsts + 1], axis=1).reshape(-1)


TAKEN, PLACED = block_numbers(0), block_numbers(1)


class PeerlaneBuffer:
    def __init__(self) -> None:
        self.fabric = pl.Fabric(network="eth0")
        self.own = self.fabric.buffers.create(np.ones((ROWS, BLOCK), np.uint8), "cpu")
        create, cache = self.fabric.buffers.create, np.ones((30, 2, 64, 16, 3, 64), np.float16)
        self.caches = [create(each, "cpu") for each in (cache, *cache)]
        self.blocks = np.zeros((30, 2, 8, 16, 3, 64), np.float16)

    def card(self) -> Any:
        return list(map(self.fabric.share, [self.own, *self.caches]))

    def meet(self, card: Any) -> None:
        self.far, one, *layers = map(self.fabric.open, card)
        self.ways = {"one": (one, self.blocks, 2), "layers": (layers, list(self.blocks), 1)}

    def kv_blocks(self, way: str) -> None:
        source, target, axis = self.ways[way]
        blocks = [5, 2, 9, 40], [0, 1, 2, 3]
        self.fabric.scheduler.schedule_blocks(source, target, *blocks, axis=axis).result()

    def begin_spinning(self) -> None:
        def spin() -> None:
            while self.is_spinning:
                pass

        self.is_spinning, self.spinner = True, threading.Thread(target=spin)
        self.spinner.start()

    def end_spinning(self) -> None:
        self.is_spinning = False
        self.spinner.join()

    def read(self) -> None:
        self.fabric.scheduler.schedule(self.far, self.own, 0, 0, SIZE).result()

    def write(self) -> None:
        self.fabric.scheduler.schedule(self.own, self.far, 0, 0, SIZE).result()

    def gather(self) -> None:
        self.fabric.scheduler.schedule_blocks(self.far, self.own, TAKEN, PLACED).result()


class Nixl:
    """Its own Python interface, with requests that are prepared once and posted again."""

    def __init__(self, rank: int, tuned: bool, arrays: list[np.ndarray]) -> None:
        from nixl_cu12._api import nixl_agent, nixl_agent_config

        os.environ["UCX_NET_DEVICES"] = "eth0"
        os.environ.update(SEGMENTS if tuned else {})
        # The reader polls anyway, and a third spinning thread would have no core.
        config = nixl_agent_config(enable_prog_thread=not (tuned and rank), backends=["UCX"])
        self.agent = nixl_agent(f"agent{rank}", config)
        self.spans = [(array.ctypes.data, array.nbytes, 0) for array in arrays]
        self.agent.register_memory([(*span, "") for span in self.spans], "DRAM")

    def card(self) -> Any:
        return self.agent.get_agent_metadata(), self.spans

    def meet(self, card: Any) -> None:
        self.name, self.far = self.agent.add_remote_agent(card[0]), card[1]

    def prepare(self, operation: str, here: list[Any], there: list[Any]) -> Any:
        lists = (self.agent.get_xfer_descs(each, "DRAM") for each in (here, there))
        return self.agent.initialize_xfer(operation, *lists, self.name)

    def move(self, request: Any) -> None:
        state = self.agent.transfer(request)
        while state == "PROC":
            state = self.agent.check_xfer_state(request)
        assert state == "DONE"


class NixlBuffer(Nixl):
    def __init__(self, rank: int, tuned: bool) -> None:
        self.own = np.ones((ROWS, BLOCK), np.uint8)
        super().__init__(rank, tuned, [self.own])

    def meet(self, card: Any) -> None:
        super().meet(card)
        here, there = self.spans[0][0], self.far[0][0]
        whole = [(here, SIZE, 0)], [(there, SIZE, 0)]
        self.reading, self.writing = self.prepare("READ", *whole), self.prepare("WRITE", *whole)
        self.gathering = self.prepare(
            "READ",
            [(here + BLOCK * number, BLOCK, 0) for number in PLACED.tolist()],
            [(there + BLOCK * number, BLOCK, 0) for number in TAKEN.tolist()],
        )

    def read(self) -> None:
        self.move(self.reading)

    def write(self) -> None:
        self.move(self.writing)

    def gather(self) -> None:
        self.move(self.gathering)


class Model:
    """GPT-2's tensors in bfloat16, with random bits."""

    def __init__(self) -> None:
        width, self.random = 768, np.random.default_rng()
        layer = [(width, n * width) for n in (3, 1, 4, 4)] + [
            (n * width,) for n in (3, 4, *[1] * 6)
        ]
        shapes = [(50257, width), (1024, width), *12 * [*layer, (1024, 1024)], (width,), (width,)]
        self.arrays = [self.random.integers(0, 1 << 16, shape, np.uint16) for shape in shapes]
        assert sum(array.nbytes for array in self.arrays) == MODEL_BYTES

    def card(self) -> Any:
        return None

    def meet(self, card: Any) -> None:
        pass

    def train(self, share: float) -> None:
        for array in self.arrays:
            count = round(share * array.size)
            which = self.random.integers(0, array.size, count) if share < 1 else slice(None)
            array.reshape(-1)[which] ^= 1

    def digest(self) -> list[int]:
        return [zlib.crc32(array) for array in self.arrays]


class PeerlaneModel(Model):
    def __init__(self, rank: int) -> None:
        super().__init__()
        self.fabric = pl.Fabric(network="eth0")

    def card(self) -> Any:
        self.publisher = self.fabric.coherence.publish(self.arrays)
        return self.publisher.handle

    def meet(self, card: Any) -> None:
        self.subscriber = self.fabric.coherence.subscribe(card, self.arrays)
        self.receive()

    def send(self) -> None:
        self.publisher.update()

    def receive(self) -> None:
        self.subscriber.pull()


class NixlModel(Nixl, Model):
    """It reads the live arrays, so it takes no snapshot, and a failure would tear the model."""

    def __init__(self, rank: int, tuned: bool) -> None:
        Model.__init__(self)
        Nixl.__init__(self, rank, tuned, self.arrays)

    def meet(self, card: Any) -> None:
        super().meet(card)
        self.reading = self.prepare("READ", self.spans, self.far)

    def send(self) -> None:
        pass

    def receive(self) -> None:
        self.move(self.reading)


class GlooModel(Model):
    def __init__(self, rank: int, master: str) -> None:
        import torch

        super().__init__()
        self.group = torch.distributed
        self.group.init_process_group("gloo", f"tcp://{master}:29500", world_size=2, rank=rank)
        self.tensors = [torch.from_numpy(array).view(torch.bfloat16) for array in self.arrays]

    def send(self) -> None:
        for tensor in self.tensors:
            self.group.broadcast(tensor, 0)

    receive = send


class RayModel(Model):
    """The reference travels through an actor, and the arrays come out of the store uncopied."""

    def __init__(self, rank: int, addresses: list[str]) -> None:
        import ray
        from ray.util.queue import Queue

        super().__init__()
        # Both nodes share one file system, so Ray cannot tell which is this host's.
        ray.init(_node_ip_address=addresses[rank], logging_level="error")
        self.ray = ray
        self.queue = None if rank else Queue(actor_options={"num_cpus": 0})

    def card(self) -> Any:
        return self.ray.cloudpickle.dumps(self.queue)

    def meet(self, card: Any) -> None:
        self.queue = self.ray.cloudpickle.loads(card)

    def send(self) -> None:
        self.queue.put([self.ray.put(self.arrays)])

    def receive(self) -> None:
        (reference,) = self.queue.get()
        for array, fresh in zip(self.arrays, self.ray.get(reference), strict=True):
            np.copyto(array, fresh)
