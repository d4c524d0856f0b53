"""`Weights`: a version as `pull(load=...)` hands it to a model's own loader."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from peerlane._arrays.dtypes import DType
from peerlane._buffers.factory import P2PBufferFactory
from peerlane._devices.device import Device
from peerlane._runtime.waiting import block
from peerlane._versions.group import Held
from peerlane._versions.matching import Rules, renamed
from peerlane._versions.pytree import Arrays, Pytree, key_of
from peerlane._versions.target import PullTarget, check_own_memory
from peerlane._versions.wholes import Wholes


class Loading:
    """What all of a subscriber's `Weights` have in common, for one run of its publisher."""

    def __init__(
        self, wholes: Wholes, rules: Rules, device: Device | None, buffers: P2PBufferFactory
    ) -> None:
        self.wholes, self.device, self._buffers = wholes, device, buffers
        self._rules = rules._replace(rename=rules.rename or (lambda key: key), strict=False)
        self._target: PullTarget | None = None
        self.numbers = renamed(wholes.manifest.keys.paths, rules.rename)
        self.bytes_moved = 0

    def target(self, pytree: Pytree) -> PullTarget:
        """Returns a plan for a pytree. The last one is kept, since planning takes a while."""
        if self._target is None or self._target.layout != pytree.layout:
            for key in (key for key in map(key_of, pytree.paths) if key not in self.numbers):
                raise ValueError(f"into has {key!r}, which is not among the published keys")
            self._target = PullTarget(self.wholes.manifest, pytree, self._rules, self._buffers)
        return self._target


class Weights(Iterator[tuple[Any, Any]]):
    """Gives a model's own loader the arrays of one version, during `pull(load=...)`.

    It is an iterator of `(key, array)` pairs, which is what vLLM's `load_weights` takes. Each array
    is unsharded, and is valid until you take the next one. Do not write to it. A loader that needs
    only parts of the arrays can call `copy_into` instead of iterating.

    Example:
        ```python
        import numpy as np

        import peerlane as pl

        publisher, model = pl.publish({"w": np.ones((2, 3))}), {}

        def load(weights):
            for key, array in weights:
                model[key] = array.T.copy()

        pl.subscribe(publisher.handle).pull(load=load)
        assert model["w"].shape == (3, 2)
        ```
    """

    def __init__(self, loading: Loading, held: Held) -> None:
        self._loading, self._held, self._keys = loading, held, iter(loading.numbers)
        self._array: Callable[[int], Any] = loading.wholes.one_by_one(held, loading.device)

    def __repr__(self) -> str:
        return f"<Weights of {len(self._loading.numbers)} arrays, version {self._held.number}>"

    def __next__(self) -> tuple[Any, Any]:
        return (key := next(self._keys)), self.array(key)

    @property
    def types(self) -> Mapping[Any, tuple[DType, tuple[int, ...]]]:
        """A mapping from each key to the NumPy dtype and the shape of its unsharded array."""
        types = self._held.group.manifest.keys.types
        return {key: types[number] for key, number in self._loading.numbers.items()}

    def array(self, key: Any) -> Any:
        """Returns the unsharded array for one key, and joins its shards if necessary.

        Raises:
            KeyError: The version has no such key.
        """
        return self._array(self._loading.numbers[key])

    def copy_into(self, into: Any) -> None:
        """Copies parts of the version into your arrays, and reads only the bytes that they need.

        Args:
            into: The arrays to fill, as for `peerlane.subscribe`. They may have any subset of the
                keys, and may be `Shard`s.

        Raises:
            ValueError: A key is not in the version, or a shape or a dtype does not match.
                Floating-point dtypes may differ if the subscriber has `cast=True`.
        """
        pytree = (arrays := Arrays(into)).present()
        check_own_memory(arrays, pytree)
        target, snapshot = self._loading.target(pytree), self._held.snapshot()
        block(target.check_ties(snapshot))
        self._loading.bytes_moved += block(target.fill(pytree, snapshot, None, math.inf))[1]
