"""`publish` and `subscribe`: weight sync in the process's default fabric."""

from collections.abc import Callable
from typing import Any, Unpack

from peerlane._coherence.manager import P2PMemoryCoherenceManager
from peerlane._devices.callers import on_callers_streams
from peerlane._devices.registry import DeviceLike
from peerlane._fabric import Fabric, default_fabric
from peerlane._versions.publisher import Publisher, PublishKeywords
from peerlane._versions.ranks import PublisherHandle
from peerlane._versions.subscriber import SubscribeKeywords, Subscriber
from peerlane._versions.writing import NEAREST_HOST, DeltaMode


class _AllPublishKeywords(PublishKeywords, total=False):
    delta: DeltaMode
    snapshot_device: DeviceLike | None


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
    """Publishes a model's weights, so that other processes can subscribe to them.

    `publish` copies the arrays' present contents into a snapshot, which is the first version. Each
    call of `Publisher.update` makes another version. If the model is sharded, every rank calls
    `publish` with its own shards. Nothing is gathered, and `publish` waits neither for the other
    ranks nor for subscribers. Under DDP, publish on rank 0 alone.

    Args:
        arrays: A `torch.nn.Module`, a pytree (nested dicts, lists and tuples of arrays), or a
            function that returns a pytree. The leaves may be arrays of any dtype on any device,
            `DTensor`s with any placement but `Partial`, `Shard`s or `Shards`. Tied weights are
            stored once. A module or a function is read anew at each update, so prefer a module to
            its `state_dict()`, which goes stale when the model is offloaded or cast. A module's
            keys are those of its `state_dict()`, without the prefixes that `torch.compile`, DDP and
            activation checkpointing add. Extra state that is not a tensor is left out, with a
            warning unless it is None.
        name: The name by which subscribers and the other ranks find the publisher. Without a name,
            subscribers need `Publisher.handle`.
        dtype: The dtype that floating-point arrays are cast to while they are copied, with the same
            result as PyTorch's cast. A module's buffers and dtypes under 16 bits are not cast. To
            choose for each array, pass a function from a key to a dtype, or to None for no cast.
        rank: This process's number among the ranks that publish `name` together, from 0. If there
            is a `DTensor` among the leaves, the default is `torch.distributed`'s rank. Otherwise
            pass both `rank` and `ranks`, or neither.
        ranks: The number of ranks. With a `DTensor`, the default is the world size. A key may be on
            some ranks only. If several ranks have the same unsharded array, subscribers get the
            lowest rank's.
        run: Identifies this run of the trainer. Ranks join only if they have the same `run`. The
            default is torchrun's run id and restart count.
        version: The number of the first version, from 1 up. After a restart, pass the checkpoint's
            step.
        meta: Any picklable object, which subscribers get with the first version as
            `Subscriber.meta`. Only rank 0's is used.
        delta: Whether each update finds the elements that have changed, so that subscribers fetch
            only those. Finding them takes longer than a copy in memory, so `"auto"` starts to do it
            only once a subscriber has pulled over a slow link (under 1 GB/s, or under 3 GB/s
            between hosts). True needs the snapshots to be in host memory.
        snapshot_device: Where the snapshots are kept. The default is host memory, which is pinned
            for arrays on a GPU, because workers often cannot see the trainer's GPU.
        fabric: The fabric that makes the copies. The default is `default_fabric()`.

    Returns:
        The publisher. Keep a reference to it, because dropping a publisher closes it.

    Raises:
        ValueError: The name is taken, several ranks have no name, the same rank is given twice, or
            the ranks disagree on `ranks` or `version`.
        TypeError: A leaf is not an array, or `dtype` is not a floating-point dtype.
        OutOfMemoryError: There is no room for the snapshot.

    Example:
        ```python
        import torch

        import peerlane as pl

        model = torch.nn.Linear(64, 64)
        publisher = pl.publish(model, "policy", dtype=torch.bfloat16)

        model.weight.data += 1  # a training step
        assert publisher.update(meta={"step": 100}) == 2
        ```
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
    arrays: Any,
    name: str | None = None,
    *,
    fabric: Fabric | None = None,
    **options: Unpack[_AllPublishKeywords],
) -> Publisher:
    """This is the async version of `publish`, and takes the same keywords.

    Cancelling it closes the unfinished publisher.
    """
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
    """Connects to a publisher, and returns a `Subscriber` that pulls its versions.

    No weights move until `Subscriber.pull` is called. Where a pull puts them depends on the
    arguments:

    - With `into`, each pull copies the version into your arrays, in place.
    - With `device`, each pull copies the version into arrays that the subscriber allocates once on
      that device.
    - With neither, or if `device` is where the publisher keeps its snapshots, a pull shares the
      snapshot's memory, and copies only to join shards. Each pull gives new, read-only arrays,
      which stay unchanged for as long as you keep them. PyTorch has no read-only tensors, so
      tensors on the host are copy-on-write instead. Do not write to shared tensors on a GPU.

    Args:
        name_or_handle: The name that was given to `publish`, or the publisher's `handle`. To find a
            name on another host, both fabrics need `network` and `names`.
        into: The arrays to update: a module, a pytree or a function, as for `publish`. They may be
            sharded differently from the publisher's, and only the bytes that they need are read.
            They may overlap each other only as the publisher's arrays do.
        device: The device on which the subscriber keeps its own unsharded copy.
        rename: A function from a published key to the key in `into`, or to None to skip that array.
            The key of a nested array is its path, joined with dots. `rename` also applies to the
            keys that `pull(load=...)` hands over.
        strict: Whether `into` must have exactly the published keys. With False, keys that only one
            side has are left alone, and are listed in `Subscriber.skipped`.
        cast: Whether the floating-point arrays of `into` may have other dtypes than the published
            ones. They are then cast during each pull.
        wait: How many seconds to wait for the publisher and all its ranks to start. The default is
            not to wait, and None waits without a limit.
        reconnect: Whether to follow a trainer that restarts. If the publisher has closed or died, a
            pull then waits for a new one under the same name, instead of raising.
        label: The name of this subscriber in `Publisher.subscribers` and in the metrics.
        fabric: The fabric that makes the copies. The default is `default_fabric()`.

    Returns:
        A subscriber at version 0.

    Raises:
        StaleHandleError: No publisher has that name, some of its ranks have not started, or the
            handle's publisher has closed. After a `wait`, the error is also a `TimeoutError`.
        ValueError: The keys, shapes or dtypes of `into` differ from the published ones, which the
            message then lists. It is also raised if both `into` and `device` are given, or if
            `reconnect` is set and the publisher has no name.
        PeerLostError: The publisher's process or host does not answer.

    Example:
        ```python
        import torch

        import peerlane as pl

        trainer, worker = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)
        publisher = pl.publish(trainer, "policy")

        # This part is usually in another process.
        subscriber = pl.subscribe("policy", into=worker, wait=60, reconnect=True)
        assert subscriber.pull() == 1
        assert torch.equal(worker.weight, trainer.weight)
        ```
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
    **options: Unpack[SubscribeKeywords],
) -> Subscriber:
    """This is the async version of `subscribe`, and takes the same keywords.

    Cancelling it ends the wait for the publisher.
    """
    return await _coherence(fabric).asubscribe(name_or_handle, into, device, **options)


def _coherence(fabric: Fabric | None) -> P2PMemoryCoherenceManager:
    if not isinstance(fabric, Fabric | None):
        raise TypeError(f"fabric must be a peerlane.Fabric, not {fabric!r}")
    return (fabric or default_fabric()).coherence
