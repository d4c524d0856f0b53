"""A message is an independent copy: what `pickle` would have given at the time of the `put`."""

import copy
import pickle

import numpy as np
import pytest
import torch
from helpers import LIMIT, RECORD, pattern, same
from hypothesis import given
from hypothesis import strategies as st

import peerlane as pl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*fork")


class Points(torch.Tensor):
    pass


def tagged(tensor):
    tensor.unit = "m"
    return tensor


KINDS = {
    "plain": lambda t: t,
    "transposed": lambda t: t.T,
    "parameter": torch.nn.Parameter,
    "tagged": tagged,
    "tagged parameter": lambda t: tagged(torch.nn.Parameter(t)),
    "tagged float8": lambda t: tagged(t.view(torch.float8_e4m3fn)),
    "subclass": lambda t: t.as_subclass(Points),
    "conjugate": lambda t: torch.view_as_complex(t).conj(),
    "negative": lambda t: torch.view_as_complex(t).conj().imag,
    "sparse": lambda t: torch.sparse_coo_tensor(torch.arange(3)[None], t, (9, 2)),
    "quantized": lambda t: torch.quantize_per_tensor(t, 0.5, 0, torch.qint8),
    "ndarray": lambda t: t.numpy(),
    "fortran": lambda t: t.numpy().T,
    "records": lambda t: t.numpy().view([("x", "f4"), ("y", "f4")]),
    "recarray": lambda t: t.numpy().view([("x", "f4"), ("y", "f4")]).view(np.recarray),
    "masked": lambda t: np.ma.array(t.numpy(), mask=np.eye(3, 2)),
}


def described(array):
    if isinstance(array, np.ndarray):
        return type(array), array.dtype, array.tolist()
    dense = array.dequantize() if array.is_quantized else array.detach().to_dense()
    values = dense.resolve_conj().resolve_neg().contiguous().view(torch.uint8).tolist()
    return type(array), array.dtype, array.layout, array.requires_grad, vars(array), values


@pytest.fixture(scope="module", params=["drop-in", "factory"])
def channel(request):
    with pl.P2PMessageQueueFactory() as factory, pl.Queue() as drop_in:
        yield drop_in if request.param == "drop-in" else factory.create_queue("cpu", "cpu")


@given(st.lists(st.sampled_from(list(KINDS)), min_size=1, max_size=4), st.booleans())
def test_what_was_sent_arrives_each_time_whatever_the_sender_does_next(channel, kinds, alone):
    bases = [torch.arange(6.0).reshape(3, 2) + number for number in range(len(kinds))]
    arrays = [KINDS[kind](base) for kind, base in zip(kinds, bases, strict=True)]
    expected = []
    for _ in range(2):
        expected += map(copy.deepcopy, map(described, arrays))
        channel.put_many(arrays if alone else [arrays])
        for base in bases:
            base.add_(8)
    arrived = channel.get_many(99)
    assert list(map(described, arrived if alone else arrived[0] + arrived[1])) == expected
    assert not any(base.is_shared() for base in bases)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "float8" not in kind])
def test_it_is_what_pickle_gives_also_after_its_sender_has_exited(kind):
    context, array = pl.get_context("fork"), KINDS[kind](torch.arange(6.0).reshape(3, 2))
    with context.Queue() as channel:
        sender = context.Process(target=channel.put, args=[array])
        sender.start(), sender.join(LIMIT)
        assert described(channel.get(timeout=LIMIT)) == described(pickle.loads(pickle.dumps(array)))


@pytest.mark.parametrize("kind", ["plain", "tagged", "subclass"])
def test_a_tensor_that_is_shared_already_goes_by_reference(kind):
    base = torch.zeros(3, 2).share_memory_()
    with pl.Queue() as channel:
        channel.put(KINDS[kind](base))
        channel.get(timeout=LIMIT).add_(1)
    assert base.sum() == 6


@pytest.mark.parametrize("way", ["alone", "nested", "stream", "record", "batch"])
def test_renaming_a_messages_fields_reaches_no_other(make, way):
    nested = np.dtype([("inner", RECORD), ("last", "u1")])
    channel, sent = make(dtype=nested if way in ("record", "batch") else None), pattern(1, nested)
    for _ in range(2):
        if way == "stream":
            channel.put_stream({"a": sent})
            arrived = dict(channel.get_stream(LIMIT))["a"]
        elif way in ("record", "batch"):
            channel.put_many(sent)
            arrived = channel.get() if way == "record" else channel.get_many(1)
        else:
            channel.put(sent if way == "alone" else [sent])
            arrived = channel.get() if way == "alone" else channel.get()[0]
        assert same(np.reshape(arrived, 1), sent)
        arrived.dtype["inner"].names = "a", "b", "c"
        arrived.dtype.names = "x", "y"
    assert sent.dtype.names == ("inner", "last")


def test_a_record_queue_refuses_a_mask(make):
    masked = np.ma.array([1.0, 2.0], mask=[0, 1])
    for dtype, put in [
        ("f8", lambda channel: channel.put_many(masked)),
        ("f8", lambda channel: channel.put(masked[1])),
        ("2f8", lambda channel: channel.put(masked)),
        ([("x", "2f8")], lambda channel: channel.put((masked,))),
    ]:
        with pytest.raises(TypeError, match="mask"):
            put(channel := make(dtype=dtype))
        assert channel.empty()


@pytest.mark.parametrize("size", [3, 100_001, 3_000_000])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_write_to_a_broadcast_tensor_reaches_no_other_reader(fabric, size, streamed):
    queue = fabric.queues.create_broadcast("cpu:0", ["cpu:0", "cpu:1"])
    sent = {"first": torch.ones(5), "second": torch.arange(size)}
    (queue.put_stream if streamed else queue.put)(sent)
    for reader in (queue.reader(0), queue.reader(1)):
        got = dict(reader.get_stream(LIMIT)) if streamed else reader.get(timeout=LIMIT)
        for name, tensor in got.items():
            assert torch.equal(tensor, sent[name])
            assert torch.equal(tensor.add_(7), sent[name] + 7)


def test_a_broadcast_tensor_keeps_its_memory_from_later_messages(fabric):
    queue, kept = fabric.queues.create_broadcast("cpu:0", ["cpu:1"]), []
    for number in range(4):
        queue.put(torch.full([100_000], number))
        kept.append(queue.reader(0).get(timeout=LIMIT))
    queue.cleanup()
    assert [each.unique().tolist() for each in kept] == [[0], [1], [2], [3]]
