"""Closing, exiting, Ctrl-C and leaks."""

import logging

import numpy as np
import pytest
from helpers import LIMIT, MIB, pattern, same

import peerlane as pl

COMPONENTS = {
    pl.Fabric: lambda fabric: fabric.buffers.create(pattern(8), "cpu:1"),
    pl.P2PBufferFactory: lambda factory: factory.create(pattern(8), "cpu:1"),
    pl.P2PTransferScheduler: lambda scheduler: scheduler.schedule(pattern(8), pattern(8)),
    pl.P2PCapabilityDetector: lambda detector: detector.capability("cpu:0", "cpu:1"),
    pl.DeviceBufferPool: lambda pool: pool.allocate(8),
}


@pytest.mark.parametrize(("kind", "use"), COMPONENTS.items())
def test_every_component_works_alone_logs_and_closes(kind, use, caplog):
    arguments = ["cpu:0"] if kind is pl.DeviceBufferPool else []
    with (
        caplog.at_level(logging.DEBUG),
        kind(*arguments, logger=logging.getLogger("own")) as component,
    ):
        kept = use(component), use(component)
    component.close()
    assert {record.name for record in caplog.records} == {"own"}
    with pytest.raises(pl.ClosedError, match="is closed"):
        use(component)
    assert all(repr(each) for each in (component, *kept))


def test_closing_finishes_what_can_run_and_cancels_what_cannot(gate):
    with pl.Fabric() as fabric:
        copy = fabric.buffers.create(fabric.buffers.create(pattern(64 * MIB), "cpu:0"), "cpu:1")
        middle = np.zeros(8, np.uint8)
        stuck = [
            fabric.scheduler.schedule(pattern(8), middle, after=gate),
            fabric.scheduler.schedule(middle, middle.copy()),
        ]
    assert copy.transfer.done()
    assert same(copy, pattern(64 * MIB))
    assert [transfer.cancelled() for transfer in stuck] == [True, True]
    gate.set_result(None)
    assert not middle.any()


def test_what_was_passed_in_stays_open(fabric):
    pl.P2PBufferFactory(fabric.detector, scheduler=fabric.scheduler).close()
    assert same(fabric.buffers.create(pattern(MIB), "cpu:1"), pattern(MIB))


def test_a_transfer_outlives_a_scheduler_that_is_dropped(gate):
    target = np.zeros(4 * MIB, np.uint8)
    transfer = pl.P2PTransferScheduler().schedule(
        pattern(4 * MIB), target, 0, 0, None, "host_staged", after=gate
    )
    pl.P2PTransferScheduler().close()
    gate.set_result(None)
    transfer.result(LIMIT)
    assert same(target, pattern(4 * MIB))


def test_importing_starts_nothing_and_loads_nothing_heavy(run_program):
    code = """
        from peerlane import *
        assert "Fabric" in dir(pl) and Fabric is pl.Fabric and not hasattr(pl, "Fabrik")
        heavy = {"torch", "asyncio", "ml_dtypes", "rich"}
        print(threading.active_count(), *heavy & set(sys.modules))
    """
    assert run_program(code) == "1"


def test_closed_fabrics_leave_no_thread_descriptor_or_mapping(run_program):
    code = """
        import gc, time
        gc.disable()
        def footprint():
            mappings = open("/proc/self/maps").read().count("peerlane (deleted)")
            return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), mappings
        before, kept = footprint(), []
        for kind in ["direct", "host_staged", "streaming", "memory_mapped"] * 5:
            with pl.Fabric() as fabric:
                source = fabric.buffers.create(np.ones(2 * MIB), "cpu:1")
                target = fabric.pool("cpu:0").allocate_memory_mapped(source.nbytes).view("f8")
                kept += [fabric, fabric.scheduler.schedule(source, target, strategy=kind)]
                fabric.scheduler.schedule(source[1:], source, strategy=kind)
                assert footprint() > before
                del source, target
        deadline = time.monotonic() + 30  # a joined thread takes a moment to leave /proc
        while footprint() != before and time.monotonic() < deadline:
            os.sched_yield()
        print(footprint() == before or (before, footprint()))
    """
    assert run_program(code) == "True"


def test_exit_lets_writes_land_and_waits_for_no_future(run_program, tmp_path):
    code = f"""
        fabric = pl.Fabric()
        file = fabric.pool("cpu:0").allocate_memory_mapped(64 * MIB, "{tmp_path}/file")
        source = fabric.buffers.create(np.ones(64 * MIB, "u1"), "cpu:1")
        exports = source.numpy(), memoryview(source), source.__dlpack__()
        fabric.scheduler.schedule(source, file).add_done_callback(lambda _: print("landed"))
        fabric.scheduler.schedule(source, np.empty(64 * MIB, "u1"), after=Future())
    """
    assert run_program(code) == "landed"
    assert np.fromfile(tmp_path / "file", np.uint8).all()


@pytest.mark.parametrize("attempt", range(5))
def test_exit_survives_daemon_threads_inside_peerlane(run_program, attempt):
    code = """
        import time
        fabric, busy = pl.Fabric(), threading.Barrier(5)
        def churn(size):
            source = np.ones(size, "u1")
            busy.wait(30)
            while True:
                first = fabric.buffers.create(source, "cpu:0", pooled=False)
                fabric.buffers.create(first, "cpu:1").numpy()
        for size in (100, 100_000, MIB, 8 * MIB):
            threading.Thread(target=churn, args=[size], daemon=True).start()
        busy.wait(30)
        while fabric.scheduler.statistics().transfers < 50:
            time.sleep(0)
        print("leaving")
    """
    assert run_program(code) == "leaving"


@pytest.mark.parametrize(
    "wait",
    [
        "transfer.result()",
        "buffer.numpy()",
        "np.asarray(buffer)",
        "memoryview(buffer)",
        "list(buffer.chunks())",
        "fabric.scheduler.wait_for_device('cpu:0')",
        "fabric.buffers.create(buffer, 'cpu:1', asynchronous=False)",
        "fabric.close()",
    ],
)
def test_ctrl_c_interrupts_every_wait(run_program, wait):
    code = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def interrupt_once_waiting(main=threading.get_ident()):
            while sys._current_frames()[main].f_code.co_name != "block":
                os.sched_yield()
            os.kill(os.getpid(), signal.SIGINT)
        try:
            with pl.Fabric() as fabric:
                buffer = fabric.pool("cpu:0").allocate_streaming(256 * MIB, 256 * MIB)
                source, slowly = np.zeros(256 * MIB, "u1"), pl.TransferStrategy(chunk_size=1)
                transfer = fabric.scheduler.schedule(source, buffer, strategy=slowly)
                threading.Thread(target=interrupt_once_waiting).start()
                {wait}
        except KeyboardInterrupt:
            print(transfer.cancelled(), fabric.scheduler.pending_count)
    """
    assert run_program(code) == "True 0"


def test_transfers_need_no_gil(run_program):
    code = """
        import time
        sys.setswitchinterval(1000)
        scheduler, gate = pl.P2PTransferScheduler(), Future()
        arrays = [np.full(8 * MIB, not index, "u1") for index in range(4)]
        for source, target in zip(arrays, arrays[1:]):
            last = scheduler.schedule(source, target, strategy="host_staged", after=gate)
        gate.set_result(None)
        deadline = time.monotonic() + 30
        while last.progress < 1 and time.monotonic() < deadline:  # this loop never lets go of it
            pass
        print(last.progress, arrays[-1].all())
    """
    assert run_program(code) == "1.0 True"


@pytest.mark.parametrize(
    "ending",
    [
        "multiprocessing.get_context('fork').Process(target=write).start()",
        "scheduler.schedule(source, source.copy()).add_done_callback(write)",
    ],
    ids=["in a worker process", "from a callback"],
)
def test_a_last_write_lands(run_program, tmp_path, ending):
    code = f"""
        import multiprocessing
        scheduler, source = pl.P2PTransferScheduler(), np.ones(64 * MIB, "u1")
        file = pl.DeviceBufferPool("cpu").allocate_memory_mapped(64 * MIB, "{tmp_path}/file")
        write = lambda *_: scheduler.schedule(source, file)
        {ending}
    """
    run_program(code)
    assert np.fromfile(tmp_path / "file", np.uint8).all()


def test_numpy_does_not_swallow_what_a_signal_handler_raises(run_program):
    code = """
        buffer = pl.wrap(np.zeros(1))
        pl.P2PTransferScheduler().schedule(np.ones(1), buffer, after=Future())
        def leave_once_waiting(_, frame):
            if frame.f_code.co_name == "block":
                signal.setitimer(signal.ITIMER_REAL, 0)
                print("leaving")
                sys.exit()
        signal.signal(signal.SIGALRM, leave_once_waiting)
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        np.asarray(buffer)
    """
    assert run_program(code) == "leaving"
