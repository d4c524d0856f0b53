"""Data sets, in a module that a spawned worker can import."""

import os
import signal
from collections import OrderedDict, namedtuple

import numpy as np
import torch

from peerlane.integrations.torch import collate

Pair = namedtuple("Pair", "left right")


class Tagged(torch.Tensor):
    pass


class Varied(torch.utils.data.Dataset):
    """Every kind of thing that `default_collate` knows."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        image = torch.arange(60.0).reshape(3, 4, 5) + index
        return OrderedDict(
            image=image,
            permuted=image.permute(2, 0, 1),
            narrow=Pair(image.bfloat16(), image > 30),
            numpy=(np.full((2, 2), index, "u2"), np.float32(index)),
            python=[index, index / 2, f"sample {index}" * 1000, b"bytes"],
            scalar=torch.tensor(index),
            empty=torch.empty(0, 3),
            tagged=image.as_subclass(Tagged),
        )


class Numbered(torch.utils.data.Dataset):
    """Sample `i` is a megabyte of `i`, but for the one at `fault`, which does as it is told."""

    def __init__(self, length, fault=None, action=None):
        self.length, self.fault, self.action = length, fault, action

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.action() if index == self.fault else torch.full((1 << 18,), float(index))


def refuse():
    raise KeyError("no such sample")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def collate_and_locate(samples):
    batch = collate(samples)
    return batch, place_in_queue(batch)


def place_in_queue(tensor):
    """Its file and its offset there, which all processes agree on. None outside a queue."""
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        for span, _, offset, _, inode, *name in map(str.split, maps):
            begin, end = (int(each, 16) for each in span.split("-"))
            if begin <= tensor.data_ptr() < end and "peerlane-queue" in "".join(name):
                return inode, int(offset, 16) + tensor.data_ptr() - begin
    return None


def assert_same(ours, theirs):
    """In types and order too, and tensors bit for bit."""
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert _bytes(ours) == _bytes(theirs)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


def _bytes(tensor):
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype)
    dense.view(tensor.shape).copy_(tensor.detach())
    return dense.view(torch.uint8).numpy().tobytes() if dense.numel() else b""
