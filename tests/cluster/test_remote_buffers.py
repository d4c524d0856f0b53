import dataclasses
import signal

import pytest
from helpers import MIB
from hosts import Network

import peerlane as pl

SIZE = 24 * MIB


def share(owner, reader, size=SIZE):
    owner.run("x = fabric.buffers.create(pattern(size), 'cpu')", size=size)
    reader.run("remote = fabric.open(handle)", handle=owner.pickled("fabric.share(x)"))
    reader.run("mine, schedule = np.zeros(size, np.uint8), fabric.scheduler.schedule", size=size)


@pytest.fixture(scope="module")
def lasting():
    with Network() as network:
        hosts = network.add_host(), network.add_host()
        yield hosts, [host.member() for host in hosts]


@pytest.fixture
def pair(lasting):
    """An owner and a reader, for tests that harm neither."""
    share(*lasting[1])
    return lasting[1]


@pytest.fixture
def frail(a, b):
    owner, reader = a.member(timeout=1), b.member(timeout=1)
    share(owner, reader)
    return owner, reader


def test_reads_and_writes_cross_the_link(lasting, pair):
    (_, host), (owner, reader) = lasting[0], pair
    received, sent = host.received, host.sent
    assert reader.run("schedule(remote, mine).result(LIMIT); same(mine, pattern(size))")
    assert SIZE < host.received - received < SIZE * 1.1
    reader.run("schedule(pattern(MIB, seed=1), remote, 0, 5).result(LIMIT)")
    assert MIB < host.sent - sent < 2 * MIB
    assert (
        owner.run("expected = pattern(size); expected[5 : 5 + MIB] = pattern(MIB, seed=1)") is None
    )
    assert owner.run("same(x.numpy(), expected)")


def test_the_transport_is_visible(pair):
    reader = pair[1]
    assert reader.run("fabric.network.transport") == "TCP"
    reader.run("transfer = schedule(remote, mine); transfer.result(LIMIT)")
    assert "over TCP" in reader.run("transfer.plan.reason")
    assert reader.run("transfer.plan.routes[0].edges[0][2]") == "TCP"
    links = reader.run("{str(l.source): l.bytes for l in fabric.scheduler.statistics().links}")
    assert links[reader.run("remote.device.id")] >= SIZE
    assert reader.run("remote.device.id").startswith("cpu:0@192.0.2.1/")


@pytest.mark.parametrize(
    "check",
    [
        "same(remote.numpy(), pattern(size))",
        "same(np.asarray(remote[7:90_001:3]), pattern(size)[7:90_001:3])",
        "same(fabric.buffers.create(remote, 'cpu:1').numpy(), pattern(size))",
        "same(asyncio.run(fabric.buffers.acreate(remote, 'cpu')).numpy(), pattern(size))",
        "schedule(remote, mine[::-1]).result(LIMIT); same(mine[::-1], pattern(size))",
        "schedule(remote, remote, 0, 3, 9 * MIB); same(remote[3:][: 9 * MIB].numpy(), "
        "pattern(size)[: 9 * MIB])",
        "schedule(remote[:MIB], remote[-MIB:]); same(remote[-MIB:].numpy(), pattern(size)[:MIB])",
        "file = fabric.pool('cpu').allocate_memory_mapped(size); schedule(remote, file); "
        "schedule(file[:MIB], remote[-MIB:]); same(remote[-MIB:].numpy(), pattern(size)[:MIB])",
        "copies = np.zeros((2, size), np.uint8); "
        "fabric.scheduler.broadcast(remote, list(copies)).result(LIMIT); "
        "all(same(copy, pattern(size)) for copy in copies)",
        "copy = fabric.coherence.replicate(remote, 'cpu'); "
        "fabric.coherence.record_access(copy, 'read'); same(copy.numpy(), pattern(size))",
        "schedule(remote[:0], mine).result(LIMIT); not mine.any()",
    ],
)
def test_a_remote_buffer_serves_as_any_other(pair, check):
    assert pair[1].run(check)


def test_random_transfers_and_block_lists_match_a_plain_array(pair):
    owner, reader = pair
    reader.run("""
        random, rows = np.random.default_rng(0), 1536
        model, local = pattern(size).reshape(rows, -1), pattern(size, seed=2).reshape(rows, -1)
        mine, far = local.copy(), [remote.reshape(rows, -1), fabric.open(handle).reshape(rows, -1)]
        for step in range(60):
            ends = [(far[step % 2], model), (mine, local)]
            (source, taken), (target, placed) = ends[:: random.choice([1, -1])]
            priority = random.choice(["low", "high"]).item()
            if step % 3:
                count = random.integers(1, 300)
                i, j = np.sort(random.choice(rows, count)), random.permutation(rows)[:count]
                fabric.scheduler.schedule_blocks(source, target, i, j, priority=priority)
                placed[j] = taken[i]
            else:
                i, j, count = random.integers(0, size // 2, 3).tolist()
                schedule(source, target, i, j, count, priority=priority)
                placed.reshape(-1)[j : j + count] = taken.reshape(-1)[i : i + count]
        fabric.scheduler.wait_for_device(remote.device, LIMIT)
    """)
    assert reader.run("same(mine, local)")
    assert owner.run("x.numpy().tobytes()") == reader.run("model.tobytes()")


def test_an_urgent_transfer_overtakes_and_a_slow_one_can_be_cancelled(pair):
    assert pair[1].run("""
        slow = [schedule(remote, np.empty_like(mine), priority="background") for _ in range(40)]
        schedule(remote, mine, priority="critical").result(LIMIT)
        overtook = not slow[-1].done()
        cancelled = [each.cancel() for each in reversed(slow)]
        overtook, cancelled[0], same(mine, pattern(size))
    """) == (True, True, True)


def test_a_handle_is_small_and_can_be_passed_on(lasting, pair):
    owner, reader = pair
    assert len(owner.pickled("fabric.share(x)")) < 2048
    neighbour = lasting[0][0].python()  # with no network
    neighbour.run("None", back=reader.pickled("remote[8:16]"))
    assert neighbour.run("back.numpy()[:] = 7; back.device.id") == "cpu:0"
    assert owner.run("x.numpy()[8:16].tolist()") == [7] * 8


def test_memory_is_kept_while_another_host_has_it_and_no_longer(pair):
    owner, reader = pair
    owner.run("""
        x.close()
        others = [fabric.buffers.create(np.zeros(size, np.uint8), "cpu") for _ in range(3)]
        others = None
    """)
    assert reader.run("same(remote.numpy(), pattern(size))")
    with pytest.raises(pl.StaleHandleError, match="has closed that"):
        reader.run("fabric.open(handle)")
    held = owner.run("fabric.pool('cpu').cleanup(); fabric.pool('cpu').statistics().reserved_bytes")
    reader.run("remote.close()")
    owner.run(
        "pool = fabric.pool('cpu'); "
        "wait_until(lambda: (pool.cleanup(), pool.statistics().reserved_bytes)[1] <= held - size)",
        held=held,
    )


def test_bad_requests_name_their_cause(lasting, pair):
    owner, reader = pair
    for call, error, cause in [
        ("schedule(remote, mine, strategy='direct')", ValueError, "cross the network"),
        ("schedule(remote, mine, strategy='multipath')", ValueError, "other hosts"),
        ("schedule(remote, mine, strategy=pl.TransferStrategy(verify=True))", ValueError, "verif"),
        ("fabric.buffers.create_empty(remote.device, 4)", pl.DeviceError, "allocated there"),
        ("np.from_dlpack(remote)", BufferError, "another host"),
        ("pl.Fabric(network='lo')", ValueError, "one network"),
        ("pl.Fabric(network='eth0', network_timeout=0)", ValueError, "positive"),
        ("pl.Fabric(network=True)", TypeError, "interface's name"),
    ]:
        with pytest.raises(error, match=cause):
            reader.run(call)

    handle = owner.run("fabric.share(x)")
    ticket = handle.ticket
    scrambled = dataclasses.replace(ticket.address, metadata=ticket.address.metadata[::-1])
    for change, cause in [
        ({"offset": 1}, "damaged"),
        ({"shape": (1 << 40,)}, "damaged"),
        ({"ticket": dataclasses.replace(ticket, address=scrambled)}, "damaged"),
        ({"ticket": dataclasses.replace(ticket, key="nothing")}, "stale"),
        ({"ticket": dataclasses.replace(ticket, version=0)}, "version"),
        ({"ticket": dataclasses.replace(ticket, address=None)}, "no network on"),
    ]:
        with pytest.raises(pl.StaleHandleError, match=cause):
            reader.run("fabric.open(bad)", bad=dataclasses.replace(handle, **change))

    bystander = lasting[0][1].python()
    with pytest.raises(pl.DeviceError, match=r"open a Fabric\(network="):
        bystander.run("pl.Fabric().open(handle)", handle=handle)
    with pytest.raises(ValueError, match=r"no network interface 'eth9'.*eth0"):
        bystander.run("pl.Fabric(network='eth9')")
    with pytest.raises(pl.DeviceError, match=r"peerlane\[cluster\]"):
        bystander.run(
            "sys.modules.update(nixl_cu12=None, nixl_cu13=None); pl.Fabric(network='eth0')"
        )


def test_a_forked_child_gets_errors_and_harms_nothing(pair):
    reader = pair[1]
    assert not reader.run("""
        if (child := os.fork()) == 0:
            errors = 0
            for call in (remote.numpy, lambda: pl.Fabric(network="eth0"), fabric.close):
                try:
                    call()
                except pl.DeviceError as error:
                    errors += "fork" in str(error)
            os._exit(errors - 2)
        os.waitpid(child, 0)[1]
    """)
    assert reader.run("same(remote.numpy(), pattern(size))")


def test_it_listens_on_its_interface_alone_and_only_when_asked(a):
    process = a.python(UCX_NET_DEVICES="all")
    process.run("plain = pl.Fabric(); plain.share(plain.buffers.create_empty('cpu', 8)); None")
    assert a.listeners() == set()
    process.run("first, second = pl.Fabric(network='eth0'), pl.Fabric(network='eth0')")
    process.run("first.close()")
    assert a.listeners() == {a.address}
    process.run("second.close()")
    assert a.listeners() == set()
    process.run("listed = lambda kind: set(os.listdir(f'/proc/self/{kind}'))")
    process.run("descriptors, threads = len(listed('fd')), listed('task')")
    process.run("pl.Fabric(network='eth0').close()")
    assert process.run("len(listed('fd')) - descriptors") == 0
    # The kernel lists a thread for a moment after it has been joined.
    process.run("wait_until(lambda: listed('task') <= threads, LIMIT / 2)")
    assert process.exit() == 0


def test_a_cut_link_fails_transfers_and_nothing_lands_later(a, frail):
    _, reader = frail
    a.cut()
    with pytest.raises(pl.PeerLostError, match="network_timeout"):
        reader.run(
            "first = schedule(remote, mine); second = schedule(remote, mine); first.result()"
        )
    assert isinstance(reader.run("second.exception(LIMIT)"), pl.PeerLostError)
    with pytest.raises(pl.PeerLostError, match="has not answered for 1 s"):
        reader.run("fabric.open(handle)")
    a.repair()
    reader.run(
        "other = np.zeros_like(mine); wait_until(lambda: not schedule(remote, other).exception())"
    )
    assert reader.run("same(other, pattern(size)), mine.any()") == (True, False)


def test_ctrl_c_and_closing_work_on_a_cut_link(a, b):
    owner, reader = a.member(timeout=2), b.member(timeout=2)
    share(owner, reader)
    a.cut()
    reader.begin("transfer = schedule(mine, remote); send(None); fabric.open(handle)")
    reader.result()
    reader.process.send_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        reader.result()
    assert (reader.exit(), owner.exit()) == (0, 0)


@pytest.mark.parametrize("direction", ["remote, np.empty_like(mine)", "mine, remote"])
def test_an_owner_killed_in_mid_transfer_is_lost(frail, direction):
    owner, reader = frail
    reader.run(
        f"transfers = [schedule({direction}) for _ in range(80)]; transfers[0].result(LIMIT)"
    )
    owner.kill()
    assert isinstance(reader.run("transfers[-1].exception(LIMIT)"), pl.PeerLostError)
    for call in ("remote.numpy()", "fabric.open(handle)"):
        with pytest.raises(pl.PeerLostError):
            reader.run(call)
    assert reader.exit() == 0


def test_a_reader_killed_in_mid_transfer_leaves_nothing_held(frail):
    owner, reader = frail
    reader.run(
        "transfers = [schedule(mine, remote) for _ in range(80)]; transfers[0].result(LIMIT)"
    )
    reader.kill()
    owner.run("""
        x.close()
        pool = fabric.pool("cpu")
        wait_until(lambda: (pool.cleanup(), pool.statistics().reserved_bytes)[1] == 0)
    """)
    assert owner.exit() == 0


def test_an_owner_that_exits_says_so(frail):
    owner, reader = frail
    assert owner.exit() == 0
    with pytest.raises(pl.PeerLostError):
        reader.run("remote.numpy()")


def test_cancelling_an_awaited_transfer_on_a_cut_link_leaves_the_loop_running(a, b):
    owner, reader = a.member(timeout=3), b.member(timeout=3)
    owner.run("x = fabric.buffers.create(pattern(32 * MIB), 'cpu')")
    reader.run(
        "mine = np.zeros(32 * MIB, 'u1'); fabric.scheduler.schedule(x, mine).result()",
        x=owner.pickled("x"),
    )
    a.cut()
    assert reader.run("""
        async def main():
            transfer = fabric.scheduler.schedule(x, mine)
            task = asyncio.ensure_future(transfer.aresult())
            await asyncio.sleep(0.2)
            task.cancel()
            for _ in range(10):
                await asyncio.sleep(0)
            ran_meanwhile = not transfer.done()
            await asyncio.wait([task])
            return ran_meanwhile, task.cancelled(), transfer.done()
        asyncio.run(main())
    """) == (True, True, True)


def test_layers_move_together_and_each_gets_its_own_blocks(pair):
    owner, reader = pair
    owner.run(
        "layers = [fabric.buffers.create(pattern((2, 9, 300), seed=n), 'cpu') for n in range(30)]"
    )
    assert reader.run(
        """
        mine, blocks = np.zeros((30, 2, 4, 300), np.uint8), fabric.scheduler.schedule_blocks
        expected = np.stack([pattern((2, 9, 300), seed=n)[:, [7, 0, 1, 4]] for n in range(30)])
        blocks(layers, list(mine), [7, 0, 1, 4], range(4), axis=1)
        blocks(list(mine), layers[::-1], [0, 2], [3, 8], axis=1).result(LIMIT)
        written = np.stack([each.numpy()[:, [3, 8]] for each in layers[::-1]])
        same(mine, expected) and same(written, expected[:, :, [0, 2]])
        """,
        layers=owner.pickled("layers"),
    )


def test_bytes_move_while_both_processes_hold_their_gil(frail):
    """Neither looks dead either, though that lasts for longer than `network_timeout`."""
    owner, reader = frail
    owner.begin("import ctypes; send(None); ctypes.PyDLL(None).sleep(3)")
    owner.result()
    assert reader.run("""
        import ctypes
        schedule(remote[:1], mine[:1]).result(LIMIT)
        transfer = schedule(remote, mine)
        ctypes.PyDLL(None).usleep(1_200_000)
        transfer.done(), same(mine, pattern(size)), fabric.open(handle).size
    """) == (True, True, SIZE)
    owner.result()


def test_resets_in_mid_read_end_no_process(a, b, frail):
    owner, reader = frail
    reader.run("""
        def read():
            mine[:] = 0
            schedule(fabric.open(handle), mine).result(LIMIT)
            assert same(mine, pattern(size))
    """)
    for host in 2 * (a, b):
        sent = a.sent
        with a.slowed("50mbit"):
            reader.begin("succeeds(read)")
            a.wait_for_sent(sent + 2 * MIB)
            host.reset()
        assert not reader.result()
        reader.run("wait_until(lambda: succeeds(read))")
    assert (reader.exit(), owner.exit()) == (0, 0)


def test_a_message_without_the_secret_is_not_unpickled(a, b):
    owner, stranger = a.member(timeout=0.5), b.member(timeout=0.5)
    owner.run("""
        import logging.handlers
        logging.getLogger("peerlane").addHandler(log := logging.handlers.BufferingHandler(99))
        x = fabric.buffers.create(pattern(9), "cpu")
    """)
    handle = owner.run("fabric.share(x)")
    address = dataclasses.replace(handle.ticket.address, secret=bytes(32))
    ticket = dataclasses.replace(handle.ticket, address=address)
    owner.run(
        "sys.addaudithook(lambda event, what: event == 'pickle.find_class' and seen.append(what))",
        seen=[],
    )
    with pytest.raises(pl.PeerLostError):
        stranger.run("fabric.open(bad)", bad=dataclasses.replace(handle, ticket=ticket))
    assert "has no handle from this process" in owner.run("log.buffer[0].getMessage()")
    assert owner.run("seen") == []


def test_the_programs_logging_and_its_own_nixl_are_left_alone(a, tmp_path):
    process = a.python()
    process.run(
        """
        import logging
        logging.basicConfig(filename=path, filemode="w")
        before = dict(os.environ)
        fabric = pl.Fabric(network="eth0")
        logging.warning("after")
        assert before == dict(os.environ) and not any("nixl" in name for name in sys.modules)
        """,
        path=tmp_path / "log",
    )
    assert "after" in (tmp_path / "log").read_text()


def test_it_uses_the_variant_of_nixl_that_is_loaded(a):
    process = a.python()
    process.run("""
        import importlib.util
        # The real package would import PyTorch, which takes seconds.
        spec = importlib.util.find_spec("nixl_cu13")
        sys.modules["nixl_cu13"] = importlib.util.module_from_spec(spec)
        fabric = pl.Fabric(network="eth0")
    """)
    maps = process.run("open('/proc/self/maps').read()")
    assert ("nixl_cu13" in maps, "nixl_cu12" in maps) == (True, False)


def test_an_adapter_that_ucx_cannot_open_leaves_tcp(a, b):
    owner, reader = a.member(UCX_NET_DEVICES="mlx5_7:1,lo"), b.member()
    assert (owner.run("fabric.network.transport"), a.listeners()) == ("TCP", {a.address})
    share(owner, reader, MIB)
    assert reader.run("same(remote.numpy(), pattern(size))")


def test_hosts_with_only_ipv6(a, b):
    for number, host in enumerate((a, b), 1):
        host.ip("address flush dev eth0")
        host.ip(f"address add 2001:db8::{number}/64 dev eth0 nodad")
    owner, reader = a.member(), b.member()
    share(owner, reader, MIB)
    assert reader.run("remote.device.id").startswith("cpu:0@2001:db8::1/")
    assert reader.run("same(remote.numpy(), pattern(size))")
