"""vLLM: the weight-transfer back end `peerlane`, and KV offload.

Every vLLM process imports this as a plug-in, so it loads nothing until one of its classes is used.
"""

import contextlib
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from peerlane.integrations.vllm._offloading import PeerlaneOffloadingSpec
    from peerlane.integrations.vllm._trainer import (
        PeerlaneTrainerInitInfo,
        PeerlaneTrainerWeightTransferEngine,
    )
    from peerlane.integrations.vllm._worker import PeerlaneWeightTransferEngine

__all__ = [
    "PeerlaneOffloadingSpec",
    "PeerlaneTrainerInitInfo",
    "PeerlaneTrainerWeightTransferEngine",
    "PeerlaneWeightTransferEngine",
    "register",
]

_SUPPORTED = "0.35"
_MODULES = {
    "PeerlaneOffloadingSpec": "_offloading",
    "PeerlaneTrainerInitInfo": "_trainer",
    "PeerlaneTrainerWeightTransferEngine": "_trainer",
    "PeerlaneWeightTransferEngine": "_worker",
}
_ENGINES = {
    "WeightTransferEngineFactory": "PeerlaneWeightTransferEngine",
    "WeightTransferTrainerFactory": "PeerlaneTrainerWeightTransferEngine",
}


def register() -> None:
    """Registers the weight-transfer backend `"peerlane"` with vLLM.

    vLLM calls this when it loads its plug-ins, so you do not need to. It does nothing if the
    backend is registered already, or if vLLM is missing or has no such registry.
    """
    for factory, engine in _ENGINES.items():
        # It may be entered already, or this vLLM may be of a version with other factories.
        with contextlib.suppress(ImportError, AttributeError, TypeError, ValueError):
            factories = importlib.import_module("vllm.distributed.weight_transfer.factory")
            getattr(factories, factory).register_engine("peerlane", __name__, engine)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    version = importlib.import_module("vllm").__version__
    if not version.startswith(f"{_SUPPORTED}."):
        raise ImportError(
            f"Peerlane's plug-ins support vLLM {_SUPPORTED}.x, and this is {version}; install "
            f"'vllm=={_SUPPORTED}.*', or choose another back end"
        )
    register()  # vLLM loads no plug-ins in a trainer
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
