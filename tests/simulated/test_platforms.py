"""Machines and bindings that differ from a plain card in a PCIe slot."""

import subprocess
import sys

import pytest
import stand_in


@pytest.mark.parametrize(("release", "capable"), [("6.8.0", 1), ("6.6.87-microsoft-standard", 0)])
def test_network_cards_can_register_a_pool_except_under_wsl(simulate, release, capable):
    program = f"""
        import os
        from unittest import mock
        from cuda.bindings import driver as cu

        cu.cuInit(0)
        cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(0)[1])
        system = os.uname_result((*os.uname()[:2], {release!r}, *os.uname()[3:]))
        with mock.patch("os.uname", return_value=system):
            pl.device("cuda:0")
        with pl.Fabric() as fabric, fabric.buffers.create_empty("cuda:0", 8, "uint8") as buffer:
            address = buffer.__cuda_array_interface__["data"][0]
            question = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE
            print(*map(int, cu.cuPointerGetAttribute(question, address)))
    """
    assert simulate(program) == [f"0 {capable}"]


def test_mig_instances_are_told_apart_with_the_bindings_for_cuda_12(simulate):
    program = """
        from cuda.bindings import driver as cu

        if not hasattr(cu, "cuDeviceGetUuid_v2"):  # give the names their meanings in CUDA 12
            cu.cuDeviceGetUuid_v2 = cu.cuDeviceGetUuid
            cu.cuDeviceGetUuid = lambda _: cu.cuDeviceGetUuid_v2(0)
        cu.cuInit(0)
        print(pl.device(pl.device("cuda:1").uuid.replace("GPU", "MIG")))
    """
    assert simulate(program, STAND_IN_MIG="1") == ["cuda:1"]


def test_a_grace_machine_is_rated_by_its_nvlinks(simulate):
    program = """
        from peerlane._cli.doctor import board, cuda, pci
        from peerlane._devices.system import ROOT

        seen, gpu = pl.Topology.detect(), pl.device("cuda:0")
        print(seen.link(0, 1).kind, seen.nodes[seen.hops[0, 1].wires[0][1]], seen.rate(0, -1))
        ports = cuda.ask_nvml([gpu])[1][gpu]
        print(board.pcie(gpu.id, pci.PciDevice.at("absent", ROOT), ports).detail)
    """
    assert simulate(program, STAND_IN_GRACE="1", STAND_IN_NVLINKS="18") == [
        "NV18 nvswitch 223.56",
        "unused by copies, which take NVLink-C2C at 224 GB/s",
    ]


@pytest.mark.parametrize("code", [721, 810])
def test_a_dead_context_is_not_waited_for(simulate, code):
    program = f"""
        pool = pl.DeviceBufferPool("cuda:0")
        pool.allocate(2 * MIB).__dlpack__()
        stand_in.poison(0, {code})
        print(pool.cleanup() == 2 * MIB, flush=True)
        os._exit(0)  # what a dead context holds cannot be freed
    """
    assert simulate(program) == ["True"]


def test_buffers_that_outlive_the_modules_go_quietly():
    program = """if True:
        import os, peerlane as pl

        with pl.Fabric() as fabric:
            os.kept = [
                fabric.buffers.create_empty("cuda:0", 8, "uint8").__dlpack__(),
                fabric.buffers.create_empty("cpu:0", 8, "uint8", pinned=True).numpy(),
                pl.wrap(bytearray(8), pin=True),
            ]
    """
    command = [stand_in.RUN, sys.executable, "-c", program]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert "Exception" not in ended.stderr
