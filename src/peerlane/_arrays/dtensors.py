"""Finds the boxes of a PyTorch `DTensor` that this process holds, without any collective."""

import functools
import itertools
import sys
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    offset: Shape
    """In the whole tensor."""
    local_offset: Shape
    shape: Shape


def is_dtensor(leaf: object) -> bool:
    return isinstance(leaf, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_tensor(dtensor: Any) -> Any:
    """Returns this process's part. `to_local()` would make a new tensor, and tell autograd."""
    return dtensor._local_tensor  # noqa: SLF001


def default_rank() -> tuple[int, int]:
    """Returns this process's rank in `torch.distributed`, and the number of ranks."""
    distributed = sys.modules["torch.distributed"]
    return distributed.get_rank(), distributed.get_world_size()


def boxes_of(dtensor: Any) -> tuple[Box, ...]:
    mesh, local_shape = dtensor.device_mesh, local_tensor(dtensor).shape
    if (coordinate := mesh.get_coordinate()) is None:
        return ()  # this process is not in its mesh
    return _boxes(dtensor.shape, local_shape, dtensor.placements, mesh.shape, tuple(coordinate))


@functools.lru_cache(maxsize=1024)
def _boxes(
    shape: Shape, local_shape: Shape, placements: Any, mesh_shape: Shape, coordinate: Shape
) -> tuple[Box, ...]:
    """Each placement cuts what the ones before it have left, as `distribute_tensor` does."""
    held = [[range(extent)] for extent in shape]  # for each axis, the indices in their local order
    for placement, count, index in zip(placements, mesh_shape, coordinate, strict=True):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            # A strided shard takes its chunk from each of the chunks of a later placement.
            splits = getattr(placement, "split_factor", 1)
            chunks = [_chunk(held[placement.dim], splits, split) for split in range(splits)]
            held[placement.dim] = [run for chunk in chunks for run in _chunk(chunk, count, index)]
        elif not placement.is_replicate():
            raise ValueError(
                f"a DTensor with the placement {placement!r} holds no box of its values; "
                "redistribute() it to Shard or Replicate first"
            )
    if (expected := tuple(sum(map(len, runs)) for runs in held)) != tuple(local_shape):
        raise ValueError(
            f"a DTensor's local shape is {tuple(local_shape)}, where its placements give "
            f"{expected}; pass its to_local() as a peerlane.Shard"
        )
    axes = [
        [(run.start, sum(map(len, runs[:nth])), len(run)) for nth, run in enumerate(runs)]
        for runs in held
    ]
    return tuple(
        Box(*(tuple(side[field] for side in sides) for field in range(3)))
        for sides in itertools.product(*axes)
    )


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """Cuts indices as `torch.chunk` does: into equal chunks, of which the last may fall short."""
    size = -(-sum(map(len, runs)) // count)
    start, chunk = index * size, []
    for run in runs:
        chunk.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return list(filter(None, chunk))
