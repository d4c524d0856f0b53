"""What copies on a GPU cost the processor: `python -m benchmarks.gpu_overhead`.

For a small tensor it counts the calling thread's CPU time, and for a long copy that of all threads.
On the stand-in driver, that shows the share of Python and of the core, and no speed of a GPU.
"""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

import peerlane as pl
from benchmarks.timing import GIB, HEADER, KIB, Row, duration, in_turns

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


def long_copy(fabric: pl.Fabric) -> Row:
    source = fabric.buffers.create_empty("cpu", GIB, pinned=True)
    target, shares = fabric.buffers.create_empty("cuda:0", GIB), []
    for _ in range(9):
        start, used = time.perf_counter(), _cpu_seconds()
        fabric.scheduler.schedule(source, target).result()
        shares.append((_cpu_seconds() - used) / (time.perf_counter() - start))
    share = statistics.median(shares)
    work = "all threads, during a copy of 1 GiB from pinned memory"
    return Row(work, f"{share:.1%}", "a whole core", "100%", share, at_most=0.1)


def _cpu_seconds() -> float:
    """Leaves out the thread that plays the GPU on the stand-in."""
    threads = Path("/proc/self/task").iterdir()
    gpus = [each for each in threads if (each / "comm").read_text() == "stand-in GPU\n"]
    nanoseconds = sum(int((each / "schedstat").read_text().split()[0]) for each in gpus)
    return time.process_time() - nanoseconds / 1e9


def main() -> None:
    with pl.Fabric(["cuda:0"]) as fabric:
        print(f"CPU time, on {fabric.devices[0].name}.", "", *HEADER, long_copy(fabric), sep="\n")
        if torch.cuda.is_available():
            print(*rows(fabric), sep="\n")
        else:
            print(f"\nSmall tensors are left out: PyTorch {torch.__version__} cannot use a GPU.")


if __name__ == "__main__":
    main()
