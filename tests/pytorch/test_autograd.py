"""Peerlane's writes are writes to PyTorch, and other code's writes are noticed by a pull."""

import numpy as np
import pytest
import torch
from helpers import LIMIT, MIB

import peerlane as pl


def pull(fabric, new, weight):
    publisher = fabric.coherence.publish([new])
    fabric.coherence.subscribe(publisher.handle, [weight.detach()]).pull(LIMIT)


def fetch(fabric, new, weight):
    fabric.coherence.track(weight, new)
    fabric.coherence.synchronize(new)


def transfer(start):
    return lambda fabric, new, weight: start(fabric.scheduler, new, weight).result(LIMIT)


WRITES = {
    "schedule": transfer(lambda by, new, weight: by.schedule(new, weight)),
    "wrapped": transfer(lambda by, new, weight: by.schedule(new, pl.wrap(weight[:])[:])),
    "many": transfer(lambda by, new, weight: by.schedule_many([new], [weight])),
    "blocks": transfer(lambda by, new, weight: by.schedule_blocks(new, weight, [0], [0])),
    "broadcast": transfer(lambda by, new, weight: by.broadcast(new, [weight])),
    "pull": pull,
    "fetch": fetch,
}


@pytest.mark.parametrize("size", [4, MIB])
@pytest.mark.parametrize("write", WRITES)
def test_autograd_refuses_a_weight_that_has_been_overwritten(fabric, write, size):
    new, given = torch.full((1, size), 5.0), torch.ones(1, size, requires_grad=True)
    fabric.scheduler.schedule(new, new.clone()).result()  # so that a small copy takes its short way
    weight = torch.nn.Parameter(torch.ones(1, size))
    loss = (weight * given).sum()
    WRITES[write](fabric, new, weight)
    assert weight[0, 0] == 5
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("write", WRITES)
def test_an_inference_tensor_can_be_written(fabric, write):
    with torch.inference_mode():
        weight = torch.ones(1, 4)
    WRITES[write](fabric, torch.full((1, 4), 5.0), weight)
    assert weight[0, 0] == 5


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("layout", [np.copy, np.asfortranarray])
@pytest.mark.parametrize("touched", ["small", "large", "changed", None])
def test_a_partial_pull_notices_any_write_to_a_whole_array(fabric, delta, layout, touched):
    shapes = {"small": (1, 3), "large": (300, 70), "changed": (50, 9), "empty": (0, 2)}
    live = {name: np.zeros(shape, "f4") for name, shape in shapes.items()}
    into = {name: layout(array) for name, array in live.items()}
    publisher = fabric.coherence.publish(live, delta=delta)
    subscriber = fabric.coherence.subscribe(publisher.handle, into)
    subscriber.pull(LIMIT)
    if touched:
        into[touched] += 1
    live["changed"][7, 1] = 2
    publisher.update({"changed": [7]})
    subscriber.pull(LIMIT)
    assert all(np.array_equal(into[name], live[name]) for name in live)
    assert subscriber.statistics().partial_pulls == (touched is None)


def test_changed_takes_the_start_of_a_dotted_key_and_no_new_values(fabric):
    state = torch.nn.ModuleDict({"head": torch.nn.Linear(4, 4).bfloat16()}).state_dict()
    state["steps"] = torch.zeros(4, dtype=torch.int64)
    publisher = fabric.coherence.publish(state)
    subscriber = fabric.coherence.subscribe(publisher.handle)
    state["head.bias"].fill_(3)
    assert publisher.update(["head"]) == subscriber.pull(LIMIT)
    assert subscriber.arrays["head.bias"].tolist() == [3] * 4
    with pytest.raises(TypeError, match="takes no new values"):
        publisher.update({"head.bias": torch.ones(4, dtype=torch.bfloat16)})
    with pytest.warns(UserWarning, match="taken for rows"):
        publisher.update({"steps": torch.tensor([1, 1, 2, 3])})


def test_a_write_to_a_shared_snapshot_reaches_nobody_else(fabric):
    weights = {"tensor": torch.ones(5000), "array": np.ones(3)}
    publisher = fabric.coherence.publish(weights)
    writer, reader = (fabric.coherence.subscribe(publisher.handle) for _ in range(2))
    writer.pull(LIMIT)
    merged = writer.arrays["tensor"].add_(100)
    reader.pull(LIMIT)
    kept = reader.arrays["tensor"]
    assert not reader.arrays["array"].flags.writeable
    for value in (2, 3, 4):
        weights["tensor"][0] = value
        publisher.update({"tensor": [0]})
        reader.pull(LIMIT)
        assert torch.equal(reader.arrays["tensor"], weights["tensor"])
    assert (merged.unique().tolist(), kept.unique().tolist()) == ([101], [1])
