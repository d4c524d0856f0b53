"""Reads the tensors of a PyTorch module, and notices when a module has left a `state_dict()`."""

import collections
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from peerlane._arrays import dtensors, pytrees
from peerlane._arrays.tensors import is_tensor, pytorch

_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def is_module(thing: object) -> bool:
    return (torch := pytorch()) is not None and isinstance(thing, torch.nn.Module)


class ModuleReader:
    """Gives a module's present `state_dict()`, without the prefixes that wrappers add."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._keys: dict[str, str] = {}

    def __call__(self) -> dict[str, Any]:
        state = self._module.state_dict(keep_vars=True)
        if state.keys() != self._keys.keys():
            self._keys = {key: self.unwrapped(key) for key in state}
        return {self._keys[key]: value for key, value in state.items() if _is_carried(key, value)}

    def buffers(self, state: dict[str, Any]) -> set[str]:
        own = set(map(id, self._module.buffers()))
        return {key for key, value in state.items() if id(value) in own}

    def copies(self, state: dict[str, Any]) -> list[str]:
        """Returns the keys for which a hook has given other memory than the module's own."""
        if not (doubtful := {key for key, value in state.items() if not _is_parameter(value)}):
            return []
        own = set(map(_storage, (*self._module.parameters(), *self._module.buffers())))
        return sorted(key for key in doubtful if _storage(state[key]) not in own)

    def unwrapped(self, key: str) -> str:
        """Returns a name within the module, without the steps that wrappers add."""
        parallel = pytorch().nn.parallel
        module, kept = self._module, []
        for step in key.split("."):
            replicates = isinstance(
                module, parallel.DistributedDataParallel | parallel.DataParallel
            )
            if step not in _WRAPPED and not (replicates and step == "module"):
                kept.append(step)
            module = getattr(module, step, None)
        return ".".join(kept)


def watch_for_leaving(tensors: Iterable[tuple[str, Any]]) -> Callable[[], str | None]:
    """Returns a function that names a tensor whose memory a model had too, and no longer has.

    The tensors of a `state_dict()` share their storage with the model's, so its count of users
    falls when the model takes new memory.
    """
    use_count = pytorch()._C._storage_Use_Count  # noqa: SLF001
    detached = [(key, tensor) for key, tensor in tensors if not _is_parameter(tensor)]
    distinct = {id(tensor): (key, tensor.untyped_storage()) for key, tensor in detached}.values()
    own = collections.Counter(map(_number, (storage for _, storage in distinct)))

    def is_alone(storage: Any) -> bool:
        return bool(use_count(number := _number(storage)) <= own[number] + 1)  # with `storage`

    shared = [(key, storage) for key, storage in distinct if not is_alone(storage)]
    return lambda: next((key for key, storage in shared if is_alone(storage)), None)


def _is_carried(key: str, value: Any) -> bool:
    """Tells an entry from what `get_extra_state` gives besides tensors, and warns of that."""
    if not key.endswith("_extra_state") or all(map(is_tensor, pytrees.flatten(value)[0])):
        return True
    if value is not None:
        warnings.warn(
            f"the module's {key!r} is left out, since it is no tensor; send it as meta=, or pass a "
            "function that returns the tensors alone",
            stacklevel=2,
        )
    return False


def _is_parameter(value: Any) -> bool:
    return isinstance(value, pytorch().nn.Parameter)


def _number(storage: Any) -> Any:
    return storage._cdata  # noqa: SLF001


def _storage(value: Any) -> Any:
    tensor = dtensors.local_tensor(value) if dtensors.is_dtensor(value) else value
    return _number(tensor.untyped_storage()) if is_tensor(tensor) else None
