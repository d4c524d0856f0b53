"""Many arrays as one, so that a transfer's cost follows its bytes and not their number."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from peerlane._arrays.foreign import Foreign, Several
from peerlane._devices import pinning
from peerlane._devices.cuda import gpus
from peerlane._native import View

Numbers: TypeAlias = NDArray[np.int64]

LOOSE = -1
"""The kind of an array that is strided or in a file, and so needs a part to itself."""


class Bundle:
    """Arrays, sorted into kinds that take the same routes."""

    def __init__(self, views: Sequence[View]) -> None:
        self.views = views
        self.addresses: Numbers = np.array([view.address for view in views], np.int64)
        self.sizes: Numbers = np.array([view.nbytes for view in views], np.int64)
        self.kinds: Numbers = np.full(len(views), LOOSE)
        members: dict[tuple[object, ...], list[int]] = {}
        may_be_pinned = bool(gpus.in_use())
        for number, view in enumerate(views):
            if view.contiguous and view.fd < 0 and view.nbytes:
                on_host = view.device.capabilities.host_accessible
                pinned = may_be_pinned and on_host and pinning.is_pinned(view)
                traits = view.device, view.managed, pinned, type(view.owner) is Foreign
                members.setdefault(traits, []).append(number)
        self.samples: list[View] = []
        """One of each kind, to choose routes by."""
        self.stand_ins: list[View] = []
        """The same, but keeping all of that kind alive."""
        for kind, numbers in enumerate(members.values()):
            self.kinds[numbers] = kind
            self.samples.append(sample := views[numbers[0]])
            self.stand_ins.append(sample.owned_by(Several([views[n].owner for n in numbers])))


class Starts(NamedTuple):
    """Where each of several runs of bytes begins."""

    bundle: Bundle
    arrays: Numbers
    offsets: Numbers
    """In bytes, as if the array were contiguous."""

    def addresses(self) -> Numbers:
        return self.bundle.addresses[self.arrays] + self.offsets

    def views(self, chosen: NDArray[np.bool_]) -> Iterator[View]:
        """Yields, once each, the arrays in which the chosen runs lie."""
        for number in np.flatnonzero(np.bincount(self.arrays[chosen])).tolist():
            yield self.bundle.views[number]

    @classmethod
    def of_each(cls, bundle: Bundle) -> "Starts":
        return cls(bundle, np.arange(len(bundle.views)), np.zeros_like(bundle.sizes))
