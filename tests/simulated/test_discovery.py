"""Finding GPUs, and leaving them alone until they are used."""

import json
import subprocess
import sys

import numpy as np
import pytest
import stand_in
from safetensors.numpy import save_file

TRY_A_GPU = """
    with pl.Fabric() as fabric:
        print(*fabric.devices, np.sum(fabric.buffers.create(np.ones(3), "cpu:1", pinned=True)))
    try:
        pl.device("cuda:0")
    except pl.DeviceError as error:
        print(error)
"""


def test_without_a_driver_the_host_works_and_the_error_says_so(run_program):
    hide_driver = """
    import ctypes
    load = ctypes.CDLL
    ctypes.CDLL = lambda name, **keys: load("absent" if name == "libcuda.so.1" else name, **keys)
    """
    host, error = run_program(hide_driver + TRY_A_GPU).splitlines()
    assert host == "cpu:0 cpu:1 3.0"
    assert "no NVIDIA driver" in error


@pytest.mark.parametrize(
    ("before", "options", "environment", "cause"),
    [
        ("sys.modules['cuda'] = None", "", {}, 'pip install "peerlane[cuda]"'),
        ("", "--gpus 0", {}, "shows no GPU"),
        ("", "", {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES=''"),
        ("", "--fail 2", {}, "CUDA_ERROR_UNKNOWN"),
    ],
    ids=["no extra", "no GPU", "hidden", "broken driver"],
)
def test_whatever_else_is_missing_is_named(simulate, before, options, environment, cause):
    *_, host, error = simulate(f"\n    {before}{TRY_A_GPU}", options, **environment)
    assert host == "cpu:0 cpu:1 3.0"
    assert cause in error


def test_a_gpu_is_the_same_under_any_order(simulate):
    code = """
        import pickle
        print(*(gpu.uuid for gpu in pl.Fabric().devices))
        print(pickle.dumps(pl.device("cuda:1")).hex())
    """
    uuids, pickled = simulate(code, "--gpus 3")
    code = f"""
        import pickle
        with pl.Fabric() as fabric:
            there = fabric.buffers.create(pattern(8), pickle.loads(bytes.fromhex({pickled!r})))
            print(*(gpu.uuid for gpu in fabric.devices))
            print(there.device, same(fabric.buffers.create(there, "cuda:1"), pattern(8)))
    """
    reordered = simulate(code, "--gpus 3", CUDA_VISIBLE_DEVICES="1,0")
    assert reordered == [" ".join(uuids.split()[1::-1]), "cuda:0 True"]


def test_only_the_gpus_that_are_used_get_a_context(simulate):
    code = """
        with pl.Fabric() as fabric:
            fabric.detector.matrix(["cpu:0", *fabric.devices])
            pinned = fabric.buffers.create(pattern(MIB), "cpu:0", pinned=True)
            wrapped = pl.wrap(pattern(MIB), pin=True)
            fabric.buffers.pool_statistics()
            print(stand_in.initialized())
            copies = [fabric.buffers.create(each, "cuda:2") for each in (pinned, wrapped)]
            print(stand_in.contexts(), *(copy.transfer.plan.kind for copy in copies))
            del pinned, wrapped, copies
    """
    assert simulate(code, "--gpus 4") == ["False", "[2] direct direct"]


FORKING = """
        fabric = pl.Fabric()
        def in_child(work):
            if pid := os.fork():
                assert os.waitpid(pid, 0)[1] == 0
                return
            signal.alarm(60)
            for step in work:
                try:
                    print(step())
                except pl.PeerlaneError as error:
                    print(error)
            fabric.close()
            sys.exit()
        def through(device, **options):
            return same(fabric.buffers.create(pattern(MIB), device, **options), pattern(MIB))
"""


def test_a_child_can_use_cuda_after_its_parent_has_looked_at_the_gpus(simulate):
    code = """
        fabric.detector.matrix(fabric.devices)
        in_child([lambda: through("cuda:1")])
    """
    assert simulate(FORKING + code) == ["True"]


def test_after_a_late_fork_the_host_works_and_gpus_name_the_remedy(simulate):
    code = """
        there = fabric.buffers.create(pattern(32 * MIB), "cuda:0")
        pinned = fabric.buffers.create(there, "cpu:0", pinned=True)
        on_gpus = [there.numpy, lambda: through("cuda:0"), lambda: through("cuda:1")]
        on_gpus += [lambda: fabric.scheduler.schedule(pinned, there)]
        on_host = [lambda: through("cpu:1", pinned=True), lambda: same(pinned, pattern(32 * MIB))]
        in_child(on_gpus + on_host)
        print(same(there, pinned))
        there.close(), pinned.close(), fabric.close()
    """
    lines = simulate(FORKING + code)
    assert ["'spawn'" in line for line in lines[:4]] == [True] * 4
    assert lines[4:] == ["True"] * 3


def test_a_living_child_holds_no_gpu_memory(simulate):
    code = """
        with pl.DeviceBufferPool("cuda:0") as pool:
            buffer, (ready, go) = pool.allocate(4 * MIB), os.pipe()
            if not (pid := os.fork()):
                os._exit(len(os.read(ready, 1)))
            buffer.close()
            print(pool.cleanup() // MIB)
            os.write(go, b".")
            os.waitpid(pid, 0)
    """
    assert simulate(code) == ["4"]


def test_visible_devices_may_change_until_a_gpu_has_been_named(simulate):
    code = """
        earlier = pl.devices()[:2]
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        with pl.DeviceBufferPool("cuda:0") as pool:
            print(pool.allocate(1).device.uuid == earlier[1].uuid)
        try:
            pl.DeviceBufferPool(earlier[0]).allocate(1)
        except pl.DeviceError as error:
            print("CUDA_VISIBLE_DEVICES" in str(error))
    """
    assert simulate(code) == ["True", "True"]


@pytest.mark.parametrize("options", ["--gpus 1", "--gpus 3 --p2p zeros"])
@pytest.mark.slow
def test_the_bench_command_verifies_on_gpus_and_names_them(tmp_path, options):
    save_file({"a": np.arange(1 << 20), "b": np.ones(3)}, tmp_path / "model.safetensors")
    command = [sys.executable, "-m", "peerlane", "bench", tmp_path / "model.safetensors", "--json"]
    ended = subprocess.run(
        [stand_in.RUN, *options.split(), *command], capture_output=True, timeout=90
    )
    report = json.loads(ended.stdout)
    assert (ended.returncode, report["verified"]) == (0, True)
    assert b"leaked" not in ended.stderr
    assert "host -> cuda:0" in [row["name"] for row in report["results"]]
    assert "simulated" in report["devices"]["cuda:0"]
