"""Queues between processes that see different GPUs."""

import textwrap

import pytest

PROGRAM = """
    import subprocess
    name = f"gpus-{{os.getpid()}}"
    sender = '''
    import sys, numpy as np, peerlane as pl
    with pl.open_queue(sys.argv[1]) as queue, pl.P2PBufferFactory() as factory:
        with factory.create(np.arange(1 << 20), queue.source) as buffer:
            queue.put(buffer)
    '''
    with pl.Fabric() as fabric:
        queue = fabric.queues.create_queue("cuda:0", "cuda:2", name=name)
        visible = {{"CUDA_VISIBLE_DEVICES": {visible!r}}}
        subprocess.run([sys.executable, "-c", sender, name], env=os.environ | visible, check=True)
        with queue.get_nowait() as arrived:
            print(arrived.device, same(arrived, np.arange(1 << 20)), queue.statistics().direct)
            print(stand_in.contexts(), stand_in.calls("cuMemImportFromShareableHandle"))
"""


@pytest.mark.parametrize(
    ("p2p", "visible", "direct"),
    [("ok", "2,0", 1), ("ok", "0", 0), ("none", "0,1,2", 0), ("zeros", "0,1,2", 0)],
)
def test_a_payload_is_direct_where_the_sender_has_a_sound_link(simulate, p2p, visible, direct):
    lines = simulate(textwrap.dedent(PROGRAM.format(visible=visible)), f"--gpus 3 --p2p {p2p}")
    assert lines[-2:] == [f"cuda:2 True {direct}", f"[2] {direct}"]


def test_a_receiver_that_cannot_see_the_gpu_is_refused_and_costs_no_message(simulate):
    code = """
        import pickle
        with pl.Fabric() as fabric:
            queue = fabric.queues.create_queue("cpu", "cuda:1")
            queue.put(np.ones(3))
            if not (pid := os.fork()):
                os.environ["CUDA_VISIBLE_DEVICES"] = "0"
                try:
                    queue.get()
                except pl.DeviceError as error:
                    print("CUDA_VISIBLE_DEVICES" in str(error), flush=True)
                sys.exit()
            os.waitpid(pid, 0)
            print(stand_in.initialized(), queue.get().device)
    """
    assert simulate(code) == ["True", "False cuda:1"]


def test_gpu_memory_is_reused_and_a_message_too_large_for_it_is_an_error(simulate):
    code = """
        with pl.Fabric() as fabric:
            queue = fabric.queues.create_queue("cpu", "cuda:0", mode="direct")
            for size in np.random.default_rng(0).integers(1, 4 * MIB, 100):
                queue.put([np.empty(size, "u1"), np.empty(9)])
                queue.get()
            print(stand_in.calls("cuMemExportToShareableHandle"))
            try:
                queue.put(np.empty(100 * MIB, "u1"))
            except pl.OutOfMemoryError as error:
                print(queue.qsize(), "on cuda:0" in str(error))
    """
    assert simulate(code, STAND_IN_MEMORY=str(64 << 20)) == ["1", "0 True"]


def test_a_message_that_finds_no_room_waits_for_the_next_get(simulate):
    code = """
        with pl.Fabric(memory_limit=4 * MIB) as fabric:
            queue = fabric.queues.create_queue("cpu", "cuda:0")
            queue.put_many([pattern(3 * MIB), b"later"])
            with fabric.pool("cuda:0").allocate(2 * MIB):
                try:
                    queue.get()
                except pl.OutOfMemoryError:
                    print("full")
            print(same(queue.get(), pattern(3 * MIB)), queue.get())
    """
    assert simulate(code) == ["full", "True b'later'"]


def test_a_subscriber_that_cannot_see_the_snapshots_is_told_the_remedy(simulate):
    code = """
        import subprocess
        follower = "import peerlane as pl; pl.Fabric().coherence.subscribe(input())"
        with pl.Fabric() as fabric:
            name, blind = f"weights-{os.getpid()}", os.environ | {"CUDA_VISIBLE_DEVICES": "1"}
            with fabric.coherence.publish(np.ones(3), name, snapshot_device="cuda:0"):
                options = dict(env=blind, input=name, text=True, capture_output=True)
                print(subprocess.run([sys.executable, "-c", follower], **options).stderr)
    """
    assert simulate(code, "--gpus 2")[-1].endswith('publish with snapshot_device="cpu"')
