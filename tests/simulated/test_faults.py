"""A driver that fails hangs nothing, leaks nothing and gives no wrong byte."""

import subprocess
import sys
from pathlib import Path

import pytest
import stand_in

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parent.parent

EVERY_CALL_IN_TURN = """
    import gc, itertools
    logging.disable()
    os.environ["PEERLANE_THREADS"] = "1"
    sent, gpus = pattern((64, 1024)), pl.devices()[:2]
    if {scouted}:  # a scout's findings are kept, so no later fabric probes again
        with pl.Fabric() as fabric:
            fabric.detector.matrix([*gpus, "cpu:0"])
    tools = Toolbox(gpus[0])
    stream = tools.stream()
    foreign = tools.array(sent, stream)

    def scenario(fabric):
        create, scheduler = fabric.buffers.create, fabric.scheduler
        {scenario}

    def attempt(call):
        with pl.Fabric() as fabric:
            stand_in.fail_call(call)
            try:
                assert same(scenario(fabric), sent)
            except pl.PeerlaneError:
                assert same(create_again(fabric), sent)

    def create_again(fabric):
        return fabric.buffers.create(fabric.buffers.create(sent, gpus[0]), gpus[1])

    attempt(0)
    baseline, hit = stand_in.live(), set()
    gc.freeze()
    for _ in range(4):  # the order of calls varies, so a lone one may not be the Nth this time
        for call in itertools.chain(range(1, 40), itertools.count(40, {step})):
            attempt(call)
            gc.collect()
            try:
                wait_until(lambda: stand_in.live() == baseline, 5)
            except AssertionError:
                sys.exit(f"{{stand_in.failed_call()}}, call {{call}}, leaked {{stand_in.live()}}")
            if not stand_in.failed_call():
                break
            hit.add(stand_in.failed_call())
            stand_in.fail_call(0)
            assert not int(cu("CtxGetCurrent"))
        if hit >= set({expected!r}.split()):
            break
    stand_in.fail_call(0)
    tools.close()
    print(*hit)
"""
SCENARIOS = {
    "probe": (
        "return create(sent, gpus[0])",
        "cuMemHostRegister cuMemMap cuStreamCreate cuStreamSynchronize cuMemcpyAsync",
    ),
    "staging": (
        "return create(create(create(sent, gpus[0]), gpus[1], direct=False), 'cpu:0')",
        "cuMemCreate cuMemMap cuMemSetAccess cuMemUnmap cuMemHostRegister cuMemHostUnregister "
        "cuMemcpyAsync cuEventRecord cuEventQuery cuStreamCreate cuStreamDestroy cuCtxPopCurrent",
    ),
    "kernels": (
        """there, order = create(sent.reshape(256, -1).T.copy(), gpus[0]), np.arange(256)[::-1]
        middle = create(strided(there, lambda array: array.T[::-1]), gpus[0])
        scheduler.schedule_blocks(middle, there, order, range(256)).result()
        return there.reshape(sent.shape)""",
        "cuLaunchKernel cuEventRecord cuPointerGetAttributes",
    ),
    "streams": (
        """there = create(pl.wrap(foreign).reshape(64, -1)[::-1], gpus[0])
        Consumed(there, stream)
        target = fabric.buffers.create_empty(gpus[1], (128, 1024))[::2]
        scheduler.schedule(there[::-1], target).order_before(stream)
        scheduler.schedule(target, there, strategy=pl.TransferStrategy(verify=True))
        scheduler.schedule(target, there).result()
        return there""",
        "cuMemcpyBatchAsync cuMemcpy3DPeerAsync cuStreamQuery cuCtxRecordEvent cuStreamGetCtx "
        "cuCtxEnablePeerAccess cuStreamSynchronize",
    ),
}


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.timeout(300)
def test_each_driver_call_may_fail(request, simulate, name):
    scenario, expected = SCENARIOS[name]
    if name == "kernels" and not request.config.getoption("--every-fault"):
        pytest.skip("it takes long, so it is left to make test-kernels")
    # Once it has its memory, a probe repeats the calls of one copy, so a sample meets them all.
    step = 7 if name == "probe" and not request.config.getoption("--every-fault") else 1
    code = EVERY_CALL_IN_TURN.format(
        scenario=scenario, scouted=name != "probe", step=step, expected=expected
    )
    (failed,) = simulate(code, seconds=280, PEERLANE_KERNELS=str(int(name == "kernels")))
    assert set(expected.split()) <= set(failed.split())


def test_a_sticky_error_fails_what_is_pending_and_spares_other_gpus(simulate):
    code = """
        with pl.Fabric() as fabric:
            create, schedule = fabric.buffers.create, fabric.scheduler.schedule
            there, host = create(pattern(64 * MIB), "cuda:0"), np.empty(64 * MIB, "u1")
            peer, tools = create(there, "cuda:1").wait(), Toolbox(there.device)
            array = tools.array(pattern(8), tools.stream())
            Consumed(create(there, "cuda:0"), array.stream)
            schedule(there, host).result()  # a new link waits for the GPU
            stand_in.pause()
            array.fill(1)
            pending = [schedule(there, host), schedule(there, peer), schedule(host, there)]
            pending.append(schedule(array, np.empty(8, "u1")))
            wait_until(lambda: stand_in.queued_bytes() > 0)
            logging.disable()
            stand_in.poison(0)
            stand_in.resume()
            for transfer in pending:
                print(transfer.exception(LIMIT))
            try:
                create(pattern(8), "cuda:0")
            except pl.PeerlaneError as error:
                print(error)
            print(same(create(host, "cuda:1"), host), fabric.scheduler.pending_count)
        sys.stdout.flush()
        os._exit(0)  # what a dead context holds cannot be freed
    """
    *errors, last = simulate(code)
    assert len(errors) == 5, errors
    assert all("ILLEGAL_ADDRESS" in error and "restart" in error for error in errors)
    assert last == "True 0"


def test_a_full_gpu_is_an_error_with_the_sizes_and_a_cache_makes_room(simulate):
    code = """
        with pl.DeviceBufferPool("cuda:0") as first, pl.DeviceBufferPool("cuda:0") as second:
            first.allocate(48 * MIB)
            with second.allocate(48 * MIB):
                try:
                    first.allocate(32 * MIB)
                except pl.OutOfMemoryError as error:
                    print(error)
    """
    (error,) = simulate(code, STAND_IN_MEMORY=str(64 << 20))
    assert "(32.0 MiB) on cuda:0: the GPU's free memory leaves room for 16777216" in error


@pytest.mark.parametrize(
    ("ignored", "test"),
    [
        ("cuStreamWaitEvent", "order_before_returns_at_once"),
        ("cuEventRecord", "read_once_its_stream"),
        ("cuCtxRecordEvent", "not_reused_while_a_stream"),
    ],
)
def test_the_suite_notices_a_missing_wait(monkeypatch, ignored, test):
    monkeypatch.setenv("STAND_IN_IGNORE", ignored)
    selection = [TESTS / "gpu/test_streams.py", "-k", test, "-xq", "-pno:cacheprovider"]
    command = [stand_in.RUN, sys.executable, "-m", "pytest", *selection]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert ended.returncode != 0
    assert f"{test}" in ended.stdout or "stand-in driver:" in ended.stderr


def test_a_full_gpu_can_still_be_offloaded(simulate):
    code = """
        with pl.Fabric() as fabric:
            tools = Toolbox(fabric.devices[0])
            array = tools.array(pattern(7 * MIB), None)
            print(same(fabric.buffers.create(array, "cpu"), pattern(7 * MIB)))
            print(fabric.detector.capability("cuda:0", "cpu").verified)
            tools.close()
    """
    assert simulate(code, STAND_IN_MEMORY=str(8 << 20)) == ["True", "False"]


def test_a_dead_gpu_does_not_stop_host_pools(simulate):
    code = """
        gpu, host = pl.DeviceBufferPool("cuda:0").allocate(1), pl.DeviceBufferPool("cpu:0")
        host.allocate(MIB, pinned=True).numpy()
        stand_in.poison(0)
        print(host.allocate(8 * MIB).nbytes // MIB, host.cleanup() // MIB, flush=True)
        os._exit(0)  # what a dead context holds cannot be freed
    """
    assert simulate(code) == ["8 9"]
