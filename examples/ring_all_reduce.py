"""Sums a tensor over one process for each device, by passing its chunks round a ring."""

import multiprocessing

import torch

import peerlane as pl

SIZE = 1_000_003


def all_reduce(tensor, rank: int, ranks: int, inbox, outbox) -> None:
    """In place. Each rank sends under twice the tensor's size, however many ranks there are."""
    chunks = tensor.view(-1).tensor_split(ranks)
    for step in range(2 * (ranks - 1)):
        outbox.put(chunks[(rank - step) % ranks])
        mine, theirs = chunks[(rank - step - 1) % ranks], inbox.get(timeout=120)
        if step < ranks - 1:
            mine.add_(theirs)  # on the first lap, each chunk gathers its sum,
        else:
            mine.copy_(theirs)  # and on the second, the sum reaches everybody


def work(rank: int, ranks: int, inbox: pl.P2PMessageQueue, outbox: pl.P2PMessageQueue) -> None:
    device = outbox.source
    numbers = torch.arange(SIZE, device=device.id if device.kind == "cuda" else "cpu")
    tensor = numbers * (rank + 1)
    all_reduce(tensor, rank, ranks, inbox, outbox)
    assert torch.equal(tensor, numbers * sum(range(1, ranks + 1))), f"rank {rank} has a wrong sum"


if __name__ == "__main__":
    devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices += [f"cpu:{index}" for index in range(3 - len(devices))]  # so that there are three
    with pl.Fabric(devices) as fabric:
        ring = fabric.queues.create_ring(devices)  # ring[i] leads from device i to the next
        spawn = multiprocessing.get_context("spawn")
        workers = [
            spawn.Process(target=work, args=(rank, len(ring), ring[rank - 1], ring[rank]))
            for rank in range(len(ring))
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        assert not any(worker.exitcode for worker in workers)
        for queue in ring:
            print(f"{queue.source} sent {queue.statistics().bytes:,} bytes to {queue.destination}")
    print(f"all {len(devices)} ranks have the sum")
