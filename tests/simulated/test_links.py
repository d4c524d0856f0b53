"""Peer links are used only once bytes have crossed them."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.slow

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


COUNT_PROBES = """
    probes = []
    def note(event, arguments):
        if event == "subprocess.Popen" and arguments[1][-1].startswith("GPU-"):
            probes.append(arguments[1])
    sys.addaudithook(note)
"""
BROADCAST = f"""{COUNT_PROBES}
    with pl.Fabric() as fabric, fabric.buffers.create(pattern(MIB), "cuda:0") as source:
        for gpu in fabric.devices[1:]:
            with fabric.buffers.create(source, gpu) as copy:
                assert same(copy, source)
        link = fabric.detector.capability("cuda:1", "cuda:0")
        assert fabric.buffers.connect("cuda:0", "cuda:1") == link.direct
        print(len(probes), link.direct, link.verified, link.reason)
"""


def test_one_process_probes_all_pairs_for_every_later_one(simulate):
    assert simulate(BROADCAST, "--gpus 4")[0].startswith("1 True True")
    assert simulate(BROADCAST, "--gpus 4")[0].startswith("0 True True")
    others = simulate(BROADCAST, "--gpus 4", CUDA_VISIBLE_DEVICES="3,1")
    assert others[0].startswith("0 True True")


def test_ranks_that_start_together_probe_once(simulate):
    with ThreadPoolExecutor() as ranks:
        printed = list(ranks.map(simulate, [BROADCAST] * 3))
    assert sorted(lines[0][:11] for lines in printed) == ["0 True True"] * 2 + ["1 True True"]


def test_findings_count_until_the_driver_or_the_gpus_change(simulate):
    assert simulate(BROADCAST, "--gpus 3", CUDA_VISIBLE_DEVICES="0,1")[0].startswith("1 True")
    assert simulate(BROADCAST, "--gpus 3", CUDA_VISIBLE_DEVICES="0,2")[0].startswith("1 True")
    changed = simulate(BROADCAST, "--gpus 3 --p2p zeros", CUDA_VISIBLE_DEVICES="0,1")
    assert changed[-1].startswith("1 False False a test pattern arrived damaged")


def test_findings_count_until_the_next_boot(simulate, own_mounts, tmp_path):
    assert simulate(BROADCAST)[0].startswith("1 True")
    (boot := tmp_path / "boot_id").write_text("another boot")
    reboot = f"os.system('mount --bind {boot} /proc/sys/kernel/random/boot_id')"
    assert simulate(f"    {reboot}{BROADCAST}", " ".join(own_mounts))[0].startswith("1 True")


def test_a_hang_is_remembered_unless_a_process_would_wait_longer(simulate):
    def last_line(seconds):
        return simulate(BROADCAST, "--p2p hang", PEERLANE_PROBE_TIMEOUT=seconds)[-1]

    assert last_line("1").startswith("1 False False a test copy did not end")
    assert re.match("0 False False a test copy did not end.*peerlane doctor", last_line("1"))
    assert last_line("2").startswith("1 False False")


@pytest.mark.parametrize("damage", ["", "[1, 2", "null", "rates", "no folder"])
def test_a_cache_that_cannot_be_used_costs_only_time(simulate, tmp_path, damage):
    simulate(BROADCAST)
    files = list(tmp_path.glob("cache/peerlane/links/*.json"))
    assert files
    for file in files:
        stamp, _ = json.loads(file.read_text())
        file.write_text(json.dumps([stamp, [[0, -1], 0]]) if damage == "rates" else damage)
    cache = files[0] if damage == "no folder" else tmp_path / "cache"
    assert simulate(BROADCAST, XDG_CACHE_HOME=str(cache))[0].startswith("1 True True")


def test_trust_skips_the_probe_but_not_the_drivers_word(simulate):
    (line,) = simulate(BROADCAST, PEERLANE_P2P="trust")
    assert line.startswith("0 True False PEERLANE_P2P=trust")
    (line,) = simulate(BROADCAST, "--p2p none", PEERLANE_P2P="trust")
    assert "False False the driver offers no peer access" in line


@pytest.mark.parametrize(
    "obstacle", ["os.environ['STAND_IN_MEMORY'] = '1'", "sys.executable = '/bin/false'"]
)
@pytest.mark.parametrize(("p2p", "outcome"), [("ok", "True True"), ("zeros", "False False")])
def test_a_probe_that_cannot_run_is_no_fault(simulate, tmp_path, obstacle, p2p, outcome):
    code = f"""
    pl.device("cuda:0").backend.open()
    {obstacle}
    with pl.Fabric() as fabric:
        link = fabric.detector.capability("cuda:0", "cuda:1")
        print(link.direct, link.verified, link.reason)
    {BROADCAST}"""
    first, *_, last = simulate(code, f"--p2p {p2p}")
    assert first.startswith("True False the probe could not run")
    assert last.startswith(f"0 {outcome}")  # the first use has probed it in this process
    assert not list(tmp_path.glob("cache/peerlane/links/*.json"))
