"""What a training loop needs around its versions: notes, other keys and types, and who has what."""

import functools
import gc
import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from faults.footprint import Footprint
from helpers import LIMIT, same

import peerlane as pl


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture
def publish(fabric, name):
    return functools.partial(pl.publish, name=name, fabric=fabric)


@pytest.fixture
def subscribe(fabric, name):
    return functools.partial(pl.subscribe, name, fabric=fabric)


def test_meta_belongs_to_its_version(publish, subscribe):
    publisher, subscriber = publish(np.ones(3), version=40, meta={"step": 0}), subscribe()
    assert (subscriber.meta, subscriber.pull(0), subscriber.meta) == (None, 40, {"step": 0})
    with pytest.raises(TypeError, match="pickle"):
        publisher.update(meta=(each for each in ()))
    publisher.update()
    assert (subscriber.meta, subscriber.pull(0), subscriber.meta) == ({"step": 0}, 41, None)


def test_keys_can_be_renamed_and_skipped(publish, subscribe):
    into = {"new": np.zeros(2), "own": np.zeros(2)}
    rename = {"old": "new", "dropped": None, "theirs": "theirs"}.get
    with publish({key: np.ones(2) for key in ("old", "dropped", "theirs")}):
        with pytest.raises(ValueError, match="'theirs' is missing; 'own' is unexpected"):
            subscribe(into, rename=rename)
        with pytest.raises(ValueError, match="'old' and 'dropped' both become 'new'"):
            subscribe(into, rename=lambda _: "new")
        (subscriber := subscribe(into, rename=rename, strict=False)).pull(0)
    assert (into["new"].all(), into["own"].any()) == (True, False)
    assert subscriber.skipped == ["theirs", "own"]


def test_a_common_prefix_is_named(publish, subscribe):
    with publish({f"module.{n}": np.ones(1) for n in range(9)}), pytest.raises(ValueError) as error:  # noqa: PT011
        subscribe({f"{n}": np.ones(1) for n in range(9)})
    for part in ("'module.0' is missing", "and 4 more", "'0' is unexpected", "prefix 'module.'"):
        assert part in str(error.value)


def test_a_subscriber_casts_only_when_asked_to(publish, subscribe):
    live, into = np.linspace(0, 1, 9, dtype="f4"), np.zeros(9, "f2")
    with publish(live):
        with pytest.raises(ValueError, match="pass cast=True"):
            subscribe(into)
        with pytest.raises(ValueError, match="is int32"):
            subscribe(np.zeros(9, "i4"), cast=True)
        subscribe(into, cast=True).pull(0, verify=True)
    assert same(into, live.astype("f2"))


def test_dtype_casts_floating_point_arrays_or_those_that_a_function_chooses(fabric):
    live = {"a": np.full(9, 0.1, "f4"), "b": np.full(9, 0.1), "count": np.arange(9)}
    for dtype, types in (("f2", ["f2", "f2", "i8"]), ({"a": "f2"}.get, ["f2", "f8", "i8"])):
        with pl.publish(live, dtype=dtype, fabric=fabric) as publisher:
            (subscriber := pl.subscribe(publisher.handle, fabric=fabric)).pull(0)
        expected = map(np.ndarray.astype, live.values(), types)
        assert all(map(same, subscriber.arrays.values(), expected))
    with pytest.raises(TypeError, match="floating-point type"):
        pl.publish(live, dtype="i4", fabric=fabric)


def test_a_function_is_read_at_each_update_and_pull(publish, subscribe):
    trainer, worker = [np.ones(3)], [np.zeros(3)]
    publisher, subscriber = publish(trainer.copy), subscribe(worker.copy)
    subscriber.pull(0)
    trainer[0], worker[0] = np.full(3, 2.0), np.zeros(3)
    publisher.update([])
    publisher.update()
    assert (subscriber.pull(0), worker[0].tolist()) == (3, [2, 2, 2])


def test_load_gets_whole_arrays_by_their_new_keys(publish, subscribe):
    whole, loaded = np.arange(6.0), {}
    halves = pl.Shards(*(pl.Shard(whole[n : n + 3], (n,), (6,)) for n in (3, 0)))

    def load(pairs):
        loaded.update((key, array.copy()) for key, array in pairs)

    with publish({"a": halves, "b": [whole]}):
        subscriber = subscribe(rename=str.upper)
        with pytest.raises(ZeroDivisionError):
            subscriber.pull(0, load=lambda _: 1 / 0)
        with pytest.raises(TypeError, match="has returned a generator"):
            subscriber.pull(0, load=lambda pairs: (load([pair]) for pair in pairs))
        assert (subscriber.version, subscriber.pull(0, load=load)) == (0, 1)
        with pytest.raises(ValueError, match="takes the place of into"):
            subscribe({"b": [np.zeros(6)]}, strict=False).pull(0, load=load)
    assert list(loaded) == ["A", "B.0"]
    assert all(same(array, whole) for array in loaded.values())


def test_verify_mends_a_write_that_samples_would_miss(publish, subscribe):
    live, into = np.zeros((2, 9999)), np.ones((2, 9999))
    publisher, subscriber = publish([live]), subscribe([into])
    subscriber.pull(0)
    into[1, 1234] = live[0] = 1
    publisher.update({0: [0]})
    assert subscriber.pull(0, verify=True) == 2
    assert same(into, live)


def test_workers_switch_together_to_a_version_that_one_has_fetched(publish, subscribe):
    publisher = publish(live := np.ones(3))
    leader, other = subscribe(np.zeros(3)), subscribe(np.zeros(3))
    assert (leader.fetch(0), leader.version, leader.arrays.any()) == (1, 0, False)
    for _ in range(5):
        live += 1
        publisher.update()
    assert other.fetch(0, version=1) == leader.pull(0, version=1) == other.pull(0, version=1) == 1
    assert leader.arrays.tolist() == other.arrays.tolist() == [1, 1, 1]
    with pytest.raises(pl.VersionGoneError, match="ask for the latest"):
        subscribe().pull(0, version=1)


def test_a_fetched_version_is_not_taken_from_a_successor_with_its_number(publish, subscribe):
    with publish(np.ones(3)):
        leader, other = (subscribe(np.zeros(3), reconnect=True) for _ in "ab")
        assert leader.fetch(0) == 1
    with publish(np.full(3, 2.0)):
        assert other.fetch(0, version=1) == leader.pull(0, version=1) == other.pull(0, version=1)
        assert leader.arrays.tolist() == other.arrays.tolist() == [1, 1, 1]
        assert (other.pull(0), other.arrays[0], other.restarts) == (1, 2, 1)


def test_a_publisher_knows_who_has_which_version(publish, subscribe):
    publisher = publish(np.ones(3))
    publisher.wait(timeout=0)
    quick, slow = subscribe(label="quick"), subscribe(label="slow")
    quick.pull(0)
    listed = [(each.label, each.pid, each.version) for each in publisher.subscribers()]
    assert listed == [("quick", os.getpid(), 1), ("slow", os.getpid(), 0)]
    publisher.wait(subscribers=1, timeout=0)
    with pytest.raises(TimeoutError, match=r"1 of 2 .* these lag: 'slow', process"):
        publisher.wait(timeout=0.01)
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(publisher.wait, timeout=LIMIT)
        slow.close()
        waiting.result(LIMIT)
    assert [each.label for each in publisher.subscribers()] == ["quick"]


def test_subscribers_that_have_pulled_and_left_count_unless_a_present_one_lags(publish, subscribe):
    publisher = publish(np.ones(3))
    for _ in range(2):
        publisher.update()
        with pytest.raises(TimeoutError, match="0 of 1"):
            publisher.wait(subscribers=1, timeout=0)
        for _ in range(3):
            with subscribe() as subscriber:
                subscriber.pull(0)
        publisher.wait(subscribers=3, timeout=0)
        with pytest.raises(TimeoutError, match="3 of 4"):
            publisher.wait(subscribers=4, timeout=0)
        assert publisher.subscribers() == []
        with subscribe(label="slow"), pytest.raises(TimeoutError, match="these lag: 'slow'"):
            publisher.wait(subscribers=1, timeout=0)


def test_a_subscriber_waits_for_a_name_only_as_long_as_it_is_told(subscribe):
    for wait in (0, 0.05):
        with pytest.raises(pl.StaleHandleError):
            subscribe(wait=wait)


def test_a_subscriber_follows_a_restart_from_a_checkpoint(publish, subscribe):
    with publish([np.full(3, 9.0)], version=9):
        subscriber = subscribe(into := [np.zeros(3)], reconnect=True, label="worker")
        assert subscriber.pull(0) == 9
    with pytest.raises(TimeoutError, match="no successor"):
        subscriber.pull(0.01)
    assert subscriber.version == 9
    with ThreadPoolExecutor(1) as threads:
        pulling = threads.submit(subscriber.pull, LIMIT)
        with publish([np.full(3, 5.0)], version=5) as successor:
            assert (pulling.result(LIMIT), into[0][0], subscriber.restarts) == (5, 5, 1)
            assert [(each.label, each.version) for each in successor.subscribers()] == [
                ("worker", 5)
            ]


def test_restarts_leave_no_descriptor_or_mapping_behind(publish, subscribe):
    def resources_after_restarts():
        for _ in range(5):
            with publish(np.ones(99)):
                subscriber.pull(LIMIT)
                subscribe().fetch(0)
            with pytest.raises(TimeoutError, match="no successor"):
                subscriber.pull(0)
        return Footprint.of()[1:]

    with publish(np.ones(99)):
        subscriber = subscribe(np.zeros(99), reconnect=True)
    gc.disable()  # as in many training loops
    try:
        assert resources_after_restarts() == resources_after_restarts()
    finally:
        gc.enable()


@pytest.mark.parametrize("delta", [False, True])
def test_after_skipped_versions_only_what_changed_in_them_is_copied(publish, subscribe, delta):
    live = {key: np.zeros(9999) for key in ("base", "a", "b")}
    publisher = publish(live, delta=delta)
    (subscriber := subscribe({key: np.ones(9999) for key in live})).pull(0)
    before = subscriber.statistics().bytes_moved
    for key in "abab":
        live[key] += 1
        publisher.update([key])
    assert subscriber.pull(0) == 5
    assert all(same(subscriber.arrays[key], live[key]) for key in live)
    assert subscriber.statistics().bytes_moved - before == 2 * live["a"].nbytes


def test_load_can_copy_the_parts_that_it_has_a_place_for(publish, subscribe):
    live = {"a": np.arange(12.0).reshape(3, 4), "b": {"c": np.ones(2, "i4")}}
    publisher, subscriber = publish(live), subscribe(rename=str.upper, cast=True)
    corner = np.zeros((2, 2), "f4")

    def load(weights):
        assert weights.types == {"A": (np.float64, (3, 4)), "B.C": (np.int32, (2,))}
        weights.copy_into({"A": pl.Shard(corner, (1, 2))})
        assert weights.array("B.C").tolist() == [1, 1]

    for pulls in 1, 2:
        assert subscriber.pull(0, load=load) == pulls
        assert corner.tolist() == live["a"][1:, 2:].tolist()
        assert subscriber.statistics().bytes_moved == pulls * 4 * 8
        live["a"] += 1
        publisher.update()
    with pytest.raises(ValueError, match="'a', which is not among the published keys"):
        subscriber.pull(0, load=lambda weights: weights.copy_into({"a": corner}))


def test_options_that_would_do_nothing_are_refused(publish, subscribe):
    with pytest.raises(TypeError, match=r"the dict's \.get"):
        publish({"a": np.ones(1)}, dtype={"a": "f2"})
    with publish({"a": np.ones(1)}), pytest.raises(ValueError, match="rename is for"):
        subscribe(rename=str.upper).pull(0)
