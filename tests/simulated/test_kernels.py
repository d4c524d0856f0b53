"""When the kernels are used, how few launches they need, and what happens when one is wrong."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import stand_in

ROOT = Path(__file__).parents[2]
DOCTOR = [sys.executable, "-m", "peerlane", "doctor", "--json"]
BY_KERNEL = "a kernel copies the short runs"
BY_CALLS = "the driver's copy calls move the short runs, since "

PROGRAM = """
def main(fabric):
    create, empty, scheduler = fabric.buffers.create, fabric.buffers.create_empty, fabric.scheduler
    def launches(request):
        before = stand_in.launches()
        request().result(LIMIT)
        return stand_in.launches() - before
    def how(transfer):
        transfer.result(LIMIT)
        return transfer.plan.reason.partition("each way; ")[2] or "no short runs"
{}
with pl.Fabric() as fabric:
    main(fabric)
"""
BOTH_KERNELS = """
    sent, order = pattern((256, 256), "u2"), np.random.default_rng(0).permutation(256)
    source, target = create(sent, "cuda:0"), empty("cuda:0", sent.shape, "u2")
    print(how(scheduler.schedule(strided(source, np.transpose), target)))
    assert same(target, sent.T)
    print(how(scheduler.schedule_blocks(source, target, order, range(256))))
    assert same(target, sent[order])
"""


@pytest.fixture
def run(simulate):
    def run(code, *options, **environment):
        body = textwrap.indent(textwrap.dedent(code), "    ")
        return simulate(PROGRAM.format(body), *options, **environment)

    return run


@pytest.fixture
def every_fault(request):
    if not request.config.getoption("--every-fault"):
        pytest.skip("it takes long, so it is left to make test-kernels")


def test_a_hundred_thousand_small_blocks_take_at_most_200_launches(run):
    code = """
        layers, blocks, rng = 32, 3125, np.random.default_rng(0)
        taken, placed = rng.permutation(blocks), rng.permutation(blocks)
        caches = [empty("cpu", (layers, blocks, 512), "u8", pinned=True)]
        caches += [empty(gpu, caches[0].shape, "u8") for gpu in ("cuda:0", "cuda:1")]
        numbers = np.arange(layers * blocks).reshape(layers, blocks)
        caches[0].numpy()[:] = numbers[:, :, None]
        for source, target in zip(caches, caches[1:]):
            fabric.buffers.connect(source.device, target.device)
            ends = ([cache[layer] for layer in range(layers)] for cache in (source, target))
            print(launches(lambda: scheduler.schedule_blocks(*ends, taken, placed)))
            numbers[:, placed] = numbers[:, taken]
        assert all((target[i].numpy() == numbers[i, :, None]).all() for i in range(layers))
    """
    to_gpu, between_gpus = map(int, run(code))
    assert 0 < to_gpu <= 200
    assert 0 < between_gpus <= 200


def test_a_transposed_matrix_takes_at_most_50_launches(run):
    code = """
        sent = pattern((4096, 4096), "u2")
        source, transposed = create(sent, "cuda:0").wait(), sent.T.copy()
        for device, pinned in (("cuda:0", False), ("cpu", True), ("cpu", False)):
            fabric.buffers.connect("cuda:0", device)
            target = empty(device, sent.shape, "u2", pinned=pinned)
            print(launches(lambda: scheduler.schedule(strided(source, np.transpose), target)))
            assert same(target, transposed)
    """
    assert [0 < int(count) <= 50 for count in run(code)] == [True] * 3


def test_what_takes_a_kernel_and_what_takes_copy_calls(run):
    code = """
        logging.disable()
        host, gpu = empty("cpu", 16 * MIB, pinned=True), empty("cuda:0", 16 * MIB)
        def blocks(size, numbers, layers=1):
            caches = host.reshape(layers, -1, size), gpu.reshape(layers, -1, size)
            ends = ([cache[layer] for layer in range(layers)] for cache in caches)
            return scheduler.schedule_blocks(*ends, numbers, numbers)
        def columns(width):
            return scheduler.schedule(host.numpy().reshape(-1, 2 * width)[:200, :width], gpu)
        for transfer in (
            blocks(16 * KIB, range(0, 200, 2)),
            blocks(32 * KIB, range(0, 200, 2)),
            blocks(4 * KIB, range(0, 20, 2)),
            blocks(4 * KIB, range(200)),
        ):
            print(how(transfer))
        print(launches(lambda: blocks(4 * KIB, range(0, 20, 2), layers=32)))
        print(columns(KIB).plan.kind, columns(64).plan.kind)
    """
    assert run(code) == [BY_KERNEL, *["no short runs"] * 3, "1", "direct host_staged"]


def test_the_setting_turns_kernels_off_and_a_wrong_one_is_named(run):
    code = """
    assert stand_in.calls("cuModuleLoadData") == 0
    os.environ["PEERLANE_KERNELS"] = "no"
    try:
        create(strided(source, np.transpose), "cpu")
    except ValueError as error:
        print(error)
    """
    *reasons, error = run(BOTH_KERNELS + code, PEERLANE_KERNELS="0")
    assert reasons == [BY_CALLS + "PEERLANE_KERNELS=0 turns kernels off"] * 2
    assert error == "PEERLANE_KERNELS must be a whole number from 0 up, not 'no'"


def test_a_trial_serves_later_processes_but_one_that_cannot_run_does_not(run):
    no_helper = "\n    pl.device('cuda:0'); sys.executable = '/bin/false'" + BOTH_KERNELS
    assert run(no_helper)[0].startswith(BY_CALLS + "the kernels could not be tried")
    assert run(BOTH_KERNELS) == run(no_helper) == [BY_KERNEL] * 2


def test_copy_calls_serve_where_a_kernel_cannot_be_set_up(run, every_fault):
    assert "could not be tried (cuModuleLoadData" in run(BOTH_KERNELS, STAND_IN_JIT="0")[0]
    *_, strides, blocks = run(BOTH_KERNELS, PEERLANE_PINNED_LIMIT=str(5 << 20))
    assert (strides, "PEERLANE_PINNED_LIMIT" in blocks) == (BY_KERNEL, True)
    assert "could not be set up (cuModuleLoadData" in run(BOTH_KERNELS, STAND_IN_JIT="0")[0]


def test_no_kernel_touches_memory_that_is_shut_to_its_gpu(run):
    """As PyTorch's expandable segments are, until it has opened them."""
    code = """
        backend, sent = fabric.devices[1].backend, pattern((256, 256))
        source, tools = create(sent, "cuda:0"), Toolbox(fabric.devices[1])
        arena = backend.memory.reserve(2 * MIB)
        fabric.buffers.connect("cuda:0", "cuda:1")
        users, backend.memory.users = backend.memory.users, {backend}
        backend.memory.commit(arena.address, 2 * MIB)
        backend.memory.users = users
        for array in Array(arena.address, sent.size, None), tools.array(sent.ravel(), None):
            print(how(scheduler.schedule(strided(source, np.transpose), array)))
            assert same(pl.wrap(array), sent.T.ravel())
        tools.close()
    """
    assert run(code) == [BY_CALLS + "a kernel cannot reach one of the arrays", BY_KERNEL]


def test_an_urgent_kernel_overtakes_and_the_rest_can_be_cancelled(run):
    code = """
        host, gpu = empty("cpu", (8192, KIB), pinned=True), empty("cuda:0", (8192, KIB))
        def move(numbers, **manner):
            return scheduler.schedule_blocks(host, gpu, numbers, numbers, **manner)
        move(range(0, 200, 2)).result(LIMIT)
        before = stand_in.launches()
        stand_in.pause()
        bulk = move(range(0, 8192, 2), strategy=pl.TransferStrategy(chunk_size=64 * KIB))
        wait_until(lambda: stand_in.launches() - before == 16)
        urgent = move(range(1, 200, 2), priority="critical")
        wait_until(lambda: stand_in.urgent_copies() == 1)
        cancel = threading.Thread(target=bulk.cancel)
        cancel.start()
        wait_until(lambda: "jobs.py" in sys._current_frames()[cancel.ident].f_code.co_filename)
        stand_in.resume()
        cancel.join(LIMIT), urgent.result(LIMIT)
        print(bulk.cancelled(), bulk.progress)
    """
    assert run(code) == ["True 0.25"]


def test_order_before_commits_a_kernel_while_its_table_fits(run):
    code = """
        count, tools = 200_000, Toolbox(fabric.devices[0])
        writer, reader = tools.stream(), tools.stream()
        source, order = create(pattern((count, 8)), "cuda:0"), np.arange(count)[::-1]
        targets = [empty("cuda:0", source.shape) for _ in range(3)]
        scheduler.schedule_blocks(source, targets[0], order[:99], range(99)).result(LIMIT)
        writer.hold()
        for target in targets[:2]:
            transfer = scheduler.schedule_blocks(source, target, order, range(count), stream=writer)
            try:
                print(transfer.order_before(reader, 0.05))
            except TimeoutError:
                print("timed out")
        scheduler.schedule_blocks(source, targets[2], order, range(count)).result(LIMIT)
        writer.release()
        print(all(same(target, pattern((count, 8))[::-1]) for target in targets))
        tools.close()
    """
    assert run(code, "--driver 12000") == ["None", "timed out", "True"]


def test_neither_ctrl_c_nor_a_copy_waits_for_kernels_that_cannot_load_yet(run):
    code = """
        tools, sent = Toolbox(fabric.devices[0]), pattern((16, 16))
        target = create(source := create(sent, "cuda:0"), "cuda:0").wait()
        def transpose():
            return how(scheduler.schedule(strided(source, np.transpose), target))
        host, wide = create(pattern((256, 1024)), "cpu", pinned=True), empty("cuda:0", (256, 512))
        scheduler.schedule(np.zeros(wide.shape, "u1"), wide).result(LIMIT)
        def columns():
            (transfer := scheduler.schedule(host.numpy()[:, :512], wide)).result(LIMIT)
            return transfer.plan.kind
        def interrupt():
            wait_until(lambda: stand_in.calls("cuModuleLoadData"))
            os.kill(os.getpid(), signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        (stream := tools.stream()).hold()
        try:
            threading.Thread(target=interrupt).start()
            print(transpose())
        except KeyboardInterrupt:
            os.environ["PEERLANE_PROBE_TIMEOUT"] = "1"
        print(transpose(), transpose(), same(target, sent.T), columns(), sep="\\n")
        stream.release()
        wait_until(lambda: "a kernel copies" in transpose())
        print(stand_in.calls("cuModuleLoadData"), columns())
        tools.close()
    """
    loading = BY_CALLS + "the kernels are still loading"
    assert run(code) == [loading, loading, "True", "host_staged", "1 direct"]


def plant(folder, sound, faulty):
    """Builds the kernels with one piece of their source replaced, and returns the library."""
    source = (ROOT / "native/kernels/copies.cu").read_text()
    assert source.count(sound) == 1
    (folder / "kernels").mkdir()
    (folder / "kernels/copies.cu").write_text(source.replace(sound, faulty))
    command = [stand_in.RUN.with_name("build-kernels"), folder / "faulty.so", "-O0", "-I", folder]
    subprocess.run(command, check=True, timeout=60)
    return str(folder / "faulty.so")


WRONG_BYTES, MISALIGNED = "gave other bytes", "CUDA_ERROR_MISALIGNED_ADDRESS"
FAULTS = {
    "runs, off by one": ("size - tail, lane", "size - tail + 1, lane", WRONG_BYTES),
    "runs, misaligned": ("head = -run.target & (width - 1)", "head = 0", MISALIGNED),
    "strided, off by one": ("k * threads < count", "k * threads < count - 1", WRONG_BYTES),
    "strided, misaligned": (
        "with_type_of_width(array.width",
        "with_type_of_width(array.width == 8 ? 16 : array.width",
        MISALIGNED,
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_trial(run, tmp_path, fault):
    *change, symptom = FAULTS[fault]
    warning, _, reason = run(BOTH_KERNELS, STAND_IN_KERNELS=plant(tmp_path, *change))
    assert warning.startswith("WARNING short runs from cuda:0 to cuda:0 are slow")
    assert reason.startswith(f"{BY_CALLS}the kernel copy_{fault.partition(',')[0]}")
    assert symptom in reason


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_contract(monkeypatch, tmp_path, fault, every_fault):
    *change, symptom = FAULTS[fault]
    monkeypatch.setenv("STAND_IN_KERNELS", plant(tmp_path, *change))
    # Only this process gets the faulty kernels, so that they pass the trial in its helper.
    test = "test_blocks" if fault.startswith("runs") else "test_strided"
    chosen = f"{ROOT}/tests/contract/test_short_runs.py"
    program = textwrap.dedent(f"""
        import ctypes, os, pytest
        ctypes.CDLL("libcuda.so.1")
        del os.environ["STAND_IN_KERNELS"]
        options = "-xq", "--tb=line", "-pno:cacheprovider"
        pytest.main([{chosen!r}, "-k", "{test} and pinned", *options])
    """)
    command = [stand_in.RUN, sys.executable, "-c", program]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert ("assert False" if symptom is WRONG_BYTES else symptom) in ended.stdout


def test_a_kernel_that_hangs_costs_one_timeout(run, tmp_path, every_fault):
    library = plant(tmp_path, "index += groups) {", "index += 0) {")
    printed = run(BOTH_KERNELS, STAND_IN_KERNELS=library, PEERLANE_PROBE_TIMEOUT="1")
    assert printed[-1].startswith(BY_CALLS + "a kernel did not end within 1 s")


def test_the_doctor_renews_a_verdict(run, tmp_path, every_fault):
    def doctor(*settings):
        command = [stand_in.RUN, "env", "CUDA_VISIBLE_DEVICES=0", *settings, *DOCTOR]
        report = json.loads(subprocess.run(command, capture_output=True, timeout=100).stdout)
        return next(check["status"] for check in report["checks"] if check["name"] == "kernels")

    library = plant(tmp_path, *FAULTS["runs, misaligned"][:2])
    assert doctor(f"STAND_IN_KERNELS={library}") == "failed"
    assert "an earlier process found that" in run(BOTH_KERNELS)[-1]
    assert (doctor(), run(BOTH_KERNELS)) == ("ok", [BY_KERNEL] * 2)
