"""`PeerlaneOffloadingSpec`: keeps vLLM's KV blocks in host memory, or in a file."""

import logging
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups

from peerlane._arrays.buffer import P2PBuffer, wrap
from peerlane._devices.host import host_near
from peerlane._fabric import Fabric
from peerlane._transfer.strategy import PriorityLike
from peerlane._transfer.transfer import Transfer

_LOGGER = logging.getLogger("peerlane.vllm")


class PeerlaneOffloadingSpec(CPUOffloadingSpec):
    """Offloads vLLM's KV blocks to host memory or to a file, through Peerlane's transfers.

    You do not make one yourself. Choose it in the `kv_connector_extra_config` of vLLM's
    `OffloadingConnector`, with these settings:

    - `"spec_module_path"` is `"peerlane.integrations.vllm"`.
    - `"spec_name"` is `"PeerlaneOffloadingSpec"`.
    - `"cpu_bytes_to_use"` is the size of the cache, for all workers together.
    - `"path"` is optional. It names a directory in which the cache is kept as a file, which may be
      larger than memory. The file has no name, so nothing is left if the engine is killed.

    vLLM still chooses which blocks to offload, by its own settings. Peerlane stores blocks at
    background priority, and lets loads overtake the stores. Each worker has its own cache.

    Args:
        config: The offloading configuration, which vLLM passes.
    """

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.async_init = False
        """This is always False, because the cache is allocated when the engine starts."""

    def get_worker(self, kv_caches: Any) -> "_Worker":
        """Allocates a worker's cache, and returns the object that moves its blocks for vLLM."""
        blocks, folder = self.num_chunks * self.blocks_per_chunk, self.extra_config.get("path")
        return _Worker(kv_caches, blocks, self.blocks_per_chunk, folder)

    def _uses_shared_region(self) -> bool:
        """Each worker has a cache of its own, so each must store all its blocks."""
        return False


@dataclass
class _Job:
    transfers: list[Transfer]
    nbytes: int
    start: float
    ends: list[float] = field(default_factory=list)


class _Worker(base.OffloadingWorker):
    """Does each job as one list of blocks for each group of layers.

    vLLM's stream rules are Peerlane's own: a transfer follows the current stream's work, and has
    landed when it is done.
    """

    def __init__(self, caches: Any, blocks: int, blocks_per_chunk: int, folder: str | None) -> None:
        self._fabric = Fabric(["cpu:0"])  # any device serves in it, and it opens no other GPU
        self._blocks_per_chunk, self._jobs = blocks_per_chunk, dict[int, _Job]()
        self._tensors = [each.tensor for each in caches.tensors]
        self._live = list(map(wrap, self._tensors))
        self._groups = [[ref.tensor_idx for ref in refs] for refs in caches.group_data_refs]
        pages = [live.shape[1] for live in self._live]
        memory = self._allocate(blocks * sum(pages), folder).view("int8")
        starts = np.cumsum([0, *pages]) * blocks
        self._kept = [
            memory[starts[n] : starts[n + 1]].reshape(blocks, page) for n, page in enumerate(pages)
        ]

    def submit_store(self, job_id: int, device_ptrs: Any, dst_spec: Any) -> bool:
        return self._submit(job_id, device_ptrs, dst_spec, "background", is_store=True)

    def submit_load(
        self, job_id: int, src_spec: Any, device_ptrs: Any, expedited: bool = False
    ) -> bool:
        priority: PriorityLike = "critical" if expedited else "high"
        return self._submit(job_id, device_ptrs, src_spec, priority, is_store=False)

    def get_finished(self) -> list[Any]:
        done = [n for n, job in self._jobs.items() if all(map(Transfer.done, job.transfers))]
        return [_result(number, self._jobs.pop(number)) for number in done]

    def wait(self, job_ids: set[int]) -> None:
        for number in job_ids & self._jobs.keys():
            for transfer in self._jobs[number].transfers:
                transfer.exception()  # which `get_finished` reports

    def shutdown(self) -> None:
        self._fabric.close()
        self._tensors, self._live, self._kept = [], [], []

    def _allocate(self, nbytes: int, folder: str | None) -> P2PBuffer:
        host = host_near(self._live[0].device)
        if folder is None:
            return self._fabric.buffers.create_empty(host, nbytes, pinned=self._tensors[0].is_cuda)
        Path(folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:  # with no name, a kill leaves nothing
            path = f"/proc/self/fd/{file.fileno()}"
            return self._fabric.pool(host).allocate_memory_mapped(nbytes, path)

    def _submit(
        self, number: int, pointers: Any, spec: Any, priority: PriorityLike, is_store: bool
    ) -> bool:
        job = self._jobs[number] = _Job([], int(pointers.sizes.sum()), time.monotonic())
        chunks, per_chunk = spec.block_ids.astype(np.int64), self._blocks_per_chunk
        for group in iter_pointer_groups(pointers, per_chunk):
            layers = self._groups[group.group_idx]
            # A block has the same number in each layer of its group.
            first = self._tensors[layers[0]]
            addresses = pointers.ptrs[group.dev_ptr_offset :][: group.group_size].astype(np.int64)
            blocks = (addresses - first.data_ptr()) // first.stride(0)
            nth, within = np.divmod(group.skip + np.arange(group.group_size), per_chunk)
            places, chunks = chunks[nth] * per_chunk + within, chunks[group.n_chunks :]
            live, kept = ([each[n] for n in set(layers)] for each in (self._live, self._kept))
            ends = (live, kept, blocks, places) if is_store else (kept, live, places, blocks)
            job.transfers.append(self._fabric.scheduler.schedule_blocks(*ends, priority=priority))
            job.transfers[-1].add_done_callback(lambda _: job.ends.append(time.monotonic()))
        return True


def _result(number: int, job: _Job) -> Any:
    errors = [error for transfer in job.transfers if (error := transfer.exception())]
    for error in errors[:1]:
        _LOGGER.error("KV offload job %d has failed: %s", number, error)
    seconds = max(job.ends, default=time.monotonic()) - job.start
    return base.TransferResult(number, not errors, job.nbytes, seconds)
