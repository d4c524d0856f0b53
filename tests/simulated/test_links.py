"""Peer links are used only once bytes have crossed them."""

import pytest

CROSS = """
    for _ in range(2):
        with pl.Fabric() as fabric:
            there = fabric.buffers.create(pattern(5 * MIB), "cuda:0")
            for device in ("cuda:1", "cuda:0", "cuda:1"):
                there = fabric.buffers.create(there, device)
            link = fabric.detector.capability("cuda:1", "cuda:0")
            assert same(there, pattern(5 * MIB)) and link.gb_per_s > 0
            assert there.transfer.plan.reason == link.reason
            assert fabric.buffers.connect("cuda:0", "cuda:1") == link.direct == link.verified
            print(there.transfer.plan.kind, stand_in.peer_copies() > 0, link.reason)
            there.close()
"""


@pytest.mark.parametrize(
    ("p2p", "environment", "outcome", "warning"),
    [
        ("ok", {}, "direct True a test pattern crossed", None),
        ("none", {}, "host_staged False the driver offers no peer access", None),
        ("hang", {"PEERLANE_P2P": "0"}, "host_staged False PEERLANE_P2P=0", None),
        ("zeros", {}, "host_staged False a test pattern arrived damaged", "iommu=pt"),
        ("hang", {"PEERLANE_PROBE_TIMEOUT": "1"}, "host_staged False a test copy did not", "ACS"),
        *(("ok", {"STAND_IN_BAD_COPY": n}, "host_staged False", "damaged") for n in "13456"),
    ],
)
def test_a_link_is_used_only_if_it_works(simulate, p2p, environment, outcome, warning):
    lines = simulate(CROSS, f"--p2p {p2p}", **environment)
    assert len(lines) == (4 if warning else 2)  # one warning for each fabric
    assert lines[-1].startswith(outcome)
    assert not warning or (lines[0].startswith("WARNING") and warning in lines[0])


def test_verify_catches_a_link_that_starts_to_lie(simulate):
    code = """
        with pl.Fabric() as fabric:
            with fabric.buffers.create(np.ones(MIB), "cuda:0") as source:
                with fabric.buffers.create(source, "cuda:1").wait() as target:
                    stand_in.set_p2p("zeros")
                    logging.disable()
                    checked = pl.TransferStrategy(verify=True)
                    print(fabric.scheduler.schedule(source, target, strategy=checked).exception())
    """
    assert "failed verification" in simulate(code)[0]


@pytest.mark.parametrize(("nvlinks", "kind", "direct"), [("0", "PIX", 8), ("12", "NV12", 9)])
def test_peers_are_enabled_on_demand_and_those_too_many_are_staged(simulate, nvlinks, kind, direct):
    code = """
        with pl.Fabric() as fabric:
            links = fabric.detector.matrix(fabric.devices[:2])
            with fabric.buffers.create(pattern(MIB), "cuda:0") as source:
                print(links["cuda:0"]["cuda:1"].kind, stand_in.calls("cuCtxEnablePeerAccess"))
                copies = [fabric.buffers.create(source, gpu) for gpu in fabric.devices[1:]]
                assert all(same(copy, source) for copy in copies)
                kinds = [copy.transfer.plan.kind for copy in copies]
                print(kinds.count("direct"), stand_in.peer_copies())
                copies.clear()
    """
    first, *warnings, last = simulate(code, "--gpus 10", STAND_IN_NVLINKS=nvlinks)
    assert (first, last) == (f"{kind} 0", f"{direct} {direct}")
    assert ["as many peers" in warning for warning in warnings] == [True] * (9 - direct)


def test_one_scout_probes_more_pairs_than_a_gpu_has_peers(simulate):
    code = """
        with pl.Fabric() as fabric:
            matrix = fabric.detector.matrix(fabric.devices)
        print(sum(link.direct for row in matrix.values() for link in row.values()))
    """
    assert simulate(code, "--gpus 10") == ["100"]


def test_another_librarys_memory_crosses_a_link_that_it_has_enabled_itself(simulate):
    code = """
        import cuda_helpers
        with pl.Fabric() as fabric:
            tools = Toolbox(fabric.devices[0])
            tools.call("CtxEnablePeerAccess", cuda_helpers._context(1), 0)
            source = pl.wrap(tools.array(pattern(MIB), None)).reshape(64, -1)
            with fabric.buffers.create(source, "cuda:1") as target:
                fabric.scheduler.schedule_blocks(source, target, [1, 5], [5, 1])
                print(target.transfer.plan.kind, same(target[1], source[5]))
            tools.close()
    """
    assert simulate(code) == ["direct True"]


def test_ctrl_c_ends_a_probe_that_hangs_and_its_process(simulate):
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def interrupt_once_waiting(main=threading.get_ident()):
            while sys._current_frames()[main].f_code.co_name != "select":
                os.sched_yield()
            os.kill(os.getpid(), signal.SIGINT)
        fabric = pl.Fabric()
        threading.Thread(target=interrupt_once_waiting).start()
        try:
            fabric.detector.capability("cuda:0", "cuda:1")
        except KeyboardInterrupt:
            try:
                os.wait()
            except ChildProcessError:
                print("no child")
    """
    assert simulate(code, "--p2p hang", PEERLANE_PROBE_TIMEOUT="600") == ["no child"]
