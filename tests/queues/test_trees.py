"""Small structured messages, which travel without pickle, arrive as they would with it."""

import pickle

import numpy as np
import pytest
from helpers import LIMIT
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import peerlane as pl

DTYPES = st.sampled_from([*"?bBhHiIlLqQefdgFD", ">f4", "U2", "M8[s]"]).map(np.dtype)
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
ARRAYS = arrays.arrays(DTYPES, SHAPES)
KEYS = st.none() | st.booleans() | st.integers() | st.text(st.characters()) | st.binary()
LEAVES = st.one_of(
    KEYS,
    st.floats(),
    DTYPES.flatmap(arrays.from_dtype),
    ARRAYS,
    ARRAYS.map(np.transpose),
    ARRAYS.map(lambda array: pickle.loads(pickle.dumps(array))),
    st.sampled_from([100, 3000, 40_000]).map(np.arange),  # in the ring, a shared block, its own
    st.just("\ud800"),
)
TREES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


def described(thing):
    if isinstance(thing, np.ndarray | np.generic):
        values = repr(thing.tolist()) if thing.dtype.char == "g" else thing.tobytes()
        return type(thing).__name__.replace("longlong", "int64"), thing.dtype, thing.shape, values
    if isinstance(thing, dict):
        return dict, described(list(thing.items()))
    if isinstance(thing, list | tuple):
        return type(thing), list(map(described, thing))
    return type(thing), repr(thing)


@pytest.fixture(params=["factory", "drop-in"])
def queue(request, fabric):
    return pl.Queue() if request.param == "drop-in" else fabric.queues.create_queue("cpu", "cpu")


def test_any_tree_arrives_the_same_by_any_call(queue):
    @given(TREES)
    def check(tree):
        queue.put([tree]), queue.put_many([[tree], [tree]])
        for got in queue.peek(), queue.get(), *queue.get_many(2, LIMIT):
            assert described(got) == described([tree])

    check()


def test_what_is_there_twice_arrives_as_one_object(queue):
    for shared in [1], {"a": 1}, np.ones(3):
        queue.put({"x": shared, "y": (shared,)})
        got = queue.get()
        assert got["x"] is got["y"][0]
    (ring := []).append(ring)
    queue.put(ring)
    assert (got := queue.get())[0] is got


def test_its_arrays_are_the_receivers_own(queue):
    sent = np.broadcast_to(np.arange(3), 3)
    for _ in range(2):
        queue.put([sent])
    first, second = queue.get()[0], queue.get()[0]
    first += 1
    assert (sent.tolist(), second.tolist()) == ([0, 1, 2], [0, 1, 2])


def test_a_type_keeps_its_metadata(queue):
    queue.put([np.ones(2, np.dtype("f4", metadata={"unit": "m"}))])
    assert queue.get()[0].dtype.metadata == {"unit": "m"}


def test_an_integer_type_keeps_its_fields(queue):
    queue.put([np.ones(2, np.dtype((np.int32, [("low", "i2"), ("high", "i2")])))])
    assert queue.get()[0].dtype.names == ("low", "high")


def test_an_array_that_a_transfer_has_yet_to_fill_is_waited_for(fabric, queue, gate):
    fabric.scheduler.schedule(np.ones(4), late := np.zeros(4), after=gate)
    with pytest.raises(Exception, match="nothing was sent"):
        queue.put([late], timeout=0.01)
    gate.set_result(None)
    queue.put([late])
    assert queue.get()[0].all()


def test_a_stale_replica_is_brought_up_to_date_first(fabric, queue):
    source = fabric.buffers.create(np.zeros(4), "cpu:0").wait()
    array = (replica := fabric.coherence.replicate(source, "cpu:1").wait()).numpy()
    fabric.scheduler.schedule(np.ones(4), source).result(LIMIT)
    queue.put([array])
    assert queue.get()[0].all()
    del replica


def test_small_tensors_keep_their_types_and_their_memory(queue):
    torch = pytest.importorskip("torch")
    kinds = torch.bool, torch.int16, torch.int64, torch.bfloat16, torch.float32, torch.complex64
    for sent in (torch.arange(6).view(2, 3).to(kind)[1] for kind in kinds):
        queue.put({"t": sent})
        assert (got := queue.get()["t"]).dtype == sent.dtype
        assert torch.equal(got, sent)
        assert sent.untyped_storage().resizable()


def test_damaged_bytes_raise_and_never_crash():
    from peerlane._channels import trees  # another host could send any

    whole = trees.encode({"a": [np.ones((2, 3)), np.float32(1), "é", (1, 2.0, None)]})

    @given(st.integers(0, len(whole) - 1), st.binary(min_size=1, max_size=8))
    def check(start, damage):
        with pytest.raises(pl.TransferError, match="damaged"):
            trees.decode(whole[:start])
        try:
            trees.decode(whole[:start] + damage + whole[start + len(damage) :])
        except Exception as error:
            assert isinstance(error, pl.TransferError | ValueError | TypeError)  # noqa: PT017

    check()
