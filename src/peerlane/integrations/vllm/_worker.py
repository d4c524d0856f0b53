"""`PeerlaneWeightTransferEngine`: takes published versions into one of vLLM's workers."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from vllm.distributed import parallel_state
from vllm.distributed.weight_transfer import base
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded

from peerlane._arrays import dtypes
from peerlane._fabric import Fabric
from peerlane._versions.shards import Shard, Shards
from peerlane._versions.subscriber import Subscriber
from peerlane._versions.weights import Weights
from peerlane._weights import subscribe
from peerlane.integrations.torch._together import Groups, fetch_together, together

_Result = TypeVar("_Result")


@dataclass
class InitInfo(base.WeightTransferInitInfo):
    """Holds the `init_info` of `init_weight_transfer_engine`."""

    name: str
    wait: float | None = 60.0
    label: str = "vllm"
    network: str | None = None
    names: str | None = None


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):
    """Holds the `update_info` of `update_weights`."""

    version: int | None = None
    timeout: float | None = 60.0


class PeerlaneWeightTransferEngine(base.WeightTransferEngine[InitInfo, UpdateInfo]):
    """Loads published versions into one of vLLM's workers.

    You do not make one yourself. vLLM makes one in each worker if it is given
    `weight_transfer_config={"backend": "peerlane"}`, and calls these methods from its own
    `init_weight_transfer_engine`, `start_weight_update`, `update_weights` and
    `finish_weight_update`.

    Each worker reads only its own parts of a version, straight into its parameters. No worker
    touches the model until every worker holds the version, so the model stays consistent even if
    the trainer dies.
    """

    init_info_cls = InitInfo
    """The class into which vLLM parses `init_info`. See `init_transfer_engine` for its fields."""
    update_info_cls = UpdateInfo
    """The class into which vLLM parses `update_info`. See `update_weights` for its fields."""
    supports_draft_weight_update = False
    """This is False, because draft models are not updated."""

    _fabric: Fabric | None = None
    _subscriber: Subscriber | None = None
    _plan: "_Plan | None" = None
    _failure: Exception | None = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        """Subscribes this worker to a publisher, in place of any earlier one.

        Args:
            init_info: The settings. `name` is the publisher's name, and is required. `wait` is how
                many seconds to wait for the publisher and all its ranks (60 by default). `label`
                names the workers in `Publisher.subscribers` (`"vllm"` by default). `network` and
                `names` are as for `peerlane.Fabric`, for a trainer on other hosts.

        Raises:
            StaleHandleError: The publisher did not start in time.
            PeerlaneError: Another worker could not subscribe.
        """
        self.shutdown()
        step = functools.partial(self._subscribe, init_info)
        with self._failing_later():
            self._subscriber = together("the start", "subscribe", step, _groups())
        self._raise_failure()

    def start_weight_update(self) -> None:
        """Does nothing, because `update_weights` does all the work."""
        pass

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """Loads one version into the model, together with the engine's other workers.

        If the trainer has died, or the version is gone or late, the update fails as
        `Subscriber.pull` does, and the model keeps its weights. With several workers under vLLM's
        multiprocessing executor, the error is raised by `finish_weight_update` instead.

        Args:
            update_info: A dict of settings. `version` is the version to load (the newest by
                default). `timeout` is how many seconds to wait for it (60 by default).
        """
        with self._failing_later():
            parse = functools.partial(self.parse_update_info, update_info)
            together("the update", "read it", parse, _groups())  # each may have been given its own
            super().update_weights(update_info)

    def receive_weights(self, update_info: UpdateInfo) -> None:
        """Fetches a version on all workers, and then loads it. `update_weights` calls this.

        Raises:
            ValueError: `init_transfer_engine` has not been called.
        """
        if (subscriber := self._subscriber) is None:
            raise ValueError("the engine follows no publisher; call init_weight_transfer_engine")
        number = fetch_together(subscriber, _groups(), update_info.version, update_info.timeout)
        pull = functools.partial(subscriber.pull, version=number, load=self._load)
        together("the update", "load it", pull, _groups())

    def finish_weight_update(self) -> None:
        """Ends an update, and raises any error that `update_weights` had to hold back."""
        self._raise_failure()

    def shutdown(self) -> None:
        """Disconnects from the publisher, and closes the worker's fabric."""
        if self._fabric:
            self._fabric.close()
        self._fabric = self._subscriber = self._plan = None

    def _subscribe(self, info: InitInfo) -> Subscriber:
        # Any device serves in this fabric, and it opens no GPU.
        self._fabric = Fabric(["cpu:0"], network=info.network, names=info.names)
        label = f"{info.label} {self.parallel_config.rank}"
        return subscribe(
            info.name, cast=True, reconnect=True, wait=info.wait, label=label, fabric=self._fabric
        )

    def _load(self, weights: Weights) -> None:
        reload.start_reload(self.model)
        if self._plan is None or self._plan.types != weights.types:
            self._plan = _Plan(self.model, weights)
        weights.copy_into(self._plan.into)
        for name in self._plan.written:
            mark_loaded(self.model, name)
        if self._plan.rest:
            self.model.load_weights((key, weights.array(key)) for key in self._plan.rest)
        reload.finish_reload(self.model, self.model_config, self.device)

    @contextlib.contextmanager
    def _failing_later(self) -> Iterator[None]:
        """Keeps an error for `_raise_failure`, if raising it here would break the engine.

        vLLM's own executor stops reading its workers' replies at the first error, and takes the
        rest for replies to the next call. So only the last worker may raise. That has to wait for
        `finish_weight_update`, or the others would be left in the middle of an update.
        """
        config = self.parallel_config
        try:
            yield
        except Exception as error:
            if config.distributed_executor_backend != "mp" or config.world_size == 1:
                raise
            if config.rank % config.world_size == config.world_size - 1:
                self._failure = error

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure


class _Plan:
    """vLLM's load plan, as shards to fill and the keys that are left for `load_weights`."""

    def __init__(self, model: torch.nn.Module, weights: Weights) -> None:
        self.types = weights.types
        self.into: dict[str, Shards] = {}
        self.rest = list(self.types)
        self.written: set[str] = set()
        """The names of the parameters that `into` lies in."""
        listed = [
            base.ParamMeta(key, getattr(torch, dtypes.torch_name(dtype)), shape)
            for key, (dtype, shape) in self.types.items()
        ]
        try:
            plan, self.rest = reload.plan_loads(model, listed), []
        except RuntimeError:  # as with LoRA, quantization while loading, or joined checkpoint keys
            return
        for each in listed:
            if (shards := _shards(plan.get_dest(each.name), each.dtype)) is None:
                self.rest.append(each.name)
            elif shards:
                self.into[each.name] = Shards(*shards)
                writes = plan.entries[each.name].writes
                self.written |= {f"{write.module}.{write.tensor}".lstrip(".") for write in writes}


def _shards(parts: list[Any] | None, published: torch.dtype) -> list[Shard] | None:
    """Returns None for a key that has no places, or whose places a copy of boxes cannot fill."""
    if parts is None or len(types := {tensor.dtype for _, tensor in parts}) > 1:
        return None
    if types - {published} and not all(each.is_floating_point for each in {*types, published}):
        return None
    try:
        return [
            Shard(tensor.view([stop - start for start, stop in box]), tuple(a for a, _ in box))
            for box, tensor in parts
        ]
    except RuntimeError:  # the loader has split an axis
        return None


def _groups() -> Groups:
    """Returns the groups that span one engine's workers. Each data-parallel one is an engine."""
    axes = parallel_state.get_tp_group, parallel_state.get_pcp_group, parallel_state.get_pp_group
    return [axis().cpu_group for axis in axes]
