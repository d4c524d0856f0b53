"""Weights from the ranks of a sharded trainer into workers that are sharded in another way."""

import contextlib
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import AutoConfig, AutoModelForCausalLM

import peerlane as pl
from benchmarks.timing import Row, against_fastest, duration, in_turns

MATRICES, SIDE, PATIENCE = 128, 1024, 600
GLOO, CHECKPOINT = "cast, `full_tensor` and slice over gloo", "`distributed.checkpoint` on tmpfs"


class Process:
    """Processes 0 and 1 train, and 2 and 3 work. Each method is one way to hand a step over."""

    def __init__(self, number: int, folder: Path) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{folder}/gloo", rank=number, world_size=4)
        self.folder, (self.is_worker, self.rank) = folder, divmod(number, 2)
        meshes = [dist.DeviceMesh("cpu", pair) for pair in ([0, 1], [2, 3])]
        self.mesh, self.steps = meshes[self.is_worker], 0
        self.state = {f"layer.{n}": self.distribute(self.matrix(n)) for n in range(MATRICES)}
        if self.is_worker:
            self.subscriber = pl.subscribe(folder.name, self.state, wait=PATIENCE)
            self.subscriber.pull(PATIENCE)
        else:
            self.publisher = pl.publish(self.state, folder.name, dtype=torch.bfloat16, ranks=2)
            self.copies = [each.to_local().bfloat16() for each in self.state.values()]

    def matrix(self, number: int) -> torch.Tensor:
        return torch.arange(SIDE * SIDE).view(SIDE, SIDE) % (number + 100) + float(self.steps)

    def distribute(self, whole: torch.Tensor) -> Any:
        whole = whole.bfloat16() if self.is_worker else whole
        return distribute_tensor(whole, self.mesh, [Shard(self.is_worker)], src_data_rank=None)

    def peerlane(self) -> None:
        self.subscriber.pull(PATIENCE) if self.is_worker else self.publisher.update()

    def gloo(self) -> None:
        for tensor in self.state.values():
            if self.is_worker:
                dist.recv(tensor.to_local(), self.rank)
            else:
                columns = tensor.bfloat16().full_tensor().chunk(2, 1)[self.rank]
                dist.send(columns.contiguous(), 2 + self.rank)

    def checkpoint(self) -> None:
        place = {
            "checkpoint_id": self.folder / str(self.steps),
            "process_group": self.mesh.get_group(),
        }
        if not self.is_worker:
            dcp.save({key: tensor.bfloat16() for key, tensor in self.state.items()}, **place)
        dist.barrier()
        if self.is_worker:
            dcp.load(self.state, **place)

    def pause(self) -> None:
        if not self.is_worker:
            self.publisher.update()

    def copy(self, threads: int) -> None:
        if not self.is_worker:
            torch.set_num_threads(threads)
            for tensor, copy in zip(self.state.values(), self.copies, strict=True):
                copy.copy_(tensor.to_local())
            torch.set_num_threads(1)

    def time(self, way: Callable[[], None], *, arrives: bool = True) -> float:
        """The seconds from the end of a step until the last process has done its part."""
        dist.barrier()
        shutil.rmtree(self.folder / str(self.steps), ignore_errors=True)
        self.steps += 1
        if not self.is_worker:
            for tensor in self.state.values():
                tensor.to_local().add_(1)
        dist.barrier()
        start = time.perf_counter()
        way()
        span = torch.tensor([-start, time.perf_counter()], dtype=torch.float64)
        dist.all_reduce(span, dist.ReduceOp.MAX)
        if self.is_worker and arrives:
            for number, tensor in enumerate(self.state.values()):
                assert tensor.to_local().equal(self.distribute(self.matrix(number)).to_local())
        elif self.is_worker and way == self.pause:
            self.subscriber.pull(PATIENCE)
        return float(span.sum())


def run(number: int, folder: Path, results: Any) -> None:
    torch.set_num_threads(1)
    own = Process(number, folder)
    timers = {
        "Peerlane": lambda: own.time(own.peerlane),
        GLOO: lambda: own.time(own.gloo),
        CHECKPOINT: lambda: own.time(own.checkpoint),
        "pause": lambda: own.time(own.pause, arrives=False),
    }
    for threads in 1, len(os.sched_getaffinity(0)):
        timers[threads] = lambda n=threads: own.time(lambda: own.copy(n), arrives=False)
    results.put(in_turns(timers))
    dist.destroy_process_group()


def resharding(fabric: pl.Fabric) -> Iterator[Row]:
    spawn = multiprocessing.get_context("spawn")
    results = spawn.Queue()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        processes = [
            spawn.Process(target=run, args=(number, Path(folder), results), daemon=True)
            for number in range(4)
        ]
        for process in processes:
            process.start()
        seconds, *_ = [results.get(timeout=PATIENCE) for _ in processes]
        for process in processes:
            process.join(PATIENCE)
    peers = {peer: seconds.pop(peer) for peer in (GLOO, CHECKPOINT)}
    work = "512 MiB from 2 ranks to 2 workers, cast and resharded"
    yield against_fastest(work, seconds.pop("Peerlane"), peers, at_least=7)
    pause, copy = seconds.pop("pause"), min(seconds.values())
    work, peer = "the trainer's pause in that `update`", "`copy_` into bfloat16"
    yield Row(work, duration(pause), peer, duration(copy), pause / copy, at_most=1)


def modules(fabric: pl.Fabric) -> Iterator[Row]:
    config, models = AutoConfig.from_pretrained("openai-community/gpt2"), []

    def timer(form: Callable[[Any], Any]) -> Callable[[], float]:
        models.extend(AutoModelForCausalLM.from_config(config) for _ in range(2))
        trainer, worker = models[-2:]
        publisher = pl.publish(form(trainer), fabric=fabric)
        subscriber = pl.subscribe(publisher.handle, form(worker), fabric=fabric)

        def seconds() -> float:
            start = time.perf_counter()
            subscriber.pull(version=publisher.update())
            return time.perf_counter() - start

        return seconds

    forms = {"module": timer(lambda model: model), "dict": timer(lambda model: model.state_dict())}
    module, plain = in_turns(forms, rounds=15).values()
    work = "`update` and `pull` of GPT-2 as a module"
    yield Row(work, duration(module), "as a dict", duration(plain), module / plain, at_most=1.1)


def overlap_planning(fabric: pl.Fabric) -> Iterator[Row]:
    """Each of a worker's shards overlaps one of every rank's, which is the worst case."""
    keys = [f"layers.{number}.weight" for number in range(40_000)]

    def shards(shape: tuple[int, int], offset: tuple[int, int], ranks: int) -> dict[str, pl.Shard]:
        arrays = zip(keys, np.zeros((len(keys), *shape), np.float32), strict=True)
        return {key: pl.Shard(array, offset, (ranks, 8)) for key, array in arrays}

    def seconds(ranks: int) -> float:
        name = f"{os.getpid()} {ranks}"
        with contextlib.ExitStack() as publishers:
            for rank in range(ranks):
                own = shards((1, 8), (rank, 0), ranks)
                publishers.enter_context(
                    pl.publish(own, name, rank=rank, ranks=ranks, fabric=fabric)
                )
            into, start = shards((ranks, 1), (0, 3), ranks), time.perf_counter()
            pl.subscribe(name, into, wait=PATIENCE, fabric=fabric).close()
            return time.perf_counter() - start

    few, many = seconds(8), seconds(64)
    work = "`subscribe` of one of 8 workers to 64 ranks with 40,000 keys"
    yield Row(work, duration(many), "the time allowed", "2000 ms", many / 2, at_most=1)
    yield Row("the same", duration(many), "to 8 ranks", duration(few), many / few, at_most=8)
