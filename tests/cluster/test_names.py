"""Publishers and queues that are found by name, and ranks on several hosts."""

import pytest
from helpers import MIB

import peerlane as pl

RANK = """
def publish(**options):
    global own, publisher
    own = np.full((512, 1024), options.get("version", 1) + rank / 2, "f4")
    shard = pl.Shard(own, (512 * rank, 0), (1024, 1024))
    publisher = pl.publish({"w": shard}, "policy", **{"rank": rank, "ranks": 2} | options)

def step(**options):
    own[:] += 1
    return publisher.update(meta=float(own[0, 0]), **options)
"""
WORKER = """
weights = pl.subscribe("policy", into={"w": (got := np.zeros((1024, 1024), "f4"))}, **options)

def pull(seconds=LIMIT):
    version = weights.pull(seconds)
    assert (got[:512] == version).all() and (got[512:] == version + 0.5).all()
    return version
"""


@pytest.fixture
def start(tmp_path):
    def rank_on(host, rank, options=""):
        python = host.member(timeout=1, names=tmp_path)
        python.run(RANK + f"publish({options})", rank=rank)
        return python

    return rank_on


@pytest.fixture
def follow(tmp_path):
    def worker_on(host, python=None, **options):
        python = python or host.member(timeout=1, names=tmp_path)
        python.run(WORKER, options={"wait": 20} | options)
        return python

    return worker_on


def test_ranks_on_two_hosts_make_whole_versions(a, b, c, start, follow):
    second, first = start(b, 1), start(a, 0)
    workers = [follow(c, label="far"), follow(b), follow(a, first)]
    assert [each.run("pull()") for each in workers[:2]] == [1, 1]
    assert second.run("step()") == 2
    with pytest.raises(TimeoutError, match="no version after 1"):
        workers[0].run("pull(0.05)")
    with pytest.raises(TimeoutError, match="still waits for rank 0"):
        second.run("publisher.wait(timeout=0.05)")
    assert first.run("step()") == 2
    assert [each.run("pull(), weights.meta") for each in workers] == [(2, 2.0)] * 3
    second.run("publisher.wait(subscribers=3, timeout=LIMIT)")
    assert "far" in second.run("[each.label for each in publisher.subscribers()]")
    assert min(a.sent, b.sent) > 4 * MIB  # each rank sends its own shard
    by_handle = workers[0].run("s = pl.subscribe(h); s.pull(LIMIT)", h=second.pickled("publisher"))
    assert by_handle == 2


def test_ranks_that_exit_after_their_last_update_leave_it_to_be_fetched(a, b, c, start, follow):
    ranks, worker = [start(a, 0), start(b, 1)], follow(c)
    assert worker.run("pull()") == 1
    worker.begin("pull()")
    for rank in ranks:
        rank.begin("send(step()); fabric.close()")
        assert rank.result() == 2
    assert worker.result() == 2
    assert [(rank.result(), rank.exit()) for rank in ranks] == [(None, 0)] * 2
    with pytest.raises(pl.ShutDown):
        worker.run("pull()")


@pytest.mark.parametrize("killed", [0, 1])
def test_a_killed_rank_ends_the_run_and_workers_follow_the_next(a, b, c, start, follow, killed):
    ranks, worker = [start(a, 0, "version=7"), start(b, 1, "version=7")], follow(c, reconnect=True)
    assert worker.run("pull()") == 7
    ranks.pop(killed).kill()
    with pytest.raises(pl.PeerLostError, match=f"rank {killed} .* has ended or is out of reach"):
        ranks[0].run("step(); step(timeout=LIMIT)")
    worker.begin("pull(), weights.restarts")
    ranks[0].run("publisher.close(); publish(version=3)")
    start((a, b)[killed], killed, "version=3")
    assert worker.result() == (3, 1)


def test_ranks_find_each_other_again_after_resets_and_a_long_cut(a, b, c, start, follow):
    ranks, worker = [start(a, 0), start(b, 1)], follow(c, reconnect=True)
    assert worker.run("pull()") == 1
    for version, host in enumerate((a, b, c), 2):
        host.reset()
        assert [rank.run("step(timeout=LIMIT)") for rank in ranks] == [version] * 2
        assert worker.run("pull()") == version
    b.cut()
    for rank in ranks:
        rank.run("wait_until(lambda: not succeeds(lambda: publisher.wait(subscribers=9)))")
    b.repair()
    for rank in ranks:
        rank.run("""
            def is_back():
                try:
                    publisher.wait(subscribers=9, timeout=0)
                except (pl.PeerLostError, TimeoutError) as error:
                    return isinstance(error, TimeoutError)
            wait_until(is_back)
        """)
    assert [rank.run("step(timeout=LIMIT)") for rank in ranks] == [5, 5]
    assert (worker.run("pull(), weights.restarts"), follow(c).run("pull()")) == ((5, 0), 5)


def test_ranks_that_disagree_and_names_that_are_taken(a, b, c, start, tmp_path):
    first, second, third = start(a, 0), start(b, 1), c.member(timeout=1, names=tmp_path)
    for rank, options, cause in [
        (0, "", r"'policy' is taken by a publisher at 192\.0\.2\.1"),
        (1, "", "rank 1 of 'policy' is given twice"),
        (1, "version=4", "version=4, and rank 0 with version=1"),
        (2, "ranks=3", "ranks=3, and rank 0 with ranks=2"),
    ]:
        with pytest.raises(ValueError, match=cause):
            third.run(RANK.replace("512 * rank", "0") + f"publish({options}); step()", rank=rank)
        third.run("'publisher' in globals() and publisher.close()")
    assert [each.run("step(timeout=LIMIT)") for each in (first, second)] == [2, 2]


def test_a_queue_is_opened_by_name_and_a_dead_entry_is_replaced(a, b, tmp_path):
    home, away = a.member(names=tmp_path), b.member(names=tmp_path)
    create = "q = fabric.queues.create_queue('cpu', 'cpu', name='jobs')"
    with pytest.raises(pl.StaleHandleError, match="no queue is named 'jobs'"):
        away.run("pl.open_queue('jobs')")
    home.run(create + "; q.put(pattern(MIB))")
    assert away.run("same(pl.open_queue('jobs').get(timeout=LIMIT), pattern(MIB))")
    with pytest.raises(ValueError, match="is taken by a queue"):
        away.run(create)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
    home.kill()
    with pytest.raises(pl.StaleHandleError, match="'jobs' is gone"):
        away.run("pl.open_queue('jobs')")
    away.run(create + "; q.put(5)")
    assert a.member(names=tmp_path).run("pl.open_queue('jobs').get(timeout=LIMIT)") == 5


def test_names_in_a_store_of_pytorch(a, b):
    both = a.python(), b.python()
    for number, each in enumerate(both):
        each.begin(f"""
            from torch.distributed import TCPStore
            store = TCPStore("{a.address}", 29400, is_master={not number})
            fabric = pl.default_fabric("eth0", names=store)
        """)
    assert [each.result(90) for each in both] == [None, None]
    both[0].run("publisher = pl.publish([pattern(MIB)], 'policy')")
    assert both[1].run("s = pl.subscribe('policy'); s.pull(LIMIT); same(s.arrays[0], pattern(MIB))")


def test_bad_names_say_why(a, tmp_path):
    process = a.python()
    for options, error, cause in [
        ("names=folder", ValueError, "pass network= too"),
        ("network='eth0', names=folder / 'absent'", ValueError, "is not a directory"),
        ("network='eth0', names=5", TypeError, "a directory or a torch.distributed.Store"),
    ]:
        with pytest.raises(error, match=cause):
            process.run(f"pl.Fabric({options})", folder=tmp_path)
        assert not a.listeners()
    process.run("fabric = pl.Fabric(network='eth0', names=folder)")
    with pytest.raises(ValueError, match="this one has names="):
        process.run("pl.Fabric(network='eth0', names=folder.parent)")


def test_a_worker_that_waits_for_a_successor_holds_up_no_exit_and_keeps_no_mirror(
    a, b, c, start, follow
):
    mirrors = "len({m.split()[4] for m in open('/proc/self/maps') if 'peerlane-queue' in m})"
    ranks, worker = [start(a, 0), start(b, 1)], follow(c, reconnect=True)
    worker.run("import gc; gc.disable(); pull()")
    before = worker.run(mirrors)
    worker.begin("pull()")
    ranks[0].run("step()")
    ranks[1].kill()
    assert ranks[0].exit() == 0
    ranks = [start(a, 0, "version=4"), start(b, 1, "version=4")]
    assert (worker.result(), worker.run(mirrors)) == (4, before)
