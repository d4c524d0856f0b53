import contextlib
import signal

import pytest
from helpers import MIB
from hosts import Network

import peerlane as pl

NBYTES = 16 * MIB
MODEL = """
import hashlib, ml_dtypes

def model(seed):
    embedding = pattern((4096, 1024), ml_dtypes.bfloat16, seed)
    layers = [pattern(2 * MIB, "f4", seed + 1), pattern((3, 0)), pattern((), "f8", seed)]
    return {"embedding": embedding, "layers": layers, "head": embedding}

def digest(arrays):
    parts = [arrays["embedding"], *arrays["layers"], arrays["head"]]
    return hashlib.sha1(b"".join(part.tobytes() for part in parts)).hexdigest()

def train(share):
    for array in (arrays["embedding"].view("u2").reshape(-1), arrays["layers"][0].view("u4")):
        array[random.random(array.size) < share] += 1

random = np.random.default_rng(0)
"""


def publish(trainer, *workers, options=""):
    trainer.run(MODEL + f"publisher = fabric.coherence.publish(arrays := model(1), {options})")
    for worker in workers:
        worker.run(
            MODEL + "weights = fabric.coherence.subscribe(handle, into=model(2))",
            handle=trainer.pickled("publisher"),
        )


def agree(trainer, worker):
    pulled = worker.run("weights.pull(LIMIT), digest(weights.arrays)")
    return pulled == trainer.run("publisher.version, digest(arrays)")


def fetched(worker):
    return worker.run("weights.statistics().bytes_fetched")


@pytest.fixture(scope="module")
def lasting():
    with Network() as network:
        a, b = network.add_host(), network.add_host()
        yield b, a.member(), b.member(), b.member()


@pytest.fixture
def frail(a, b):
    trainer, worker = a.member(timeout=1), b.member(timeout=1)
    publish(trainer, worker)
    assert agree(trainer, worker)
    return trainer, worker


def test_changes_cross_the_link_as_deltas_once_for_a_host(lasting):
    host, trainer, *workers = lasting
    publish(trainer, *workers, options="delta=True")
    for step, most in [("None", 1.1), ("train(0.01)", 0.03), ("train(1)", 1.1)]:
        before = host.received
        trainer.run(f"{step}; publisher.update()")
        for worker in workers:
            worker.begin("weights.pull(LIMIT); digest(weights.arrays)")
        assert {worker.result() for worker in workers} == {trainer.run("digest(arrays)")}
        assert most / 4 < (host.received - before) / NBYTES < most
    assert 2 < sum(map(fetched, workers)) / NBYTES < 2.03


def test_random_updates_and_pulls_give_exact_versions(lasting):
    _, trainer, first, second = lasting
    publish(trainer, first, second, options="delta=True")
    second.run("weights, kept = fabric.coherence.subscribe(handle), []")  # it shares the snapshot
    steps = [
        "train(0.01); publisher.update()",
        "publisher.update()",
        "arrays['embedding'][5:9] = 0; publisher.update({'embedding': range(5, 9)})",
        "train(0.002); arrays['embedding'][:1500] = 1; publisher.update()",
        "train(0.01); publisher.update(); train(0.01); publisher.update()",
    ]
    for number in range(15):
        trainer.run(steps[number % 5])
        assert agree(trainer, first)
        if number % 4 == 0:
            assert agree(trainer, second)
            second.run("kept.append((weights.arrays, digest(weights.arrays)))")
    assert second.run("all(digest(arrays) == then for arrays, then in kept)")
    assert first.run("weights.statistics().partial_pulls") >= 8


def test_it_waits_times_out_and_ends_as_on_one_host(lasting):
    _, trainer, worker, _ = lasting
    publish(trainer, worker)
    assert worker.run("weights.latest_version, weights.version") == (1, 0)
    assert (fetched(worker), worker.run("asyncio.run(weights.apull())")) == (0, 1)
    with pytest.raises(TimeoutError, match="no version after 1"):
        worker.run("weights.pull(0.01)")
    worker.begin("weights.pull()")
    trainer.run("publisher.update(version=5)")
    assert worker.result() == 5
    with pytest.raises(pl.VersionGoneError):
        worker.run("weights.pull(version=4)")
    with pytest.raises(ValueError, match=r"'layers\.0' is missing"):
        worker.run("fabric.coherence.subscribe(handle, {'embedding': model(0)['head']})")
    trainer.run("train(0.1); publisher.update(); publisher.close()")
    assert agree(trainer, worker)
    with pytest.raises(pl.ShutDown):
        worker.run("weights.pull()")
    with pytest.raises(pl.StaleHandleError, match="has closed"):
        worker.run("fabric.coherence.subscribe(handle)")


def test_ranks_are_followed_and_know_who_has_fetched_and_pulled(lasting):
    _, trainer, first, second = lasting
    trainer.run("""
        whole = np.zeros((4, 6), "f4")
        halves = [{"w": pl.Shard(whole[2 * n :][:2], (2 * n, 0), whole.shape)} for n in (0, 1)]
        ranks = [pl.publish(halves[n], "w", rank=n, ranks=2, fabric=fabric) for n in (0, 1)]

        def step():
            whole[:] += np.arange(24).reshape(4, 6)
            return [rank.update(meta=whole.tolist()) for rank in ranks]
    """)
    for number, worker in enumerate((first, second)):
        worker.run(
            f"""
            into = {{"w": pl.Shard(own := np.zeros((4, 3), "f4"), (0, {3 * number}))}}
            weights = pl.subscribe(handle, into, label={number}, fabric=fabric)
            """,
            handle=trainer.pickled(f"ranks[{number}]"),
        )
    trainer.run("step()")
    assert first.run("weights.fetch(LIMIT), weights.version") == (2, 0)
    assert trainer.run("step(); step()") == [4, 4]
    for columns, worker in ((slice(3, 6), second), (slice(3), first)):
        assert worker.run("weights.pull(LIMIT, version=2)") == 2
        assert worker.run("own.tolist()") == [row[columns] for row in worker.run("weights.meta")]
    trainer.run("ranks[1].wait(2, subscribers=2, timeout=LIMIT)")
    assert first.run("weights.pull(LIMIT)") == 4
    with pytest.raises(TimeoutError, match=r"'1', process \d+ on .*, at version 2"):
        trainer.run("ranks[0].wait(timeout=0.2)")
    for worker in (first, second):  # and their last word arrives, though they leave at once
        worker.run("weights.version == 4 or weights.pull(LIMIT); weights.close()")
    trainer.run("wait_until(lambda: not ranks[1].subscribers())")
    trainer.run("ranks[1].wait(subscribers=2, timeout=LIMIT)")


def test_many_small_arrays_and_a_link_that_asks_for_deltas(lasting):
    _, trainer, worker, _ = lasting
    trainer.run("many = list(pattern((5000, 256), 'u2')); small = fabric.coherence.publish(many)")
    worker.run("weights = fabric.coherence.subscribe(handle)", handle=trainer.pickled("small"))
    worker.run("weights.pull(); weights.latest_version")  # whose answer follows the wish
    trainer.run("many[77][3] += 1; small.update()")
    whole = fetched(worker)
    assert worker.run("weights.pull(); np.stack(weights.arrays).tobytes()") == trainer.run(
        "np.stack(many).tobytes()"
    )
    assert 0 < fetched(worker) - whole < 10


@pytest.mark.parametrize(
    "damage",
    [
        "runs.offsets[0] = -8",
        "runs.sizes[0] = 1 << 62",
        "runs.arrays[0] = 99",
        "lengths[0] += 1",
        "lengths[:2] += [1 << 40, -1 << 40]",
    ],
)
def test_positions_from_another_host_are_checked(lasting, damage):
    _, trainer, worker, _ = lasting
    publish(trainer, worker, options="delta=True")
    assert agree(trainer, worker)
    before = worker.run("digest(weights.arrays)")
    trainer.run(f"""
        from unittest import mock
        from peerlane._network.versions import origins

        def damaged(_, size, copied, deltas, region, make=origins.LentChanges._make):
            ((runs, lengths),) = deltas
            runs, lengths = type(runs)(*map(np.copy, runs)), lengths.copy()
            {damage}
            return make([size, copied, [(runs, lengths)], region])

        train(0.01), publisher.update()
        patch = mock.patch.object(origins.LentChanges, "__new__", damaged)
        patch.start() and None
    """)
    try:
        with pytest.raises(pl.TransferError, match="out of bounds"):
            worker.run("weights.pull()")
    finally:
        trainer.run("patch.stop()")
    assert worker.run("weights.version, digest(weights.arrays)") == (1, before)
    assert agree(trainer, worker)


def test_a_subscriber_keeps_its_version_over_a_cut_link_and_catches_up(a, frail):
    trainer, worker = frail
    before, received = worker.run("digest(weights.arrays)"), a.sent
    trainer.run("train(1); publisher.update()")
    with a.slowed():
        worker.begin("weights.pull()")
        a.wait_for_sent(received + MIB)
        a.cut()
    for _ in range(2):  # the second time at once, since the host is known to be lost
        with pytest.raises(pl.PeerLostError):
            worker.result()
        worker.begin("weights.pull(0)")
    with pytest.raises(pl.PeerLostError):
        worker.result()
    trainer.run("train(1); publisher.update()")
    a.repair()
    assert worker.run("weights.version, digest(weights.arrays)") == (1, before)
    worker.run("wait_until(lambda: succeeds(lambda: weights.latest_version))")
    assert agree(trainer, worker)


def test_a_connection_that_has_ended_is_made_again(a, frail):
    trainer, worker = frail
    with a.resetting():
        worker.run("wait_until(lambda: not succeeds(lambda: weights.latest_version))")
    trainer.run("train(0.01); publisher.update()")
    worker.run("wait_until(lambda: succeeds(lambda: weights.latest_version))")
    assert agree(trainer, worker)


def test_a_publisher_killed_in_mid_fetch_leaves_the_last_version(a, frail):
    trainer, worker = frail
    before, sent = worker.run("digest(weights.arrays)"), a.sent
    trainer.run("train(1); publisher.update()")
    with a.slowed():
        worker.begin("weights.pull()")
        a.wait_for_sent(sent + MIB)
        trainer.kill()
    with pytest.raises(pl.PeerLostError):
        worker.result()
    assert worker.run("weights.version, digest(weights.arrays)") == (1, before)


def test_a_subscriber_killed_in_mid_fetch_holds_up_nobody(a, b, frail):
    trainer, worker = frail
    other = b.member(timeout=1)
    other.run(MODEL + "weights = fabric.coherence.subscribe(h)", h=trainer.pickled("publisher"))
    trainer.run("train(1); publisher.update()")
    sent = a.sent
    with a.slowed():
        worker.begin("weights.pull()")
        a.wait_for_sent(sent + MIB)
        other.begin("weights.pull(LIMIT)")
        worker.kill()
    assert other.result() == 2
    assert other.run("digest(weights.arrays)") == trainer.run("digest(arrays)")
    trainer.run("wait_until(lambda: publisher.update() and publisher.statistics().snapshots == 2)")


def test_a_trainer_that_exits_waits_for_its_last_version_to_be_fetched(a, b):
    trainer, worker = a.member(), b.member()
    publish(trainer, worker)
    last = trainer.run("train(1); publisher.update(); digest(arrays)")
    trainer.begin("send(None); fabric.close()")
    trainer.result()
    assert worker.run("weights.pull(), digest(weights.arrays)") == (2, last)
    assert (trainer.result(), trainer.exit()) == (None, 0)
    with pytest.raises(pl.ShutDown):
        worker.run("weights.pull()")


def test_an_answer_that_cannot_be_unpickled_is_an_error(lasting):
    _, trainer, worker, _ = lasting
    trainer.run("""
        import enum
        Key = enum.Enum("Key", "first", module="hosts")
        import hosts; hosts.Key = Key
        odd = fabric.coherence.publish({Key.first: pattern(9)})
    """)
    with pytest.raises(pl.PeerlaneError, match=r"cannot be unpickled.*Key"):
        worker.run("fabric.coherence.subscribe(handle)", handle=trainer.pickled("odd"))


def test_a_stopped_subscriber_stalls_nobody_on_its_host(a, b, frail):
    trainer, worker = frail
    other = b.member(timeout=1)
    other.run(MODEL + "weights = fabric.coherence.subscribe(h)", h=trainer.pickled("publisher"))
    trainer.run("train(1); publisher.update()")
    sent = a.sent
    with contextlib.ExitStack() as stack:
        with a.slowed("50mbit"):
            worker.begin("succeeds(weights.pull)")
            a.wait_for_sent(sent + 2 * MIB)
            stack.enter_context(worker.stopped())
        assert agree(trainer, other)
    worker.result()
    worker.run("wait_until(lambda: succeeds(lambda: weights.pull(whole=True)))")
    received = b.received
    trainer.run("train(1); publisher.update()")
    assert agree(trainer, worker)
    assert agree(trainer, other)
    assert b.received - received < 1.1 * NBYTES  # they share a mirror again


def test_a_timeout_holds_in_mid_fetch_and_the_fetch_goes_on(a, b):
    trainer, worker = a.member(), b.member()
    publish(trainer, worker)
    before = worker.run("digest(weights.arrays)")
    with a.slowed("20mbit"), pytest.raises(TimeoutError, match="still on its way"):
        worker.run("weights.pull(0.1)")
    assert worker.run("weights.version, digest(weights.arrays)") == (0, before)
    a.wait_for_sent(NBYTES)
    assert agree(trainer, worker)
    assert a.sent < 1.2 * NBYTES


@pytest.mark.parametrize("axis", [0, 1])
def test_a_host_fetches_only_the_boxes_that_its_subscribers_need(lasting, axis):
    host, trainer, *workers = lasting
    arrays = "whole = pattern((256, 1 << 16)); parts = np.split(whole, 4, axis)"
    trainer.run(f"{arrays}; publisher = pl.publish({{'w': whole, 'unused': whole + 1}})", axis=axis)
    for number, worker in enumerate(workers):
        worker.run(
            f"""
            {arrays}
            def shard(n):
                return pl.Shard(own, np.eye(2, dtype=int)[axis] * own.shape[axis] * n)
            own = np.zeros_like(parts[0])
            weights = pl.subscribe(handle, lambda: {{"w": shard(number)}}, strict=False)
            """,
            handle=trainer.pickled("publisher"),
            axis=axis,
            number=number,
        )
    before = host.received
    for worker in workers:
        assert worker.run("weights.pull(LIMIT); same(own, parts[number])")
    assert 8 * MIB < host.received - before < 9 * MIB
    assert workers[0].run("number = 3; weights.pull(LIMIT, whole=True); same(own, parts[3])")
    assert 12 * MIB < host.received - before < 13.5 * MIB


def test_random_boxes_of_random_updates_are_exact(lasting):
    _, trainer, *workers = lasting
    steps = """
        random, whole = np.random.default_rng(1), pattern((40, 6, 3000), "u2")
        def step():
            rows, kind = np.unique(random.integers(0, 40, 3)), random.integers(3)
            chosen = random.random(whole.shape) < (0.01, 1, 0.3)[kind]
            chosen[np.setdiff1d(range(40), rows) if kind == 1 else []] = False
            whole[chosen] += 1
            return {"w": rows} if kind == 1 else None
    """
    trainer.run(
        steps
        + """
        halves = [{"w": pl.Shard(whole[:, n : n + 3], (0, n, 0), whole.shape)} for n in (0, 3)]
        ranks = [pl.publish(halves[n], "boxes", rank=n, ranks=2, delta=True) for n in (0, 1)]
    """
    )
    for seed, worker in enumerate(workers):
        worker.run(
            steps
            + """
        choices = np.random.default_rng(seed)
        def choose():
            global box, into
            box = tuple(slice(*np.sort(choices.choice(n + 1, 2, False))) for n in whole.shape)
            into = {"w": pl.Shard(np.zeros_like(whole[box]), [each.start for each in box])}
        choose()
        weights = pl.subscribe(handle, lambda: into)
            """,
            handle=trainer.pickled("ranks[0]"),
            seed=seed,
        )
    for number in range(40):
        trainer.run("changed = step(); [each.update(changed) for each in ranks]")
        for seed, worker in enumerate(workers):
            worker.run("step()" + "; choose()" * (number % 7 == seed))
            if number % 5 >= 2 * seed:
                assert worker.run("weights.pull(LIMIT); same(into['w'].array, whole[box])")
    assert workers[0].run("weights.statistics().partial_pulls") > 10


@pytest.fixture
def chain(network):
    """A trainer and three workers, each on a host of its own."""
    hosts = [network.add_host() for _ in range(4)]
    trainer, *workers = [host.member(timeout=1) for host in hosts]
    publish(trainer, *workers, options="delta=True")
    return hosts, trainer, workers


def test_hosts_pass_versions_and_their_changes_on(chain):
    hosts, trainer, workers = chain
    for step, most in [("None", 1.1), ("train(0.04)", 0.1), ("train(1)", 1.1)]:
        before = hosts[0].sent
        trainer.run(f"{step}; publisher.update()")
        for worker in workers:
            worker.begin("weights.pull(LIMIT); digest(weights.arrays)")
        assert {worker.result() for worker in workers} == {trainer.run("digest(arrays)")}
        assert most / 3 < (hosts[0].sent - before) / NBYTES < most


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_hosts_go_round_one_in_the_middle_that_is_lost(chain, fate):
    hosts, trainer, (first, middle, last) = chain
    with hosts[0].slowed("40mbit"):
        for host, worker in zip(hosts, (first, middle, last), strict=False):
            worker.begin("weights.pull(LIMIT); digest(weights.arrays)")
            host.wait_for_sent(MIB)  # so each gets it from the one before
        assert not first.has_result()  # it passes on what it has so far
        middle.process.send_signal(fate)
    assert {first.result(), last.result()} == {trainer.run("digest(arrays)")}
    assert hosts[0].sent < 1.2 * NBYTES


def test_a_host_that_has_closed_its_subscriber_is_gone_round(chain):
    _, trainer, (first, second, _) = chain
    assert agree(trainer, first)
    first.run("weights.close()")
    assert agree(trainer, second)


def test_a_fetch_that_fails_unattended_holds_nothing_at_the_trainer(a, frail):
    trainer, worker = frail
    worker.run("import gc; gc.disable()")
    trainer.run("train(1); publisher.update()")
    with a.slowed():
        with pytest.raises(TimeoutError):
            worker.run("weights.pull(0)")
        a.cut()
    worker.run("wait_until(lambda: not succeeds(lambda: weights.latest_version))")
    a.repair()
    worker.run("wait_until(lambda: succeeds(lambda: weights.latest_version))")
    trainer.run("wait_until(lambda: publisher.update() and publisher.statistics().snapshots == 2)")
    assert trainer.exit() == 0
