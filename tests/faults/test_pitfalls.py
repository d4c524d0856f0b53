"""What goes wrong in other libraries, where no component's own tests show it."""

import sys

import numpy as np
import stand_in
from helpers import LIMIT, pattern, same


def test_killing_every_process_leaves_nothing_and_frees_the_names(run_program, tmp_path):
    code = """
        import contextlib, pathlib
        from faults.scenario import LARGE
        name, sockets = f"doomed-{os.getpid()}", set()

        def hold_everything(report):
            fabric = pl.Fabric()
            queue = fabric.queues.create_queue("cpu:0", "cpu:1", name=name)
            publisher = fabric.coherence.publish([LARGE[0]], name)
            file = fabric.pool("cpu:0").allocate_memory_mapped(MIB)
            buffer = fabric.buffers.create(LARGE[0], "cpu:1")
            queue.put(fabric.share(buffer))
            if os.fork():
                signal.pause()
            held = fabric.open(pl.open_queue(name).get()), fabric.coherence.subscribe(name)
            os.write(report, b"."), signal.pause()

        def sockets_of(pid):
            for fd in pathlib.Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(FileNotFoundError):  # the server is just closing it
                    yield os.readlink(fd).partition("socket:[")[2][:-1]

        for _ in range(50):
            ready, report = os.pipe()
            if not (pid := os.fork()):
                os.setsid(), hold_everything(report)
            os.close(report)
            assert os.read(ready, 1)
            sockets.update(sockets_of(pid))
            os.killpg(pid, signal.SIGKILL), os.waitpid(pid, 0)
            assert not os.read(ready, 1)
            os.close(ready)
        listed = pathlib.Path("/proc/net/unix").read_text().splitlines()
        print([line for line in listed if "peerlane" in line and line.split()[6] in sockets])
        print([each for each in os.listdir("/dev/shm") if "peerlane" in each])
    """
    assert run_program(code, TMPDIR=str(tmp_path)).split() == ["[]", "[]"]
    assert not list(tmp_path.iterdir())


def test_the_work_of_a_version_does_not_follow_the_number_of_its_tensors(fabric):
    def calls_and_transfers(count):
        sizes = np.random.default_rng(0).integers(1, 200, count)
        weights = np.split(flat := pattern(sizes.sum()), sizes.cumsum()[:-1])
        into = [np.empty_like(each) for each in weights]
        publisher = fabric.coherence.publish(weights)
        subscriber = fabric.coherence.subscribe(publisher.handle, into)
        for _ in range(3):
            flat += 1
            events, before = [], fabric.scheduler.statistics().transfers
            sys.setprofile(lambda frame, event, _: events.append(event))  # noqa: B023
            try:
                publisher.update(), subscriber.pull(LIMIT)
            finally:
                sys.setprofile(None)
            assert same(np.concatenate(into), flat)
        return events.count("call"), fabric.scheduler.statistics().transfers - before

    (few_calls, few_transfers), (calls, transfers) = map(calls_and_transfers, (20, 20_000))
    assert calls < 2 * few_calls
    assert transfers == few_transfers


def test_gpu_tensors_outlast_a_sender_that_exits_and_nobody_prints(run_program):
    code = """
        import multiprocessing
        from helpers import LIMIT, pattern, same

        def send():
            fabric = pl.Fabric()
            buffer = fabric.buffers.create(pattern(MIB), "cuda:0")
            there.put((buffer, fabric.share(buffer)))
            back.get(timeout=LIMIT)

        with pl.Fabric() as fabric:
            there = fabric.queues.create_queue("cuda:0", "cuda:0")
            back = fabric.queues.create_queue("cpu", "cpu")
            (sender := multiprocessing.get_context("fork").Process(target=send)).start()
            message, handle = there.get(timeout=LIMIT)
            with message, fabric.open(handle) as shared:
                back.put(None), sender.join(LIMIT)
                print(sender.exitcode, same(message, pattern(MIB)), same(shared, pattern(MIB)))
    """
    printed = run_program(code, launcher=[stand_in.RUN, "--gpus", "1"], CUDA_VISIBLE_DEVICES="0")
    assert printed == "0 True True"


def test_expandable_segments_are_copied_into_memory_that_can_be_shared(run_program):
    """They are pieces of virtual memory side by side, which may have no handle to export."""
    code = """
        from cuda.bindings import driver
        from cuda_helpers import Array, cu, current
        from helpers import LIMIT, pattern, same

        sent, piece = pattern(3 * MIB), 2 * MIB
        kind, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for place in (kind.location, access.location):
            place.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE

        with pl.Fabric() as fabric, current(fabric.devices[0]):
            start = int(cu("MemAddressReserve", 2 * piece, 0, 0, 0))
            for address in (start, start + piece):
                cu("MemMap", address, piece, 0, handle := cu("MemCreate", piece, kind, 0), 0)
                cu("MemRelease", handle), cu("MemSetAccess", address, piece, [access], 1)
            tensor = pl.wrap(Array(start, sent.nbytes, None))
            fabric.scheduler.schedule(sent, tensor).result(LIMIT)

            queue = fabric.queues.create_queue("cuda:0", "cuda:0")
            queue.put(tensor)
            cu("MemUnmap", start, piece), cu("MemUnmap", start + piece, piece)
            cu("MemAddressFree", start, 2 * piece)
            print(same(queue.get(), sent), queue.statistics().direct)
    """
    printed = run_program(code, launcher=[stand_in.RUN, "--gpus", "1"], CUDA_VISIBLE_DEVICES="0")
    assert printed == "True 1"


def test_a_slow_transfer_and_the_statistics_show_its_route(fabric, monkeypatch):
    monkeypatch.setenv("PEERLANE_P2P", "0")
    source, target = (fabric.buffers.create_empty(id, 1 << 20) for id in ("cpu:1", "cpu:2"))
    transfer = fabric.scheduler.schedule(source, target)
    transfer.result(LIMIT)
    assert (transfer.plan.kind, "PEERLANE_P2P=0" in transfer.plan.reason) == ("host_staged", True)
    links = fabric.scheduler.statistics().links
    used = {(link.source.id, link.target.id) for link in links if link.bytes}
    assert used == {edge[:2] for edge in transfer.plan.routes[0].edges}
