"""What a small CUDA tensor costs the calling thread: `python -m benchmarks.gpu_overhead`.

It counts that thread's CPU time. On the stand-in driver, that shows the share of Python and of the
core, and no speed of a GPU.
"""

import time
from collections.abc import Callable

import torch

import peerlane as pl
from benchmarks.timing import HEADER, KIB, Row, duration, in_turns

_REPEATS = 2000


def cpu_time(call: Callable[[], object]) -> Callable[[], float]:
    def timer() -> float:
        start = time.thread_time()
        for _ in range(_REPEATS):
            call()
        return (time.thread_time() - start) / _REPEATS

    return timer


def rows(fabric: pl.Fabric) -> list[Row]:
    sent = torch.rand(KIB)
    source = sent.cuda()
    ours, theirs = torch.empty_like(source), torch.empty_like(source)
    schedule, queue = fabric.scheduler.schedule, fabric.queues.create_queue("cuda:0", "cuda:0")

    def copy() -> None:
        theirs.copy_(source)
        torch.cuda.synchronize()

    def message() -> torch.Tensor:
        queue.put(source)
        return queue.get()

    calls = {
        "`schedule(tensor, tensor).result()`, 4 KiB": lambda: schedule(source, ours).result(),
        "`put`, `get` and drop of a 4 KiB tensor": message,
        "`copy_` and `synchronize`": copy,
    }
    seconds = in_turns({name: cpu_time(call) for name, call in calls.items()}, rounds=9)
    assert all(torch.equal(each.cpu(), sent) for each in (ours, theirs, message()))
    peer, peer_seconds = seconds.popitem()
    return [
        Row(work, duration(own), peer, duration(peer_seconds), own / peer_seconds, at_most=target)
        for (work, own), target in zip(seconds.items(), (1.3, 5), strict=True)
    ]


def main() -> None:
    if not torch.cuda.is_available():
        print(f"Nothing to measure: PyTorch {torch.__version__} cannot use a GPU here.")
        return
    with pl.Fabric(["cuda:0"]) as fabric:
        print(f"CPU time of the calling thread, on {fabric.devices[0].name}.")
        print("", *HEADER, *rows(fabric), sep="\n")


if __name__ == "__main__":
    main()
