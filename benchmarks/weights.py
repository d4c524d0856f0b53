"""GPT-2's weights, from private tensors here to a model that is running in another process."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

import peerlane as pl
from benchmarks.timing import MIB, Row, against_fastest, duration, in_turns

State = dict[str, torch.Tensor]

MANY, BUCKET = 20_000, 32 * MIB
PEERS = "`torch.multiprocessing`", "gloo broadcast", "safetensors on tmpfs"
PATIENCE = 60


class Worker:
    """The other process. Each method is one way of taking a state in."""

    def __init__(self, folder: Path, streams: pl.P2PMessageQueue, tensors: Any) -> None:
        self.folder, self.streams, self.tensors = folder, streams, tensors
        self.models: dict[str, State] = {}
        self.subscribers: dict[str, pl.Subscriber] = {}

    def serve(self, orders: Any, replies: Any) -> None:
        torch.set_num_threads(1)
        join(1, self.folder)
        self.fabric = pl.Fabric(["cpu:0"])
        for method, *arguments in orders:
            replies.put(getattr(self, method)(*arguments))
        dist.destroy_process_group()

    def follow(self, name: str, handle: pl.PublisherHandle, kinds: dict[str, Any]) -> None:
        model = {key: torch.ones(shape, dtype=dtype) for key, (shape, dtype) in kinds.items()}
        self.models[name] = model
        self.subscribers[name] = self.fabric.coherence.subscribe(handle, model)
        self.subscribers[name].pull(PATIENCE)

    def pull(self, name: str) -> int:
        before = self.subscribers[name].statistics().bytes_moved
        self.subscribers[name].pull(PATIENCE)
        return self.subscribers[name].statistics().bytes_moved - before

    def stream(self, name: str) -> None:
        model = self.models[name]
        for key, tensor in self.streams.get_stream(PATIENCE):
            model[key].copy_(tensor)

    def peer(self, name: str, peer: str) -> None:
        model = self.models[name]
        if peer == "gloo broadcast":
            broadcast(model)
            return
        state = self.tensors.get() if peer == PEERS[0] else load_file(self.folder / "weights")
        for key, tensor in state.items():
            model[key].copy_(tensor)

    def digest(self, name: str) -> int:
        return digest(self.models[name])


class Trainer:
    def __init__(self, fabric: pl.Fabric, folder: Path) -> None:
        context = torch.multiprocessing.get_context("spawn")
        self.fabric, self.folder, self.tensors = fabric, folder, context.Queue()
        self.orders, self.replies = fabric.queues.create_bidirectional("cpu:0", "cpu:0")
        self.streams = fabric.queues.create_queue("cpu:0", "cpu:0")
        worker = Worker(folder, self.streams, self.tensors)
        self.process = multiprocessing.get_context("spawn").Process(
            target=worker.serve, args=(self.orders, self.replies), daemon=True
        )
        self.process.start()
        join(0, folder)
        self.states: dict[str, State] = {}
        self.publishers: dict[str, pl.Publisher] = {}

    def close(self) -> None:
        self.orders.shutdown()
        dist.destroy_process_group()
        self.process.join(PATIENCE)

    def ask(self, *order: Any, meanwhile: Callable[[], object] = bool) -> Any:
        self.orders.put(order)
        meanwhile()
        return self.replies.get(timeout=PATIENCE)

    def publish(self, name: str, state: State, delta: bool = False) -> None:
        self.states[name] = state
        self.publishers[name] = publisher = self.fabric.coherence.publish(state, delta=delta)
        kinds = {key: (tensor.shape, tensor.dtype) for key, tensor in state.items()}
        self.ask("follow", name, publisher.handle, kinds)

    def update(self, name: str, changed: Any = None) -> int:
        return self.ask("pull", name, meanwhile=lambda: self.publishers[name].update(changed))

    def stream(self, name: str) -> None:
        pairs = iter(self.states[name].items())
        self.ask("stream", name, meanwhile=lambda: self.streams.put_stream(pairs, BUCKET))

    def time(self, name: str, step: Callable[[State], Any], send: Callable[[Any], Any]) -> float:
        """The seconds that `send` takes, given what an untimed training `step` returns."""
        changed = step(self.states[name])
        start = time.perf_counter()
        send(changed)
        seconds = time.perf_counter() - start
        assert self.ask("digest", name) == digest(self.states[name])
        return seconds

    def time_peer(self, name: str, peer: str) -> float:
        def step(state: State) -> State:
            change_all(state)
            return {key: tensor.clone() for key, tensor in state.items()}  # a queue would move them

        def send(state: State) -> None:
            if peer == PEERS[0]:
                self.ask("peer", name, peer, meanwhile=lambda: self.tensors.put(state))
            elif peer == PEERS[1]:
                self.ask("peer", name, peer, meanwhile=lambda: broadcast(state))
            else:
                save_file(state, self.folder / "weights")
                self.ask("peer", name, peer)

        return self.time(name, step, send)


def join(rank: int, folder: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/gloo", rank=rank, world_size=2)


def broadcast(state: State) -> None:
    for tensor in state.values():
        dist.broadcast(tensor, 0)


def digest(state: State) -> int:
    return sum(int(each.view(-1).view(torch.int16).numpy().sum()) for each in state.values())


def change_all(state: State) -> None:
    for tensor in state.values():
        tensor += 1


def change_rows(state: State) -> dict[str, torch.Tensor]:
    changed = {key: torch.randperm(len(t))[: round(len(t) / 100)] for key, t in state.items()}
    for key, rows in changed.items():
        state[key][rows] += 1
    return changed


def change_elements(state: State) -> None:
    for tensor in state.values():
        bits = tensor.view(-1).view(torch.int16)
        bits[torch.rand(len(bits)) < 0.01] ^= 1


def weight_sync(fabric: pl.Fabric) -> Iterator[Row]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # or they spin into the next measurement
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        trainer = Trainer(fabric, Path(folder))
        try:
            yield from _rows(trainer)
        finally:
            trainer.close()
            torch.set_num_threads(threads)


def _rows(trainer: Trainer) -> Iterator[Row]:
    loaded = load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    each = sum(map(torch.numel, loaded.values())) // MANY
    trainer.publish("few", {key: tensor.clone() for key, tensor in loaded.items()})
    trainer.publish("rows", {key: tensor.clone() for key, tensor in loaded.items()})
    trainer.publish("many", {f"layer.{i}.weight": torch.rand(each) for i in range(MANY)})
    time, update, stream = trainer.time, trainer.update, trainer.stream
    seconds = in_turns(
        {
            "few": lambda: time("few", change_all, lambda _: update("few")),
            "many": lambda: time("many", change_all, lambda _: update("many")),
            "rows": lambda: time("rows", change_rows, lambda rows: update("rows", rows)),
            "few streamed": lambda: time("few", change_all, lambda _: stream("few")),
            "many streamed": lambda: time("many", change_all, lambda _: stream("many")),
        }
        | {peer: lambda peer=peer: trainer.time_peer("few", peer) for peer in PEERS}
    )
    peers, few = {peer: seconds[peer] for peer in PEERS}, seconds["few"]
    yield against_fastest("GPT-2 into a live model: `update` and `pull`", few, peers, at_least=4)
    streamed = seconds["few streamed"]
    yield against_fastest("the same by `put_stream`, 32 MiB buckets", streamed, peers, at_least=4)
    many, work = seconds["many"], "`update` and `pull` of those bytes as 20,000 tensors"
    yield Row(work, duration(many), "as 160", duration(few), many / few, at_most=1.5)
    more = (seconds["many streamed"] - streamed) / (MANY - len(loaded))
    work = "`put_stream` of 20,000 tensors, more for each"
    yield Row(work, duration(more), "the budget", duration(1e-5), more / 1e-5, at_most=1)
    work = "1% of the rows, with `changed=`"
    yield against_fastest(work, seconds["rows"], {"a full update": few}, at_least=10)

    trainer.publish("delta", {key: t.to(torch.bfloat16) for key, t in loaded.items()}, delta=True)
    moved: list[int] = []
    spent = in_turns(
        {"": lambda: time("delta", change_elements, lambda _: moved.append(update("delta")))}
    )[""]
    delta, full = statistics.median(moved), trainer.publishers["delta"].statistics().bytes
    work = f"1% of the bfloat16 elements, with `delta=True` ({duration(spent)})"
    sizes = [f"{nbytes / 1e6:.3g} MB" for nbytes in (delta, full)]
    yield Row(work, sizes[0], "a full copy", sizes[1], delta / full, at_most=0.03)
