"""One commit across ranks, and what they may get wrong. Here they share a process."""

import asyncio
import functools
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import LIMIT, same

import peerlane as pl


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture
def publish(fabric, name):
    return functools.partial(pl.publish, name=name, ranks=2, fabric=fabric)


@pytest.fixture
def subscribe(fabric, name):
    return functools.partial(pl.subscribe, name, fabric=fabric)


@pytest.fixture
def live():
    return np.ones((4, 3))


@pytest.fixture
def ranks(publish, live):
    return [publish(half(live, rank), rank=rank) for rank in (0, 1)]


def half(array, rank):
    return {"w": pl.Shard(array[2 * rank : 2 * rank + 2], (2 * rank, 0), array.shape)}


def test_a_version_is_seen_once_all_ranks_have_made_it(ranks, subscribe, live):
    subscriber = subscribe(into := {"w": np.zeros((4, 3))})
    assert subscriber.pull(0) == 1
    live += 1
    assert ranks[0].update(meta="first") == 2
    with pytest.raises(TimeoutError):
        subscriber.pull(0)
    with pytest.raises(TimeoutError, match="version 2 still waits for rank 1"):
        ranks[0].wait(timeout=0)
    assert ranks[1].update(meta="second") == subscriber.pull(0) == 2
    assert same(into["w"], live)
    assert subscriber.meta == "first"


def test_a_rank_may_start_late(publish, subscribe, live):
    late = publish(half(live, 1), rank=1)
    with ThreadPoolExecutor(2) as threads:
        subscribing = threads.submit(subscribe, wait=LIMIT)
        updating = threads.submit(late.update, timeout=LIMIT)
        first = publish(half(live, 0), rank=0)
        assert updating.result(LIMIT) == first.update() == subscribing.result(LIMIT).pull(0) == 2


def test_a_rank_that_never_starts_is_named(publish, subscribe, live):
    first = publish(half(live, 0), rank=0)
    with pytest.raises(pl.StaleHandleError, match="still lacks rank 1 of 2"):
        subscribe()
    with pytest.raises(TimeoutError, match="no process has published as rank 1"):
        first.update(timeout=0)


def test_an_update_that_fails_uses_up_its_number(ranks, subscribe, live):
    subscriber = subscribe()
    live[0] = 5
    assert ranks[0].update({"w": [0]}) == 2
    with pytest.raises(IndexError):
        ranks[1].update({"w": [9]})
    assert subscriber.pull(0) == subscriber.latest_version == 1
    live[3] = 7
    assert [each.update({"w": [3]}, timeout=0) for each in ranks] == [3, 3]
    assert subscriber.pull(0) == 3
    assert same(subscriber.arrays["w"], live)


def test_ranks_that_number_a_version_differently_never_make_it_whole(ranks, subscribe):
    ranks[0].update(version=10)
    with pytest.raises(ValueError, match="rank 0 calls this version 10, and rank 1 calls it 11"):
        ranks[1].update(version=11)
    assert subscribe().latest_version == 1
    assert [each.update(version=20, timeout=0) for each in ranks] == [20, 20]
    assert subscribe().pull(0) == 20


def test_a_rank_that_closes_ends_the_run_after_its_last_version(ranks, subscribe):
    subscriber = subscribe()
    ranks[1].update()
    ranks[1].close()
    assert ranks[0].update() == subscriber.pull(0) == 2
    with pytest.raises(pl.ShutDown, match="rank 1 of the publisher has closed"):
        ranks[0].update(timeout=LIMIT)
    with pytest.raises(pl.ShutDown, match="version 2 is its last"):
        subscriber.pull(LIMIT)


def test_each_rank_holds_two_snapshots_and_one_for_each_version_being_read(ranks, subscribe):
    def snapshots_after_updates():
        for each in ranks * 3:
            each.update(timeout=0)
        return [each.statistics().snapshots for each in ranks]

    subscriber = subscribe({"w": np.zeros((4, 3))})
    subscriber.pull(0)
    assert snapshots_after_updates() == [2, 2]
    fetched = subscriber.fetch(0)
    assert snapshots_after_updates() == [3, 3]
    subscriber.pull(0, version=fetched)
    assert snapshots_after_updates() == [2, 2]


def test_keys_may_be_on_some_ranks_and_the_lowest_ranks_plain_array_counts(publish, subscribe):
    stages = [
        publish({"layers": {rank: np.full(2, rank)}, "mean": np.full(1, rank)}, rank=rank)
        for rank in (1, 0)
    ]
    assert [each.update([("layers", 0)]) for each in stages] == [2, 2]
    (subscriber := subscribe()).pull(0)
    assert subscriber.arrays["mean"] == [0]
    assert [subscriber.arrays["layers"][n].tolist() for n in (0, 1)] == [[0, 0], [1, 1]]
    with pytest.raises(ValueError, match="'head', which is not among the published keys"):
        stages[0].update(["head"])


def test_reads_are_spread_over_ranks_that_have_the_same_box(publish, subscribe):
    ranks = [
        publish({key: pl.Shard(np.full(9, rank), (0,), (9,)) for key in range(8)}, rank=rank)
        for rank in (0, 1)
    ]
    (subscriber := subscribe([np.full(9, -1) for _ in range(8)])).pull(0)
    assert sorted(array[0] for array in subscriber.arrays) == [
        each.rank for each in ranks for _ in range(4)
    ]


def test_another_runs_rank_does_not_join(publish, subscribe, live):
    ranks = [publish(half(live, rank), rank=rank, run=rank) for rank in (0, 1)]
    with pytest.raises(pl.StaleHandleError, match="still lacks rank 1"):
        subscribe()
    assert [each.version for each in ranks] == [1, 1]


def test_tasks_can_be_ranks(fabric, name, live):
    async def rank(number):
        publisher = await pl.apublish(half(live, number), name, rank=number, ranks=2, fabric=fabric)
        for _ in range(3):
            await publisher.aupdate(timeout=LIMIT)
        await publisher.await_subscribers(subscribers=1, timeout=LIMIT)
        return publisher

    async def worker():
        subscriber = await pl.asubscribe(name, wait=LIMIT, fabric=fabric)
        await subscriber.apull(version=await subscriber.afetch(LIMIT, version=4))
        return subscriber

    async def main():
        return await asyncio.gather(worker(), rank(0), rank(1))

    assert [each.version for each in asyncio.run(main())] == [4, 4, 4]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (pl.Shard(np.ones((1, 3)), (3, 0), (4, 3)), r"no rank has published \[2:3, 0:3\] of 'w'"),
        (pl.Shard(np.ones((2, 3)), (0, 0), (4, 3)), r"no rank has published \[2:4, 0:3\] of 'w'"),
        (pl.Shard(np.ones((2, 3)), (2, 0), (5, 3)), r"disagree on 'w'.*\(5, 3\) on rank 1"),
        (pl.Shard(np.ones((2, 3), "f4"), (2, 0), (4, 3)), "disagree on 'w'.*float32 .* on rank 1"),
    ],
)
def test_holes_and_disagreements_are_found_before_any_write(
    publish, subscribe, live, second, message
):
    into = {"w": np.zeros((4, 3))}
    with publish(half(live, 0), rank=0), publish({"w": second}, rank=1):
        for target in (into, None):
            with pytest.raises(ValueError, match=message):
                subscribe(target)
    assert not into["w"].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "rank 0 of .* is given twice"),
        ({"rank": 1, "ranks": 3}, "rank 1 publishes with ranks=3, and rank 0 with ranks=2"),
        ({"rank": 1, "version": 7}, "rank 1 publishes with version=7, and rank 0 with version=1"),
        ({"rank": 2}, "there is no rank 2 among 2"),
        ({}, "both rank and ranks"),
        ({"rank": 1, "name": None}, "find each other by its name"),
    ],
)
def test_a_rank_that_does_not_fit_is_refused_and_harms_nobody(
    publish, subscribe, live, options, message
):
    with publish(half(live, 0), rank=0):
        with pytest.raises(ValueError, match=message):
            publish(half(live, 1), **options)
        with publish(half(live, 1), rank=1):
            assert subscribe().pull(0) == 1


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        (pl.Shard(np.ones((2, 3)), (3, 0), (4, 3)), r"'w'.* at \(3, 0\) lies outside its array"),
        (pl.Shard(np.ones((2, 3)), (0,), (4, 3)), "'w'.* an offset for each axis"),
        (pl.Shard(np.ones((2, 3)), (0, 0)), "'w'.* the whole's shape"),
        (
            pl.Shards(pl.Shard(np.ones(2), (0,), (4,)), pl.Shard(np.ones(2, "f4"), (2,), (4,))),
            "'w'.* differ in their type",
        ),
    ],
)
def test_a_shard_that_names_no_box_is_refused(fabric, shard, message):
    with pytest.raises(ValueError, match=message):
        pl.publish({"w": shard}, fabric=fabric)


@pytest.mark.usefixtures("ranks")
def test_a_subscribers_box_must_lie_in_its_array(subscribe):
    with pytest.raises(
        ValueError, match=r"in into, 'w'.* lies outside its array, of shape \(4, 3\)"
    ):
        subscribe({"w": pl.Shard(np.ones((2, 3)), (3, 0))})


def test_skipped_changes_reach_the_right_arrays_when_ranks_differ_in_size(publish, subscribe):
    stages = [{key: np.zeros(size) for key in keys} for keys, size in (("ab", 1), ("cd", 9999))]
    ranks = [publish(stage, rank=rank) for rank, stage in enumerate(stages)]
    live = stages[0] | stages[1]
    (subscriber := subscribe({key: np.ones_like(live[key]) for key in live})).pull(0)
    for key, rows in ("c", [100, 101, 102]), ("d", [100]):
        live[key][rows] = 1
        for rank in ranks:
            rank.update({key: rows})
    assert subscriber.pull(0) == 3
    assert all(same(subscriber.arrays[key], live[key]) for key in live)
