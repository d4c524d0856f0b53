"""Published versions within one process, on every kind of device."""

import asyncio

import numpy as np
import pytest
from helpers import KIB, LIMIT, numpy_types, pattern, same, strided
from hypothesis import given
from hypothesis import strategies as st

SHAPES = {"rows": ((40, 24), "u2"), "wide": ((6, 3), "c16"), "odd": (301, "S3"), "one": ((), "f4")}


@pytest.fixture
def coherence(fabric):
    return fabric.coherence


def weights(seed):
    return {key: pattern(*kind, seed=seed) for key, kind in SHAPES.items()}


def placed(place, arrays):
    return {key: place.create(array) for key, array in arrays.items()}


def matches(arrays, expected):
    return arrays.keys() == expected.keys() and all(same(arrays[k], expected[k]) for k in expected)


@pytest.mark.parametrize("delta", [False, True])
def test_every_type_arrives_bit_for_bit(fabric, coherence, ends, delta):
    here, there = ends
    first, second = ([pattern((5, 7), t, seed) for t in numpy_types()] for seed in (0, 1))
    live, into = [list(map(place.create, first)) for place in ends]
    empty = [here.empty((0, 3))], [there.empty((0, 3))]
    with coherence.publish((live, empty[0]), delta=delta) as publisher:
        subscribers = [
            coherence.subscribe(publisher.handle, **how)
            for how in ({"into": (into, empty[1])}, {"device": there.device}, {})
        ]
        assert [(each.version, each.latest_version) for each in subscribers] == [(0, 1)] * 3
        for version, expected in ((1, first), (2, second)):
            for subscriber in subscribers:
                assert subscriber.pull(LIMIT) == subscriber.version == version
                assert all(map(same, subscriber.arrays[0], expected))
            fabric.scheduler.schedule_many(second, live)
            assert publisher.update() == publisher.version == version + 1
    assert subscribers[1].arrays[0][0].device == there.device


def test_strided_arrays_work_on_both_sides(fabric, coherence, ends):
    source, target = (place.create(pattern((8, 6), "u4", seed)) for seed, place in enumerate(ends))
    expected = target.numpy().copy()
    publisher = coherence.publish({"w": strided(source, lambda a: a[:, ::2])}, delta=True)
    subscriber = coherence.subscribe(
        publisher.handle, {"w": strided(target, lambda a: a[::-1, 3:])}
    )
    subscriber.pull(LIMIT)
    fabric.scheduler.schedule(np.arange(6, dtype="u4"), source[5])
    publisher.update({"w": [5]})
    subscriber.pull(LIMIT)
    expected[::-1, 3:] = source.numpy()[:, ::2]
    assert same(target, expected)


EDITS = st.lists(
    st.tuples(
        st.dictionaries(st.sampled_from(["rows", "wide", "odd"]), st.lists(st.integers(-6, 5))),
        st.sampled_from(["nothing", "keys", "rows"]),
        st.sets(st.integers(0, 2)),
    ),
    max_size=8,
)


@pytest.mark.parametrize("delta", [False, True])
def test_any_mix_of_hints_and_skipped_versions_gives_the_model(fabric, coherence, device, delta):
    @given(EDITS)
    def follow(edits):
        model = weights(0)
        live = {key: fabric.buffers.create(array, device) for key, array in model.items()}
        with coherence.publish(live, delta=delta) as publisher:
            ways = {"into": weights(1)}, {"device": "cpu:2"}, {}
            subscribers = [coherence.subscribe(publisher.handle, **way) for way in ways]
            kept = []
            for seed, (rows, hint, pulling) in enumerate(edits, 2):
                for key, numbers in rows.items():
                    model[key][numbers] = weights(seed)[key][numbers]
                    fabric.scheduler.schedule(model[key], live[key]).result(LIMIT)
                publisher.update({"nothing": None, "keys": list(rows), "rows": rows}[hint])
                for subscriber in map(subscribers.__getitem__, pulling):
                    assert subscriber.pull(0) == seed
                    assert matches(subscriber.arrays, model)
                if 2 in pulling:
                    kept.append((subscribers[2].arrays, {k: a.copy() for k, a in model.items()}))
            assert all(matches(*pair) for pair in kept)

    follow()


def test_hints_spare_the_other_bytes(coherence, ends):
    live, into = ({key: place.empty((64, KIB)) for key in "ab"} for place in ends)
    publisher = coherence.publish(live, delta=False)
    subscriber = coherence.subscribe(publisher.handle, into)
    moved = []
    mask = np.arange(64) < 3
    for changed in (None, "a", {"a": slice(2), "b": [7, 7, -1]}, {"b": mask}, []):
        publisher.update(changed)
        before = subscriber.statistics().bytes_moved
        subscriber.pull(LIMIT)
        moved.append(subscriber.statistics().bytes_moved - before)
    assert moved == [128 * KIB, 64 * KIB, 4 * KIB, 3 * KIB, 0]
    assert subscriber.statistics().partial_pulls == 4


def test_asyncio_waits_and_is_cancelled_without_loss(coherence, ends):
    here, there = ends

    async def main():
        async with await coherence.apublish(placed(here, weights(0)), delta=True) as publisher:
            subscriber = await coherence.asubscribe(publisher.handle, placed(there, weights(1)))
            assert await subscriber.apull() == 1
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(subscriber.apull(), 0.01)
            pulls = [asyncio.create_task(subscriber.apull(LIMIT)) for _ in range(2)]
            await asyncio.sleep(0)
            assert await publisher.aupdate(version=10) == 10
            assert await asyncio.gather(*pulls) == [10, 10]
            assert matches(subscriber.arrays, weights(0))

    asyncio.run(main())


def test_every_way_out_of_a_stale_replica_reads_it_and_a_pull_writes_it(fabric, coherence):
    source, replica = np.zeros(8), np.zeros(8)
    coherence.track(replica, source)
    queue = fabric.queues.create_queue("cpu:0", "cpu:1")
    publisher = coherence.publish([replica], delta=True)
    into = [np.zeros(8)]
    follower = coherence.replicate(into[0], "cpu:1")
    subscriber = coherence.subscribe(publisher.handle, into)

    def streamed():
        queue.put_stream({"first": np.zeros(1), "w": replica})
        return dict(queue.get_stream(LIMIT))["w"]

    def pulled():
        publisher.update(), subscriber.pull(LIMIT)
        return fabric.buffers.create(follower, "cpu:0").numpy()

    ways = [
        lambda: queue.put(replica) or queue.get(),
        lambda: queue.put([replica]) or queue.get()[0],
    ]
    for value, way in enumerate([*ways, streamed, pulled, pulled], 1):
        source[3] = value
        coherence.record_access(source, "write")
        assert way()[3] == value


def test_a_spare_snapshot_catches_up_on_hints_that_overlap(fabric, coherence, ends):
    expected = np.zeros((64, 256))
    live = ends[0].create(expected)
    publisher = coherence.publish([live])
    subscriber = coherence.subscribe(publisher.handle)
    for step in range(9):
        expected[rows := [1, 5, 6, 7 + step]] += 1
        fabric.scheduler.schedule(expected, live).result()
        publisher.update({0: rows})
        if step % 3 == 0 or step == 8:  # which holds a snapshot back for three versions
            subscriber.pull(LIMIT)
            assert same(subscriber.arrays[0], expected)
