"""Containers keep their type and stay untouched, and no array in one is left behind."""

import collections
import dataclasses
import types
from collections.abc import Mapping, MutableMapping

import pytest
import torch
from helpers import LIMIT

from peerlane.integrations.torch import prefetch, to


class Frozen(Mapping):
    def __init__(self, items):
        self._items = dict(items)

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Wrapper(Frozen, MutableMapping):
    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]


class Clip(list):
    pass


class Span(tuple):
    def __new__(cls, first, last):
        return super().__new__(cls, (first, last))

    def __getnewargs__(self):
        return tuple(self)


def noted(container):
    container.note = "kept"
    return container


CONTAINERS = {
    "read-only mapping": lambda tensor: noted(Frozen({0: tensor})),
    "wrapper": lambda tensor: noted(Wrapper({0: tensor})),
    "user dict": lambda tensor: noted(collections.UserDict({0: tensor})),
    "chain": lambda tensor: collections.ChainMap({}, {0: tensor}),
    "list subclass": lambda tensor: noted(Clip([tensor])),
    "tuple subclass": lambda tensor: noted(Span(tensor, tensor)),
    "result of topk": lambda tensor: tensor.topk(2),
}


@pytest.mark.parametrize("kind", CONTAINERS)
@pytest.mark.parametrize("call", ["to", "publish"])
def test_a_container_keeps_its_type_and_its_source_its_arrays(fabric, kind, call):
    source = CONTAINERS[kind](torch.ones(2))
    before = source[0]
    if call == "to":
        (copy,) = to([source], "cpu:1")
    else:
        publisher = fabric.coherence.publish([source])
        subscriber = fabric.coherence.subscribe(publisher.handle, device="cpu:1")
        subscriber.pull(LIMIT)
        (copy,) = subscriber.arrays
    assert (type(copy), getattr(copy, "note", None)) == (
        type(source),
        getattr(source, "note", None),
    )
    assert copy[0].add_(1).tolist() == [2, 2]
    assert (source[0] is before, before.tolist()) == (True, [1, 1])


def test_what_cannot_be_made_again_becomes_a_dict_and_a_size_stays_one():
    tensor = torch.ones(2)
    proxy, size = to([types.MappingProxyType({"a": tensor}), tensor.shape], "cpu:1")
    assert (type(proxy), proxy["a"] is tensor, type(size), size) == (dict, False, torch.Size, (2,))


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    images: torch.Tensor
    inner: list
    name: str = "first"


def test_dataclasses_are_entered_on_request():
    tensor = torch.ones(2)
    batch = Batch(tensor, [Batch(tensor, [])])
    assert to(batch, "cpu:1") is batch
    for moved in (
        to(batch, "cpu:1", dataclasses=True),
        *prefetch([batch], "cpu:1", dataclasses=True),
    ):
        assert (type(moved), type(moved.inner[0]), moved.name) == (Batch, Batch, "first")
        assert moved.images is moved.inner[0].images is not tensor
    assert batch.images is batch.inner[0].images is tensor


def test_a_tensor_that_stays_on_another_device_is_warned_of():
    with pytest.warns(UserWarning, match="in a Batch stay where they are.*dataclasses=True"):
        to({"batch": Batch(torch.ones(2), [Batch(torch.ones(2, device="meta"), [])])}, "cpu")
