"""PyTorch: batches from a `DataLoader`, and pytrees and files of tensors onto devices."""

from peerlane._arrays.tensor_files import BadFileError
from peerlane.integrations.torch._collating import collate
from peerlane.integrations.torch._exchanging import aexchange, exchange
from peerlane.integrations.torch._loading import aload, load
from peerlane.integrations.torch._moving import ato, prefetch, to
from peerlane.integrations.torch._tensors import default_fabric

__all__ = [
    "BadFileError",
    "aexchange",
    "aload",
    "ato",
    "collate",
    "default_fabric",
    "exchange",
    "load",
    "prefetch",
    "to",
]
