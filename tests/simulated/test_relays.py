"""Plans on the GPUs of a simulated DGX-1."""

import textwrap

import pytest

PROGRAM = """
def main(fabric):
    create, sent = fabric.buffers.create, pattern(40 * MIB)
    def carriers():
        used = {{link.source.id for link in fabric.scheduler.statistics().links if link.bytes}}
        return sorted(id[-1] for id in used if "cuda" in id)
{}
with pl.Fabric(relays={!r}) as fabric:
    main(fabric)
"""


@pytest.fixture
def on_dgx1(simulate):
    def run(code, relays=None, options=""):
        body = textwrap.indent(textwrap.dedent(code), "    ")
        return simulate(PROGRAM.format(body, relays), f"--wiring dgx1 {options}")

    return run


def test_by_default_only_gpus_in_use_relay(on_dgx1):
    code = """
        source = create(sent, "cuda:0")
        print(create(source, "cuda:7").transfer.plan.kind, stand_in.contexts())
        create(sent[:1], "cuda:4")
        copy = create(source, "cuda:7")
        print(copy.transfer.plan.kind, same(copy, sent), stand_in.contexts(), *carriers())
    """
    assert on_dgx1(code) == ["host_staged [0, 7]", "multipath True [0, 4, 7] 0 4"]


def test_all_gpus_relay_within_their_memory_and_a_failed_route_loses_nothing(on_dgx1):
    code = """
        source = create(sent, "cuda:0")
        copy = create(source, "cuda:7")
        print(same(copy, sent), len(copy.transfer.plan.routes) >= 4, len(carriers()) >= 5)
        tools = [Toolbox(gpu) for gpu in fabric.devices[1:7]]
        print(min(each.call("MemGetInfo") for each in tools) >= 8 * GIB - 64 * MIB)
        stand_in.break_link(4, 7)
        again = create(source, "cuda:7")
        print(same(again, sent), "1 of the routes failed" in again.transfer.plan.reason)
        for relay in (3, 5, 6):
            stand_in.break_link(relay, 7)
        print(all(same(create(source, "cuda:7"), sent) for _ in range(3)))
    """
    lines = on_dgx1("\n        logging.disable()" + code, "all")
    assert lines == ["True True True", "True", "True True", "True"]


def test_a_link_that_has_failed_is_named_and_left_out_of_later_plans(on_dgx1):
    code = """
        source = create(sent, "cuda:0")
        targets = [fabric.buffers.create_empty(f"cuda:{n}", sent.size) for n in (1, 2, 3, 5)]
        create(source, "cuda:7").wait(), fabric.scheduler.broadcast(source, targets).result()
        stand_in.break_link(4, 7), stand_in.break_link(1, 5)
        for _ in range(2):
            copy = create(source, "cuda:7")
            print(same(copy, sent), copy.transfer.plan.kind)
        fabric.scheduler.broadcast(create(sent[::-1], "cuda:0"), targets)
        print(all(same(target, sent[::-1]) for target in targets))
    """
    assert on_dgx1(code, ["cuda:4"]) == [
        "True multipath",
        "WARNING a copy from cuda:4 to cuda:7 has failed, so plans now avoid that link",
        "True host_staged",
        "True",
    ]


def test_a_faulty_bystander_costs_no_transfer(on_dgx1):
    code = """
        source = create(sent, "cuda:0")
        create(create(source[:1], "cuda:4"), "cuda:7").wait()
        stand_in.poison(4)
        print(same(create(source, "cuda:7"), sent))
        sys.stdout.flush(), os._exit(0)  # what is on that GPU cannot be freed
    """
    warning, outcome = on_dgx1(code)
    assert (warning.startswith("WARNING cuda:4 relays no more"), outcome) == (True, "True")


def test_a_stream_waits_for_a_large_copy_without_the_host(on_dgx1):
    code = """
        tools = Toolbox(fabric.devices[0])
        stream, source = tools.stream(), create(sent, "cuda:0")
        target = create(source, "cuda:1").wait()
        stream.hold()
        transfer = fabric.scheduler.schedule(source, target, stream=stream)
        transfer.order_before(stream, LIMIT)
        print(transfer.done(), "direct link instead" in transfer.plan.reason)
        stream.release()
        print(same(target, sent))
        tools.close()
    """
    assert on_dgx1(code, ["cuda:2", "cuda:3"]) == ["False True", "True"]


def test_trees_serve_the_targets_that_they_can(on_dgx1):
    code = """
        source, empty = create(sent, "cuda:0"), fabric.buffers.create_empty
        targets = [empty(end, sent.size) for end in ("cuda:0", "cuda:1", "cpu", "cuda:5", "cuda:5")]
        for size, kind in ((1000, "multipath"), (sent.size, "auto")):
            transfer = fabric.scheduler.broadcast(source[:size], targets, strategy=kind)
            hops = {edge[:2] for route in transfer.plan.routes for edge in route.edges}
            print(("cuda:1", "cuda:5") in hops, all(same(t[:size], sent[:size]) for t in targets))
        try:
            verified = pl.TransferStrategy("multipath", verify=True)
            fabric.scheduler.broadcast(source, targets, strategy=verified)
        except ValueError as error:
            print("cannot be verified" in str(error))
    """
    assert on_dgx1(code, []) == ["True True", "True True", "True"]


def test_uploads_and_broadcasts_use_the_other_links(on_dgx1):
    code = """
        pinned = create(sent, "cpu:0", pinned=True)
        first = create(pinned, "cuda:0")
        print(first.transfer.plan.kind, same(first, sent))
        for source, devices in ((first, fabric.devices[1:]), (pinned, fabric.devices[2:6])):
            targets = [fabric.buffers.create_empty(gpu, sent.size) for gpu in devices]
            transfer = fabric.scheduler.broadcast(source, targets)
            print(transfer.plan.kind, all(same(target, sent) for target in targets))
    """
    assert on_dgx1(code, "all") == ["multipath True"] * 3


def test_relays_take_chunks_that_are_large_enough_for_the_wirings_rate(on_dgx1):
    code = """
        plan = create(create(sent, "cuda:0"), "cuda:7").wait().transfer.plan
        print(round(plan.gb_per_s), round(plan.bound_gb_per_s), plan.chunk_size // MIB)
    """
    assert on_dgx1(code, "all", "env PEERLANE_P2P=trust") == ["150 150 4"]


def test_a_streaming_target_is_whole_as_far_as_it_is_read_when_its_route_has_failed(on_dgx1):
    code = """
        source = create(sent, "cuda:0")
        target = fabric.buffers.create_empty("cuda:7", sent.size, chunk_size=MIB)
        stand_in.break_link(4, 7)
        in_bulk = pl.TransferStrategy(chunk_size=8 * MIB)
        transfer = fabric.scheduler.schedule(source, target, strategy=in_bulk)
        pieces = [slice(at, at + MIB) for at in range(0, sent.size, MIB)]
        print(all(same(target[each], sent[each]) for each in pieces), transfer.plan.kind)
    """
    assert on_dgx1(code, ["cuda:4"], "env PEERLANE_P2P=trust") == ["True multipath"]


def test_links_that_fail_their_probe_carry_no_route(on_dgx1):
    code = """
        logging.disable()
        copy = create(create(sent, "cuda:0"), "cuda:7")
        print(copy.transfer.plan.kind, same(copy, sent), stand_in.peer_copies())
    """
    assert on_dgx1(code, ["cuda:3", "cuda:4"], "--p2p zeros") == ["host_staged True 0"]


def test_calibrating_replaces_the_labels(simulate):
    code = """
        with pl.Fabric(["cuda:0", "cuda:1", "cpu:0", "cpu:1"]) as fabric:
            labelled = fabric.topology.link(0, 1).gb_per_s
            print(fabric.calibrate().link(0, 1).gb_per_s != labelled)
            with fabric.buffers.create(pattern(MIB), "cuda:0") as source:
                print(same(fabric.buffers.create(source, "cuda:1"), source))
    """
    assert simulate(code) == ["True", "True"]


BEHIND_A_SWITCH = """
    with pl.Fabric() as fabric:
        empty, broadcast = fabric.buffers.create_empty, fabric.scheduler.broadcast
        source, *targets = (empty(gpu, {}) for gpu in fabric.devices)
{}
        del source, targets
"""


@pytest.fixture
def behind_a_switch(simulate):
    def run(nbytes, code, gpus=8, **environment):
        program = BEHIND_A_SWITCH.format(nbytes, textwrap.indent(textwrap.dedent(code), " " * 8))
        settings = {"STAND_IN_NVLINKS": "18", "PEERLANE_P2P": "trust"} | environment
        return simulate(program, f"--gpus {gpus}", **settings)

    return run


def test_the_host_can_launch_a_broadcast_as_fast_as_it_is_planned(behind_a_switch):
    code = """
        for nbytes, chunk_size in (GIB, None), (256 * MIB, None), (GIB, 8 * MIB), (16 * MIB, None):
            before = stand_in.calls("cuMemcpyPeerAsync")
            strategy = pl.TransferStrategy(chunk_size=chunk_size)
            (transfer := broadcast(source[:nbytes], targets, strategy=strategy)).result(LIMIT)
            launching = (stand_in.calls("cuMemcpyPeerAsync") - before) * 8e-6
            rate = transfer.plan.gb_per_s
            print(transfer.plan.kind, launching <= 1.001 * nbytes / rate / 1e9, round(rate))
            assert transfer.plan.kind == "direct" or transfer.plan.nbytes == nbytes
    """
    # The copies are counted and not made, which saves 8 GiB of memory.
    *spread, small = behind_a_switch("GIB", code, STAND_IN_IGNORE="cuMemcpyPeerAsync")
    assert spread == ["multipath True 450", "multipath True 450", "multipath True 150"]
    assert small.startswith("direct True")


def test_a_chunk_passes_from_hop_to_hop_without_the_host(behind_a_switch):
    code = """
        fabric.scheduler.schedule(pattern(8 * MIB), source).result(LIMIT)
        in_two = pl.TransferStrategy("multipath", chunk_size=4 * MIB)
        broadcast(source[:1], targets, strategy=in_two).result(LIMIT)
        stand_in.pause()
        transfer = broadcast(source, targets, strategy=in_two)
        wait_until(lambda: stand_in.queued_bytes() == 3 * 8 * MIB)
        stand_in.resume()
        print(all(same(target, pattern(8 * MIB)) for target in targets))
    """
    assert behind_a_switch("8 * MIB", code, gpus=4) == ["True"]


def test_large_chunks_are_cut_for_the_way_through_the_host(behind_a_switch):
    code = """
        fabric.scheduler.schedule(pattern(source.size), source).result(LIMIT)
        stand_in.break_link(1, 2), stand_in.break_link(2, 1)
        in_bulk = pl.TransferStrategy("multipath", chunk_size=5 * MIB)
        plan = (transfer := broadcast(source, targets, strategy=in_bulk)).plan
        print(all(same(target, pattern(source.size)) for target in targets), plan.chunk_size // MIB)
        print("1 of the routes failed" in transfer.plan.reason)
    """
    assert behind_a_switch("12 * MIB + 1", code, gpus=3) == ["True 5", "True"]
