"""`PeerlaneTrainerWeightTransferEngine`: a publisher behind vLLM's interface for trainers."""

import functools
import uuid
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer import base

from peerlane._fabric import default_fabric
from peerlane._versions.publisher import Publisher
from peerlane._versions.shards import Shard
from peerlane._weights import publish
from peerlane.integrations.torch._together import gather


@dataclass
class PeerlaneTrainerInitInfo(base.TrainerInitInfo):
    """Chooses Peerlane in `WeightTransferTrainerFactory.trainer_init`. It needs only `rank`."""

    backend: ClassVar[str] = "peerlane"

    name: str | None = None
    """What further engines find the weights by. The default is a new one."""
    ranks: int | None = None
    """The default is the number in `torch.distributed`, or else 1."""
    dtype: torch.dtype | None = None
    """As for `peerlane.publish`."""
    timeout: float | None = 300.0
    """How long an engine waits for the slowest rank."""
    network: str | None = None
    """With `names`, the interface by which ranks and engines on several hosts reach each other."""
    names: str | None = None
    """A folder that all those hosts see."""


class PeerlaneTrainerWeightTransferEngine(
    base.TrainerWeightTransferEngine[PeerlaneTrainerInitInfo]
):
    """Publishes a `WeightSource`, and has the engines behind a client take each version."""

    init_info_cls = PeerlaneTrainerInitInfo

    publisher: Publisher
    _timeout: float | None

    @classmethod
    def trainer_init(
        cls, init_info: PeerlaneTrainerInitInfo, *, client: Any, source: Any = None
    ) -> Self:
        if source is None:
            raise ValueError("the back end 'peerlane' needs source=, such as ModuleSource(model)")
        rank, everyone = init_info.rank, dist.get_world_size() if dist.is_initialized() else 1
        ranks = init_info.ranks or everyone
        if init_info.name is None and ranks not in (1, everyone):
            raise ValueError("ranks that are not all of torch.distributed's need a name; pass one")
        name = init_info.name or gather(uuid.uuid4().hex, [None] * (ranks > 1))[0]
        made = cls(client=client, source=source, is_sender=init_info.is_sender, rank=rank)
        read, made._timeout = functools.partial(_own_part, source, rank, ranks), init_info.timeout
        default_fabric(init_info.network, names=init_info.names)
        made.publisher = publish(read, name, dtype=init_info.dtype, rank=rank, ranks=ranks)
        if made.is_sender:
            hosts = {"network": init_info.network, "names": init_info.names}
            client.init_weight_transfer_engine({"name": name, "wait": init_info.timeout, **hosts})
        return made

    def send_weights(self) -> None:
        version = self.publisher.update(timeout=self._timeout)
        if self.is_sender:
            self.client.start_weight_update()
            self.client.update_weights({"version": version, "timeout": self._timeout})
            self.client.finish_weight_update()

    def shutdown(self) -> None:
        self.publisher.close()


def _own_part(source: Any, rank: int, ranks: int) -> dict[str, Any]:
    """Returns a rank's shards, and its turn of the tensors that several ranks have whole."""
    is_local, part = source.implements_iter_local(), {}
    numbered = {meta.name: (number, meta) for number, meta in enumerate(source.metadata)}
    for name, tensor in source.iter_local() if is_local else source.iter_full():
        number, meta = numbered[name]
        owners = meta.owners or range(ranks)
        if is_local and meta.placements:
            part[name] = Shard(tensor, _offset(meta, rank), meta.shape)
        elif owners[number % len(owners)] == rank:
            # A source that gathers may free or reuse that memory for the next layer.
            part[name] = tensor if is_local else tensor.detach().to("cpu", copy=True)
    return part


def _offset(meta: Any, rank: int) -> tuple[int, ...]:
    """Each placement cuts what the ones before it have left, as `torch.chunk` does."""
    starts, sizes = [0] * len(meta.shape), list(meta.shape)
    coordinate = np.unravel_index(meta.owners.index(rank), meta.mesh_shape)
    for placement, count, index in zip(meta.placements, meta.mesh_shape, coordinate, strict=True):
        if isinstance(placement, base.Shard):
            size = sizes[placement.dim]
            chunk = -(-size // count)
            skipped = min(int(index) * chunk, size)
            starts[placement.dim] += skipped
            sizes[placement.dim] = min(chunk, size - skipped)
    return tuple(starts)
