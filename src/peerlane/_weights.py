"""`publish` and `subscribe`: weight sync in the process's default fabric."""

from collections.abc import Callable
from typing import Any

from peerlane._coherence.manager import P2PMemoryCoherenceManager
from peerlane._devices.callers import on_callers_streams
from peerlane._devices.registry import DeviceLike
from peerlane._fabric import Fabric, default_fabric
from peerlane._versions.publisher import Publisher
from peerlane._versions.ranks import PublisherHandle
from peerlane._versions.subscriber import Subscriber
from peerlane._versions.writing import NEAREST_HOST, DeltaMode


def publish(
    arrays: Any,
    name: str | None = None,
    *,
    dtype: Any = None,
    rank: int | None = None,
    ranks: int | None = None,
    run: object = None,
    version: int = 1,
    meta: Any = None,
    delta: DeltaMode = "auto",
    snapshot_device: DeviceLike | None = None,
    fabric: Fabric | None = None,
) -> Publisher:
    """Makes the first version of a module, a pytree of arrays or a function that returns one.

    Args:
        arrays: Its leaves are arrays, `DTensor`s, `Shard`s or `Shards`.
        name: What subscribers, and the other ranks, find it by.
        dtype: The type that floating-point arrays are cast to, but for a module's buffers and types
            under 16 bits. Or a function from a key to a type, or to None for no cast.
        rank: This process's place among the `ranks` that publish `name` together. With a `DTensor`
            among the leaves, the defaults are `torch.distributed`'s.
        ranks: Their number.
        run: Ranks join only under the same one. The default is torchrun's id and restart count.
        version: The number of the first version.
        meta: Any picklable object, which subscribers get with that version. Rank 0's counts.
        delta: Whether subscribers fetch only the elements that have changed. "auto" does that for
            slow links.
        snapshot_device: Where versions are kept. The default is host memory.
        fabric: The default is `default_fabric()`.
    """
    return _coherence(fabric).publish(
        arrays,
        name,
        dtype=dtype,
        rank=rank,
        ranks=ranks,
        run=run,
        version=version,
        meta=meta,
        delta=delta,
        snapshot_device=NEAREST_HOST if snapshot_device is None else snapshot_device,
    )


@on_callers_streams
async def apublish(
    arrays: Any, name: str | None = None, *, fabric: Fabric | None = None, **options: Any
) -> Publisher:
    if options.get("snapshot_device") is None:
        options["snapshot_device"] = NEAREST_HOST
    return await _coherence(fabric).apublish(arrays, name, **options)


def subscribe(
    name_or_handle: str | PublisherHandle,
    into: Any = None,
    device: DeviceLike | None = None,
    *,
    rename: Callable[[Any], Any] | None = None,
    strict: bool = True,
    cast: bool = False,
    wait: float | None = 0,
    reconnect: bool = False,
    label: str | None = None,
    fabric: Fabric | None = None,
) -> Subscriber:
    """Follows a publisher. Each `pull` updates `into` in place, or else a copy on `device`.

    With neither, or on the snapshots' own device, a pull shares the snapshot instead.

    Args:
        name_or_handle: A publisher's name or `.handle`.
        into: Whatever `publish` takes, sharded in any way.
        device: Where to keep whole arrays.
        rename: A function from a published key to the key in `into`, or to None to skip it.
        strict: With False, keys that only one side has are left alone, and listed in `.skipped`.
        cast: Whether floating-point types may differ.
        wait: The seconds to wait for the name and all its ranks. None is for ever.
        reconnect: Whether a `pull` waits for a publisher that has gone to come back under its name.
        label: What the publisher calls this subscriber.
        fabric: The default is `default_fabric()`.
    """
    return _coherence(fabric).subscribe(
        name_or_handle,
        into,
        device,
        rename=rename,
        strict=strict,
        cast=cast,
        wait=wait,
        reconnect=reconnect,
        label=label,
    )


async def asubscribe(
    name_or_handle: str | PublisherHandle,
    into: Any = None,
    device: DeviceLike | None = None,
    *,
    fabric: Fabric | None = None,
    **options: Any,
) -> Subscriber:
    return await _coherence(fabric).asubscribe(name_or_handle, into, device, **options)


def _coherence(fabric: Fabric | None) -> P2PMemoryCoherenceManager:
    if not isinstance(fabric, Fabric | None):
        raise TypeError(f"fabric must be a peerlane.Fabric, not {fabric!r}")
    return (fabric or default_fabric()).coherence
