"""What can be published, what it can be pulled into, and what is refused."""

import collections
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from faults.footprint import queue_memory
from helpers import LIMIT, MIB, pattern, same
from hypothesis import given
from hypothesis import strategies as st

import peerlane as pl
from benchmarks import machines

Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture
def coherence(fabric):
    return fabric.coherence


def model(seed, *, tied=True):
    torch.manual_seed(seed)
    layers = torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9)
    made = torch.nn.Sequential(*layers).to(torch.bfloat16).eval()
    if tied:
        made[2].weight = made[0].weight
    return made


def agree(a, b):
    tokens = torch.arange(9)
    return torch.equal(a(tokens), b(tokens))


def test_a_live_model_follows_in_place_and_tied_weights_travel_once(coherence):
    trainer, tied, untied = model(0), model(1), model(2, tied=False)
    publisher = coherence.publish(trainer.state_dict())
    subscribers = [coherence.subscribe(publisher.handle, m.state_dict()) for m in (tied, untied)]
    for _ in range(2):
        for subscriber in subscribers:
            subscriber.pull(LIMIT)
        assert agree(trainer, tied)
        assert agree(trainer, untied)
        trainer[0].weight.data[3] += 1
        publisher.update({"2.weight": torch.tensor([3])})
    everything = sum(tensor.nbytes for tensor in trainer.state_dict().values())
    assert publisher.statistics().bytes == everything - trainer[0].weight.nbytes


def test_targets_that_are_tied_take_only_a_version_in_which_they_agree(coherence):
    trainer, worker, reference = model(0, tied=False), model(1), model(1)
    publisher = coherence.publish(trainer.state_dict())
    subscriber = coherence.subscribe(publisher.handle, worker.state_dict())
    with pytest.raises(ValueError, match=r"'0.weight' and '2.weight' are tied in into"):
        subscriber.pull(LIMIT)
    assert agree(worker, reference)
    trainer[2].weight.data.copy_(trainer[0].weight.data)
    publisher.update()
    assert subscriber.pull(LIMIT) == 2
    assert agree(worker, trainer)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float4_e2m1fn_x2"])
def test_narrow_floats_are_published_as_what_they_are(coherence, name):
    if not hasattr(torch, name):
        pytest.skip("this PyTorch lacks the type")
    raw, target = torch.from_numpy(pattern((6, 8))), torch.zeros(6, 8, dtype=torch.uint8)
    dtype = getattr(torch, name)
    publisher = coherence.publish({"w": raw.view(dtype)})
    filling = coherence.subscribe(publisher.handle, {"w": target.view(dtype)})
    sharing = coherence.subscribe(publisher.handle)
    for _ in range(2):
        filling.pull(LIMIT)
        sharing.pull(LIMIT)
        assert sharing.arrays["w"].dtype == dtype
        assert torch.equal(sharing.arrays["w"].view(torch.uint8), raw)
        assert torch.equal(target, raw)
        raw[2] += 1
        publisher.update({"w": [2]})
    with pytest.raises(ValueError, match=f"is uint8 .* instead of .*{name}"):
        coherence.subscribe(publisher.handle, {"w": target})


def test_without_into_the_pytree_comes_back_shared_and_read_only(fabric, coherence):
    array, tensor = np.arange(6).reshape(2, 3).T, torch.ones(3, dtype=torch.bfloat16)
    buffer = fabric.buffers.create(np.ones(2), "cpu:0")
    pytree = collections.OrderedDict(a=[array, Pair(tensor, tensor)], b={7: buffer}, c=())
    publisher = coherence.publish(pytree)
    first, second = (coherence.subscribe(publisher.handle, device=d) for d in (None, "cpu:0"))
    assert first.arrays is None
    first.pull(LIMIT), second.pull(LIMIT)
    got = first.arrays
    assert (type(got), type(got["a"][1]), got["c"]) == (collections.OrderedDict, Pair, ())
    assert same(got["a"][0], array)
    assert got["a"][1].left is got["a"][1].right
    assert torch.equal(got["a"][1].left, tensor)
    assert not got["a"][0].flags.writeable
    assert not got["b"][7].numpy().flags.writeable
    assert np.shares_memory(got["a"][0], second.arrays["a"][0])
    assert first.statistics().bytes_moved == 0


def test_replaced_arrays_are_followed_on_both_sides(coherence):
    parameter = torch.nn.Parameter(torch.zeros(4))
    live, into = {"a": np.zeros(4), "p": parameter}, {"p": torch.ones(4), "a": np.ones(4)}
    publisher = coherence.publish(live, delta=True)
    subscriber = coherence.subscribe(publisher.handle, into)
    subscriber.pull(LIMIT)
    parameter.data = torch.full([4], 3.0)
    publisher.update()
    live["a"], into["p"] = np.full(4, 2.0), torch.ones(4)
    subscriber.pull(LIMIT), publisher.update(), subscriber.pull(LIMIT)
    assert (into["a"].tolist(), into["p"].tolist()) == ([2] * 4, [3] * 4)


def test_changes_are_not_laid_over_arrays_that_were_written_since(coherence):
    into = {"t": torch.ones(4), "n": np.ones(4)}
    publisher = coherence.publish({"t": torch.zeros(4), "n": np.zeros(4)}, delta=True)
    subscriber = coherence.subscribe(publisher.handle, into)
    subscriber.pull(LIMIT)
    into["t"] += 5
    publisher.update(), subscriber.pull(LIMIT)
    assert not into["t"].any()
    into["n"] += 5
    assert subscriber.pull(0, whole=True) == 2
    assert not into["n"].any()


@given(st.sampled_from(["u1", "u2", "f4", "f8", "c16", "S3"]), st.integers(1, 40_000), st.data())
def check_delta(coherence, dtype, size, data):
    live, into = pattern(size, dtype), np.zeros(size, dtype)
    with coherence.publish(live, delta=True) as publisher:
        subscriber = coherence.subscribe(publisher.handle, into)
        subscriber.pull(LIMIT)
        positions = data.draw(st.lists(st.integers(0, live.nbytes - 1), max_size=40))
        live.view("u1")[positions] ^= 0x80
        publisher.update(), subscriber.pull(LIMIT)
    assert same(into, live)
    assert subscriber.statistics().bytes_moved <= live.nbytes + 90 * len(positions)


def test_a_delta_gives_every_changed_bit_and_little_else(coherence):
    check_delta(coherence)


def test_a_delta_is_small_where_little_has_changed_and_never_larger_than_a_copy(coherence):
    live = {key: np.zeros(5 * MIB, ml_dtypes.bfloat16) for key in ("sparse", "dense")}
    into = {key: np.ones_like(array) for key, array in live.items()}
    publisher = coherence.publish(live, delta=True)
    subscriber = coherence.subscribe(publisher.handle, into)
    subscriber.pull(LIMIT)
    chosen = np.random.default_rng(0).random(5 * MIB) < 0.01
    for key, where, value, most in (("sparse", chosen, -0.0, 0.02), ("dense", ..., np.nan, 1)):
        live[key][where] = value
        before = subscriber.statistics().bytes_moved
        publisher.update(), subscriber.pull(LIMIT)
        assert same(into[key], live[key])
        assert subscriber.statistics().bytes_moved - before <= most * 10 * MIB


def test_auto_takes_deltas_only_for_a_slow_link():
    with pl.Fabric.rehearse(pl.Topology.parse(machines.dgx1()), 0.005) as fabric:
        live = np.zeros(MIB // 2, "u1")
        publisher = fabric.coherence.publish(live)
        subscriber = fabric.coherence.subscribe(publisher.handle, device="cpu:1")
        publisher.update(), subscriber.pull(LIMIT)
        live[7] = 1
        publisher.update(), subscriber.pull(LIMIT)
        assert same(subscriber.arrays, live)
        assert subscriber.statistics().bytes_moved == live.nbytes + 2


def test_differences_are_listed_before_anything_is_written(coherence):
    live = {"a": np.ones(2), "b": np.ones(2), "c": {"d": np.ones(2)}, "e": np.ones(2)}
    into = {"a": np.zeros(2), "b": np.zeros(3), "c": {"d": np.zeros(2, "f4")}, "f": np.zeros(2)}
    publisher = coherence.publish(live)
    listed = (
        r"'b' is float64 \(3,\) instead of float64 \(2,\); 'c.d' is float32 .*; "
        "'e' is missing; 'f' is unexpected"
    )
    with pytest.raises(ValueError, match=listed):
        coherence.subscribe(publisher.handle, into)
    live.update(into)
    with pytest.raises(ValueError, match="'f' is unexpected"):
        publisher.update()
    assert (into["a"].any(), publisher.version) == (False, 1)


def test_wrong_arguments_name_their_cause(coherence):
    shared = np.zeros((3, 2))
    publisher = coherence.publish(live := {"a": shared, "b": shared}, "taken")
    subscribe, update = coherence.subscribe, publisher.update
    frozen, wide = np.broadcast_to(0.0, (3, 2)), np.zeros((4, 2))
    for call, error, message in [
        (lambda: coherence.publish({"step": 3}), TypeError, "'step': cannot use a int"),
        (lambda: coherence.publish([], "taken"), ValueError, "is taken"),
        (lambda: coherence.publish([], 7), TypeError, "name must be a string"),
        (lambda: coherence.publish([], delta="yes"), ValueError, "delta must be"),
        (lambda: subscribe("absent"), ValueError, "no publisher is named 'absent'"),
        (lambda: subscribe(publisher), TypeError, r"publisher's \.handle"),
        (lambda: subscribe("taken", live, "cpu:1"), ValueError, "not both"),
        (lambda: subscribe("taken", {"a": shared, "b": frozen}), ValueError, "'b'.*read-only"),
        (lambda: subscribe("taken", {"a": wide[1:], "b": wide[:3]}), ValueError, "overlap"),
        (lambda: subscribe("taken").pull(-1), ValueError, "timeout"),
        (lambda: update(["z"]), ValueError, "'z', which is not among"),
        (lambda: update({"a": [3]}), IndexError, "'a' has 3 rows, and no row 3"),
        (lambda: update({"a": [0.5]}), TypeError, "must be integers"),
        (lambda: update(version=1), ValueError, "version"),
        (lambda: (live.update(b=shared.copy()), update()), ValueError, "no longer tied"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert publisher.version == 1


def test_a_version_can_be_asked_for_until_it_is_gone(coherence):
    publisher = coherence.publish([np.zeros(1)])
    subscriber = coherence.subscribe(publisher.handle)
    with pytest.raises(TimeoutError, match="no version after 1"):
        subscriber.pull(0, version=5)
    publisher.update(version=5)
    with pytest.raises(pl.VersionGoneError, match=r"version 1 is gone.*latest is 5"):
        subscriber.pull(0, version=1)
    assert [subscriber.pull(0, version=5) for _ in range(2)] == [5, 5]


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_the_last_version_outlasts_its_publisher(coherence, ending):
    publisher = coherence.publish([np.ones(3)], "again")
    subscriber, handle = coherence.subscribe("again"), publisher.handle
    if ending == "close":
        publisher.close()
        with pytest.raises(pl.ClosedError, match="Publisher is closed"):
            publisher.update()
    del publisher
    assert subscriber.pull(0) == 1
    with pytest.raises(pl.ShutDown, match="version 1 is its last"):
        subscriber.pull(LIMIT)
    with pytest.raises(pl.StaleHandleError):
        coherence.subscribe(handle)
    coherence.publish([], "again")
    subscriber.close()
    assert subscriber.arrays[0].all()


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (torch.zeros, lambda t: setattr(t, "data", t.data.view(4, 2))),
        (torch.zeros, lambda t: setattr(t, "data", t.data[:1])),
        (torch.zeros, lambda t: setattr(t, "data", t.data.view(torch.int32))),
        (np.zeros, lambda a: a.resize(4, 2)),
    ],
)
def test_a_new_shape_or_type_at_the_same_address_is_refused(coherence, make, change):
    live, into = make((2, 4)), make((2, 4))
    publisher = coherence.publish(live)
    subscriber = coherence.subscribe(publisher.handle, into)
    change(live), change(into)
    for call in (publisher.update, subscriber.pull):
        with pytest.raises(ValueError, match="instead of"):
            call()


def test_another_mode_of_pytorch_is_no_new_layout(coherence):
    publisher = coherence.publish(torch.zeros(999), delta=True)
    subscriber = coherence.subscribe(publisher.handle, torch.ones(999))
    subscriber.pull(LIMIT)
    with torch.inference_mode(), torch.autocast("cpu"):
        publisher.update(), subscriber.pull(LIMIT)
    assert subscriber.statistics().partial_pulls == 1


def test_new_strides_at_the_same_address_are_followed(coherence):
    live = torch.arange(8.0).view(2, 2, 2).transpose(0, 1)
    publisher = coherence.publish(live)
    live.transpose_(1, 2), publisher.update()
    (subscriber := coherence.subscribe(publisher.handle)).pull(LIMIT)
    assert torch.equal(subscriber.arrays, live)


def test_subscribers_that_share_their_arrays_lay_no_delta_over_each_other(coherence):
    live, into = np.zeros(999), np.zeros(999)
    publisher, other = coherence.publish(live, delta=True), coherence.publish(np.ones(999))
    first, second = (coherence.subscribe(each.handle, into) for each in (publisher, other))
    first.pull(LIMIT), second.pull(LIMIT)
    assert (first.version, second.version) == (0, 1)
    live[0] = 5
    publisher.update(), first.pull(LIMIT)
    assert same(into, live)
    assert second.pull(0, version=1) == 1
    assert into.all()


@pytest.mark.parametrize("delta", [False, True])
def test_arrays_may_overlap_as_the_publishers_do(coherence, delta):
    def fused(whole):
        return {"qkv": whole, "k": whole[2:4], "transposed": whole.T}

    live, into = fused(pattern((6, 4), "f4")), fused(np.zeros((6, 4), "f4"))
    publisher = coherence.publish(live, delta=delta)
    subscriber = coherence.subscribe(publisher.handle, dict(reversed(into.items())))
    for whole in (False, False, True):
        live["k"][1] = publisher.version
        publisher.update({"k": [1]}), subscriber.pull(LIMIT, whole=whole)
        assert same(into["qkv"], live["qkv"])
    with pytest.raises(ValueError, match="overlap, and not as the publisher's do"):
        coherence.subscribe(publisher.handle, into | {"k": into["qkv"][:2]})
    live["k"] = live["k"].copy()
    with pytest.raises(ValueError, match="'qkv' and 'k' are no longer tied"):
        publisher.update()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("device", [None, "cpu:1"])
@pytest.mark.skipif(not hasattr(ml_dtypes, "complex32"), reason="needs a later ml_dtypes")
def test_complex32_arrives_as_a_tensor(coherence, device):
    live = torch.arange(4.0).half().view(torch.complex32)
    publisher = coherence.publish(live)
    (subscriber := coherence.subscribe(publisher.handle, device=device)).pull(LIMIT)
    assert subscriber.arrays.dtype == torch.complex32
    assert subscriber.arrays.view(torch.half).tolist() == [0, 1, 2, 3]


def test_an_error_that_is_kept_holds_no_snapshot(coherence):
    publisher, errors = coherence.publish([np.zeros(4), np.ones(4)]), []
    subscriber = coherence.subscribe(publisher.handle, [np.zeros(4)] * 2)
    for version in (1, None, 1, None):
        publisher.update()
        with pytest.raises((pl.VersionGoneError, ValueError)) as raised:
            subscriber.pull(0, version=version)
        errors.append(raised.value)
    publisher.update()
    assert publisher.statistics().snapshots == 2


@pytest.mark.counts_pages
def test_a_publisher_holds_two_copies_and_one_for_each_version_that_is_still_read(coherence):
    gc.collect()
    before, live = queue_memory(), np.ones(34 * MIB, "u1")
    publisher = coherence.publish(live)
    reader = coherence.subscribe(publisher.handle)

    def copies_after_updates():
        for _ in range(3):
            publisher.update()
        return round((queue_memory() - before) / (34 * MIB), 1)

    assert copies_after_updates() == 2
    reader.pull(LIMIT)
    assert copies_after_updates() == 3
    reader.close()
    del reader
    assert copies_after_updates() == 2
    array = weakref.ref(live)
    publisher.close()
    del live
    assert (queue_memory(), array()) == (before, None)
