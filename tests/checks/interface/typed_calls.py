"""Calls that a type checker must accept, and mistakes that it must reject. Nothing here runs.

Under `strict`, mypy reports an `ignore` comment that silences nothing, so each one is an assertion.
"""

from typing import Any, assert_type

import peerlane as pl
from peerlane.integrations import torch


class Frame: ...


def options(fabric: pl.Fabric) -> None:
    queues, buffers, ends = fabric.queues, fabric.buffers, ["cpu:0", "cpu:1"]
    queues.create_queue("cpu:0", "cpu:1", capacity=8, backpressure="drop_oldest", name=None)
    queues.create_ring(ends, pl.P2PMessageQueueOptions(mode="direct"), mode=pl.QueueMode.DIRECT)
    buffers.create(b"", "cpu:0", pinned=True, chunk_size=1)

    queues.create_queue("cpu:0", "cpu:1", capcity=8)  # type: ignore[call-arg]
    queues.create_queue("cpu:0", "cpu:1", capacity="8")  # type: ignore[arg-type]
    queues.create_mesh(ends, backpressure="drop")  # type: ignore[arg-type]
    pl.P2PMessageQueueOptions(mode="fast")  # type: ignore[arg-type]
    buffers.create(b"", "cpu:0", pined=True)  # type: ignore[call-arg]
    pl.ProcessPoolExecutor().map(abs, [1], chunk_size=2)  # type: ignore[call-arg]


def choices(scheduler: pl.P2PTransferScheduler, a: pl.P2PBuffer, b: pl.P2PBuffer) -> None:
    scheduler.schedule(a, b, priority="high", strategy="host_staged")
    scheduler.schedule(a, b, priority=pl.Priority.LOW, strategy=pl.TransferStrategy("direct"))

    scheduler.schedule(a, b, priority="urgent")  # type: ignore[arg-type]
    scheduler.broadcast(a, [b], strategy="staged")  # type: ignore[arg-type]
    pl.TransferStrategy("fast")  # type: ignore[arg-type]


async def messages(fabric: pl.Fabric) -> None:
    frames: pl.P2PMessageQueue[Frame] = fabric.queues.create_queue("cpu:0", "cpu:1")
    frames.put(Frame())
    assert_type(frames.get(), Frame)
    assert_type(await frames.reader(0).aget(), Frame)
    assert_type(list(frames), list[Frame])
    assert_type(pl.wait([frames])[0].get_nowait(), Frame)
    assert_type(pl.Queue[Frame]().get(), Frame)

    frames.put("frame")  # type: ignore[arg-type]
    await frames.aput_many(["frame"])  # type: ignore[list-item]
    pl.Queue[Frame]().put("frame")  # type: ignore[arg-type]


def messages_of_any_type(given: pl.P2PMessageQueue) -> None:
    made, context = pl.Queue(), pl.get_context("spawn")
    given.put(Frame())
    made.put(1)
    assert_type(given.get(), Any)
    assert_type(made.get(), Any)
    assert_type(context.Queue(), pl.Queue[Any])
    context.Process(target=print)
    pl.ProcessPoolExecutor(2, context)


async def versions(fabric: pl.Fabric, buffer: pl.P2PBuffer) -> None:
    await pl.apublish({}, "policy", delta="auto", version=3, fabric=fabric)
    await pl.asubscribe("policy", wait=60, reconnect=True)
    fabric.coherence.replicate(buffer, "cpu:1", sync="eager")

    await pl.apublish({}, verison=3)  # type: ignore[call-arg]
    pl.publish({}, delta="always")  # type: ignore[arg-type]
    fabric.coherence.subscribe("policy", reconect=True)  # type: ignore[call-arg]
    fabric.coherence.replicate(buffer, "cpu:1", sync="soon")  # type: ignore[arg-type]
    fabric.coherence.prefetch(buffer, priority="urgent")  # type: ignore[arg-type]


async def tensors(batch: Any) -> None:
    torch.to(nest=batch, device=0, priority="high")

    torch.to(batch, "cpu", priority="urgent")  # type: ignore[arg-type]
    await torch.aload("model.safetensors", dtpye=None)  # type: ignore[call-arg]


def names() -> None:
    pl.Fabrik()  # type: ignore[attr-defined]
