import queue
import signal

import pytest
import queue_contract
from helpers import MIB
from hosts import Network

import peerlane as pl


def connect(home, away, options=""):
    """Both get a `q`."""
    home.run(f"q = fabric.queues.create_queue('cpu', 'cpu', mode='rdma', {options})")
    away.run("None", q=home.pickled("q"))


@pytest.fixture(scope="module")
def lasting():
    with Network() as network:
        hosts = network.add_host(), network.add_host()
        yield hosts, [host.member() for host in hosts]


@pytest.fixture
def pair(lasting):
    return lasting[1]


@pytest.fixture(params=[1, -1], ids=["from home", "to home"])
def ends(request, pair):
    """A sender and a receiver."""
    return pair[:: request.param]


@pytest.fixture
def frail(a, b):
    home, away = a.member(timeout=1), b.member(timeout=1)
    connect(home, away)
    return home, away


def test_messages_of_every_kind_arrive_whole_and_in_order(lasting, pair, ends):
    connect(*pair, "verify=True")
    sender, receiver = ends
    for end in ends:
        end.run("""
            arrays = [
                pattern(0), pattern((3, 5), "f2"), pattern(65 * KIB), pattern((MIB, 3), "i2")[:, 1],
                pattern((300, 700), "f8").T, pattern(9 * MIB),
            ]
            others = [b"", b"short", bytes(pattern(2 * MIB)), None, {"a": (1, "b" * MIB)}]
        """)
    before = sum(host.received for host in lasting[0])
    sender.run("""
        for message in [*arrays, *others, {"nested": arrays}, pl.wrap(arrays[2])]:
            q.put(message)
        with q.loan(5, "i4", meta="note") as buffer:
            buffer.numpy()[:] = range(5)
    """)
    assert receiver.run("same(q.peek(), arrays[0]), q.qsize(), str(q.mode)") == (True, 14, "rdma")
    assert receiver.run("all(same(q.get(), array) for array in arrays)")
    assert receiver.run("q.get_many(len(others)) == others")
    assert receiver.run("all(map(same, q.peek()['nested'] + q.get()['nested'], arrays * 2))")
    assert receiver.run("got = q.get(); type(got) is pl.P2PBuffer and same(got.numpy(), arrays[2])")
    assert receiver.run("got, meta = q.get(); got.numpy().tolist(), meta") == ([*range(5)], "note")
    assert sum(host.received for host in lasting[0]) - before > 25 * MIB
    assert pair[1].run("q.statistics().received, q.empty()") == (14, True)


@pytest.mark.parametrize("name", queue_contract.CHECKS)
def test_the_contract_of_all_queues_holds(pair, name):
    connect(*pair, f"**{queue_contract.CHECKS[name]}")
    pair[1].run(f"import queue_contract; queue_contract.{name}(q)")


def test_the_drop_in_queue_stays_one_on_another_host(pair):
    home, away = pair
    home.run("q = pl.Queue()")
    away.run(
        """
        from fractions import Fraction
        from multiprocessing.reduction import ForkingPickler
        ForkingPickler.register(Fraction, lambda number: (float, (str(float(number)),)))
        q.put(obj=Fraction(1, 2), timeout=-1), q.cancel_join_thread(), q.join_thread()
        """,
        q=home.pickled("q"),
    )
    assert (away.run("type(q) is pl.Queue"), home.run("repr(q.get())")) == (True, "0.5")


def test_a_message_beyond_the_fabrics_limit_is_refused_and_kept(a, b):
    home, away = a.member(), b.python()
    away.run("fabric = pl.Fabric(network='eth0', memory_limit=16 * MIB)")
    connect(home, away)
    home.run("q.put(pattern(10 * MIB))")
    with pytest.raises(pl.OutOfMemoryError, match="limit"):
        away.run("held = fabric.buffers.create_empty('cpu', 10 * MIB); q.get()")
    assert away.run("held.close(); same(q.get(), pattern(10 * MIB))")
    assert away.run("fabric.scheduler.statistics().bytes") == 10 * MIB


def test_a_batch_leaves_room_within_the_fabrics_limit(a, b):
    home, away = a.python(), b.python()
    for each in (home, away):
        each.run("fabric = pl.Fabric(network='eth0', memory_limit=24 * MIB)")
    connect(home, away)
    away.run("q.put_many([pattern(4 * MIB)] * 8), q.shutdown()")
    assert (
        away.run("""
        count = 0
        while q.qsize():
            count += len(q.get_many(8))
        count
    """)
        == 8
    )


def test_gets_that_are_cancelled_at_once_lose_nothing(pair):
    home, away = pair
    connect(home, away)
    home.run("q.put_many(range(300))")
    assert away.run("""
        async def hasty():
            got = []
            for number in range(1500):
                task = asyncio.ensure_future(q.aget())
                await asyncio.sleep(number % 9 * 2e-4)
                task.cancel()
                await asyncio.wait([task])
                got += [] if task.cancelled() else [task.result()]
            q.shutdown()
            return got + list(q)
        asyncio.run(hasty())
    """) == list(range(300))


def test_a_dropped_reader_holds_up_no_broadcast(pair):
    home, away = pair
    home.run("q = fabric.queues.create_broadcast('cpu', ['cpu', 'cpu'], capacity=2)")
    away.run("q.reader(1).qsize()", q=home.pickled("q"))
    passed = home.run("[(q.put(i, timeout=5), q.reader(0).get())[1] for i in range(9)]")
    assert passed == list(range(9))


def test_a_home_that_is_slow_to_find_memory_does_not_look_dead(frail):
    home, away = frail
    home.run("""
        from peerlane._devices.host import HostMemory
        def slowly(self, address, size, commit=HostMemory.commit):
            time.sleep(1.5 * (size >= 32 * MIB)), commit(self, address, size)
        HostMemory.commit = slowly
    """)
    away.run("q.put(pattern(40 * MIB))")
    assert home.run("same(q.get(), pattern(40 * MIB))")


def test_records_travel_in_batches(pair, ends):
    connect(*pair, "dtype=[('id', 'i4'), ('x', 'f4')], capacity=20_000")
    ends[0].run(
        "q.put((-1, 0.5)); q.put_many(np.array([(i, i) for i in range(10_000)], q.options.dtype))"
    )
    assert ends[1].run("q.peek().item(), q.get().item()") == ((-1, 0.5),) * 2
    assert ends[1].run("q.get_many(3)['id'].tolist()") == [0, 1, 2]
    assert ends[1].run("q.get_many(20_000)['id'].tolist()") == list(range(3, 10_000))


def test_a_full_queue_holds_its_sender_back(pair, ends):
    connect(*pair, "capacity=2")
    sender, receiver = ends
    with pytest.raises(queue.Full) as full:
        sender.run("q.put_many([0, 1, 2], timeout=0.05)")
    assert (full.value.sent, sender.run("q.full(), q.capacity")) == (2, (True, 2))
    sender.begin("for i in range(2, 100): q.put((i, pattern(i % 2 * 100 * KIB)))")
    assert receiver.run("q.get(), q.get()") == (0, 1)
    assert receiver.run("[q.get(timeout=LIMIT)[0] for _ in range(98)]") == list(range(2, 100))
    sender.result()
    with pytest.raises(queue.Empty):
        receiver.run("q.get_nowait()")
    sender.run("q.put(7); q.shutdown()")
    assert receiver.run("list(q)") == [7]
    with pytest.raises(pl.ShutDown):
        sender.run("q.put(8)")


def test_cancelled_gets_lose_nothing(pair):
    home, away = pair
    connect(home, away, "capacity=1")
    home.begin("for i in range(60): q.put((i, pattern(i % 3 * 40 * KIB)))")
    assert away.run("""
        async def impatient():
            got, patience = [], 1e-3
            while len(got) < 60:
                task = asyncio.ensure_future(q.aget())
                await asyncio.wait([task], timeout=patience)
                task.cancel()
                (outcome,) = await asyncio.gather(task, return_exceptions=True)
                got += [] if task.cancelled() else [outcome[0]]
                patience *= 1.5 if task.cancelled() else 0.5  # so that both stay common
            return got
        asyncio.run(impatient())
    """) == list(range(60))
    home.result()


def test_threads_share_a_handle_and_closing_wakes_them(pair):
    home, away = pair
    connect(home, away)
    got, errors = away.run("""
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(4) as pool:
            gets = [pool.submit(q.get) for _ in range(3)]
            q.put(0), q.put(1)
            wait_until(lambda: sum(each.done() for each in gets) == 2)
            q.close()
        errors = [each.exception() for each in gets]
        [each.result() for each in gets if not each.exception()], errors
    """)
    assert sorted(got) == [0, 1]
    assert [type(error) for error in errors if error] == [pl.ClosedError]


def test_ctrl_c_ends_a_wait_and_costs_no_message(pair):
    home, away = pair
    connect(home, away)
    away.begin("send(None); q.get()")
    away.result()
    away.process.send_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        away.result()
    home.run("q.put(1)")
    assert away.run("q.get(timeout=LIMIT)") == 1


def test_a_handle_works_on_each_host_and_before_the_network_is_on(lasting, pair):
    home, away = pair
    connect(home, away)
    neighbour, late = (host.python() for host in lasting[0])
    for each in (neighbour, late):
        each.run("None", q=away.pickled("q"))
    assert neighbour.run("q.put(1); type(q).__name__") == "P2PMessageQueue"
    with pytest.raises(pl.DeviceError, match=r"open a Fabric\(network="):
        late.run("q.get()")
    assert late.run("fabric = pl.Fabric(network='eth0'); q.get()") == 1
    with pytest.raises(TypeError, match="streams do not cross hosts"):
        late.run("q.get_stream()")
    with pytest.raises(pl.StaleHandleError, match="no network on"):
        late.run("None", other=neighbour.pickled("own := pl.Queue()"))


def test_a_cut_link_is_a_loss_on_both_sides_and_then_all_goes_on(a, frail):
    home, away = frail
    home.run("q.put(0)")
    assert away.run("q.get()") == 0
    away.begin("q.get()")
    a.cut()
    home.run("q.put(pattern(MIB)), q.put(2)")
    with pytest.raises(pl.PeerLostError, match="has not answered for 1 s"):
        away.result()
    with pytest.raises(pl.PeerLostError, match="receiving end"):
        home.run("while True: q.put(None)")
    a.repair()
    away.run("wait_until(lambda: succeeds(q.qsize))")
    assert away.run("same(q.get(), pattern(MIB)), q.get()") == (True, 2)


def test_a_killed_sender_is_reported_after_its_messages(frail):
    home, away = frail
    away.begin("""
        for i in range(10**9):
            q.put((i, pattern(4 * MIB, seed=i % 2)))
            send(i)
    """)
    assert [away.result() for _ in range(3)] == [0, 1, 2]
    away.kill()
    with pytest.raises(pl.PeerLostError, match="sending end"):
        home.run("got = []\nwhile True: got.append(q.get(timeout=LIMIT))")
    assert home.run("len(got) > 2 and [(i, True) for i in range(len(got))]") == home.run(
        "[(i, same(array, pattern(4 * MIB, seed=i % 2))) for i, array in got]"
    )


def test_a_killed_home_is_no_orderly_end(frail):
    home, away = frail
    away.begin("list(q)")
    home.kill()
    with pytest.raises(pl.PeerLostError):
        away.result()


def test_a_home_that_exits_waits_for_a_receiver_that_is_draining(a, b):
    home, away = a.member(), b.member()
    connect(home, away)
    home.begin("q.put_many(range(200)); q.shutdown(); send(None); fabric.close()")
    home.result()
    assert away.run("list(q)") == list(range(200))
    home.result()
    assert away.run("list(q)") == []


def test_a_silent_reader_holds_up_no_broadcast(b, frail):
    home, away = frail
    home.run("q = fabric.queues.create_broadcast('cpu', ['cpu', 'cpu'], capacity=2); q.put(-1)")
    away.run("reader = q.reader(1)", q=home.pickled("q"))
    assert (home.run("q.reader(0).get()"), away.run("reader.get()")) == (-1, -1)
    b.cut()
    passed = home.run("[(q.put(i, timeout=LIMIT), q.reader(0).get())[1] for i in range(9)]")
    assert passed == list(range(9))


def test_a_home_that_exits_serves_large_messages_to_a_receiver_that_has_waited_long(frail):
    home, away = frail
    away.begin("[array.size for array in q]")
    assert not away.has_result(1.2)  # for longer than the network's timeout
    home.begin("q.put_many([pattern(n * MIB) for n in (0, 1, 5)]); q.shutdown()")
    home.result()
    assert (home.exit(), away.result()) == (0, [0, MIB, 5 * MIB])


def test_a_home_that_closes_remembers_a_receiver_that_has_waited_long(frail):
    home, away = frail
    away.begin("list(q)")
    assert not away.has_result(1.2)
    home.run("q.put_many(range(20)); q.shutdown(); fabric.network.close()")
    assert away.result() == list(range(20))


def test_a_home_that_has_stalled_blames_nobody(frail):
    home, away = frail
    away.run("q.put(1)")
    home.run("q.get(); import ctypes; ctypes.PyDLL(None).usleep(1_300_000)")  # with the GIL
    with pytest.raises(queue.Empty):
        home.run("q.get(timeout=0.2)")


def test_a_connection_whose_end_one_side_has_missed_is_made_again(a, b):
    home, away = a.member(timeout=4), b.member(timeout=4)
    connect(home, away)
    for number in range(3):
        with a.resetting():
            away.run("wait_until(lambda: not succeeds(q.qsize))")
        away.run("wait_until(lambda: succeeds(q.qsize), 10)")
        assert away.run("q.put(number); q.get()", number=number) == number


def test_a_kept_error_does_not_keep_a_closed_reader(pair):
    home, away = pair
    home.run("q = fabric.queues.create_broadcast('cpu', ['cpu', 'cpu'], capacity=2)")
    away.run("reader = q.reader(1)", q=home.pickled("q"))
    away.run("try: reader.get_nowait()\nexcept Exception as error: kept = error\nreader.close()")
    passed = home.run("[(q.put(i, timeout=5), q.reader(0).get())[1] for i in range(9)]")
    assert passed == list(range(9))


def test_wait_takes_a_queue_of_another_host_beside_a_local_one(pair):
    home, away = pair
    connect(home, away)
    assert away.run("both = [pl.Queue(), q]; pl.wait(both, 0.01)") == []
    home.run("q.put(1)")
    assert away.run("pl.wait(both, 30) == [q] and q.get_nowait()") == 1
    home.run("q.shutdown()")
    assert away.run("pl.wait(both, 30) == [q]")


def test_an_array_that_is_kept_holds_only_its_own_memory(a, b):
    home, away = a.member(), b.member()
    home.run(
        "q = fabric.queues.create_queue('cpu', 'cpu'); q.put([pattern(MIB), pattern(16 * MIB)])"
    )
    away.run("kept = q.get()[0]", q=home.pickled("q"))
    assert away.run(
        "same(kept, pattern(MIB)), fabric.pool('cpu').statistics().allocated_bytes"
    ) == (
        True,
        1 << 20,
    )


def test_processes_that_call_each_other_recover_from_resets_in_quick_succession(a, b):
    both = a.member(timeout=0.5), b.member(timeout=0.5)
    for each in both:
        each.run("own = fabric.queues.create_queue('cpu', 'cpu')")
    for each, other in zip(both, both[::-1], strict=True):
        each.run(
            """
            answers = []
            def ask():
                while True:
                    answers.append(succeeds(q.qsize))
                    time.sleep(0.002)
            threading.Thread(target=ask, daemon=True).start()
            """,
            q=other.pickled("own"),
        )
    for _ in range(10):
        for host in 3 * (a, b):
            host.reset()
        for each in both:
            each.run("answers.clear(); wait_until(lambda: answers.count(True) > 2)")
