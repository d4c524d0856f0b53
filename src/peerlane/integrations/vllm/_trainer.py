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
    """Holds the settings that choose Peerlane in `WeightTransferTrainerFactory.trainer_init`.

    Only `rank`, which is this process's rank in the trainer, is required:
    `PeerlaneTrainerInitInfo(rank=rank)`.
    """

    backend: ClassVar[str] = "peerlane"
    """The name of the backend, by which vLLM's factory chooses the engine."""

    name: str | None = None
    """The publisher's name, which further engines can subscribe to. The default is a random one."""
    ranks: int | None = None
    """The number of the trainer's ranks. The default is `torch.distributed`'s world size, or 1."""
    dtype: torch.dtype | None = None
    """The dtype that floating-point weights are cast to, as for `peerlane.publish`."""
    timeout: float | None = 300.0
    """How many seconds the engines and the ranks wait for the slowest rank. None has no limit."""
    network: str | None = None
    """The interface over which ranks and engines on several hosts connect. It needs `names`."""
    names: str | None = None
    """A directory that all of those hosts see, through which they find each other."""


class PeerlaneTrainerWeightTransferEngine(
    base.TrainerWeightTransferEngine[PeerlaneTrainerInitInfo]
):
    """Sends a trainer's weights to vLLM engines, behind vLLM's own interface for trainers.

    Get one by passing a `PeerlaneTrainerInitInfo` to vLLM's
    `WeightTransferTrainerFactory.trainer_init`, and call `send_weights` after each training step.
    It suits code that already drives vLLM's other backends this way. Other trainers can call
    `peerlane.publish`, which does not need vLLM.
    """

    init_info_cls = PeerlaneTrainerInitInfo
    """The class of this backend's settings."""

    publisher: Publisher
    """This rank's publisher, which can list the engines' workers and their versions."""
    _timeout: float | None

    @classmethod
    def trainer_init(
        cls, init_info: PeerlaneTrainerInitInfo, *, client: Any, source: Any = None
    ) -> Self:
        """Publishes the weights, and has the engines subscribe. Every rank calls it.

        Args:
            init_info: The settings, with this process's rank.
            client: vLLM's client for the engines to update.
            source: The vLLM `WeightSource` to publish, such as `ModuleSource(model)`.

        Returns:
            The object on which to call `send_weights`.

        Raises:
            ValueError: `source` is missing, or the trainer has only some of `torch.distributed`'s
                ranks and no `name`.
        """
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
        """Publishes the present weights as a new version, and has the engines load it.

        Every rank calls it. The sending rank returns once the engines have the version, and raises
        their errors. Any rank can raise what `Publisher.update` does.
        """
        version = self.publisher.update(timeout=self._timeout)
        if self.is_sender:
            self.client.start_weight_update()
            self.client.update_weights({"version": version, "timeout": self._timeout})
            self.client.finish_weight_update()

    def shutdown(self) -> None:
        """Closes the publisher. The engines keep the weights that they have."""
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
