"""`Topology.detect()` on simulated machines."""


def test_a_dgx_1_is_detected_without_touching_a_gpu(simulate):
    program = """
        dgx = pl.Topology.detect()
        print(*(dgx.link(0, j).kind for j in range(8)))
        print(*(dgx.rate(0, j) for j in range(1, 8)), dgx.rate(0, -1))
        print(*(int(dgx.hops[0, j].direct) for j in range(1, 8)))
        print(dgx.hops[0, -1].wires[-1] == dgx.hops[1, -1].wires[-1], stand_in.initialized())
    """
    assert simulate(program, "--wiring dgx1") == [
        "X NV1 NV1 NV2 NV2 SYS SYS SYS",
        "25.0 25.0 50.0 50.0 10.0 10.0 10.0 15.75",
        "1 1 1 1 0 0 0",
        "True False",
    ]


def test_gpus_come_in_cudas_order(simulate):
    program = """
        seen = pl.Topology.detect()
        print(*seen.devices, seen.link(0, 1).kind, seen.link(0, 2).kind, seen.link(1, 2).kind)
    """
    printed = simulate(program, STAND_IN_WIRING="dgx1", CUDA_VISIBLE_DEVICES="7,0,3")
    assert printed == ["cuda:0 cuda:1 cuda:2 SYS NV1 NV2"]


def test_nvml_shows_a_switch_that_a_print_out_would_not(simulate):
    program = """
        seen = pl.Topology.detect()
        print(seen.link(0, 1).kind, seen.rate(0, 1), seen.nodes[seen.hops[0, 1].wires[0][1]])
    """
    assert simulate(program, "--gpus 3", STAND_IN_NVLINKS="12") == ["NV12 300.0 nvswitch"]


def test_without_nvml_only_peer_access_is_known(simulate):
    program = """
        sys.modules["pynvml"] = None
        seen = pl.Topology.detect()
        print(seen.link(0, 1).kind, seen.link(0, 1).p2p, seen.link(0, 7).p2p, seen.notes[0][:4])
    """
    assert simulate(program, "--wiring dgx1") == ["None True False NVML"]


def test_a_broken_link_fails_its_copies_and_no_others(simulate):
    program = """
        from cuda.bindings import driver as cu

        cu.cuInit(0)
        contexts = [cu.cuDevicePrimaryCtxRetain(gpu)[1] for gpu in range(2)]
        ends = []
        for context in contexts:
            cu.cuCtxSetCurrent(context)
            ends.append((cu.cuMemAlloc(64)[1], context))
        stand_in.break_link(0, 1)
        for source, target in ends, ends[::-1], ends:
            print(int(cu.cuMemcpyPeerAsync(*target, *source, 64, 0)[0]))
        print(int(cu.cuStreamSynchronize(0)[0]))
        for gpu, (address, context) in enumerate(ends):
            cu.cuCtxSetCurrent(context)
            cu.cuMemFree(address)
            cu.cuDevicePrimaryCtxRelease(gpu)
    """
    assert simulate(program, "--wiring dgx1") == ["999", "0", "999", "0"]
