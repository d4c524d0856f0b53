"""SmolLM2's weights, from the end of a step until a vLLM engine has them: `make bench-vllm`."""

import argparse
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import vllm
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import reload

import peerlane as pl
from benchmarks.timing import HEADER, against_fastest, in_turns, machine, rewrite

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILE, GLOO = "safetensors on tmpfs, and `reload_weights`", "gloo broadcast into `load_weights`"


def join(folder: str, rank: int) -> Any:
    return dist.ProcessGroupGloo(dist.FileStore(f"{folder}/gloo", 2), rank, 2)


class GlooReceiver:
    """vLLM mixes this into its worker."""

    def join_trainer(self: Any, folder: str, shapes: dict[str, list[int]]) -> None:
        self.trainer, self.shapes = join(folder, 1), shapes
        self.landing = torch.empty(max(torch.Size(s).numel() for s in shapes.values())).bfloat16()

    def receive_from_trainer(self: Any) -> None:
        def received() -> Any:
            for name, shape in self.shapes.items():
                tensor = self.landing[: torch.Size(shape).numel()].view(shape)
                self.trainer.broadcast(tensor, 0).wait()
                yield name, tensor

        with set_current_vllm_config(self.vllm_config):
            reload.start_reload(model := self.get_model())
            model.load_weights(received())
            reload.finish_reload(model, self.model_config, self.device)


def measure(folder: str, thread: ThreadPoolExecutor) -> dict[str, float]:
    llm = vllm.LLM(
        MODEL,
        dtype="bfloat16",
        enforce_eager=True,
        max_model_len=128,
        block_size=32,
        kv_cache_memory_bytes=64 << 20,
        gpu_memory_utilization=0.1,
        kernel_config={"enable_jit_warmup": False},
        weight_transfer_config={"backend": "peerlane"},
        worker_extension_cls="benchmarks.vllm_updates.GlooReceiver",
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    model.config.save_pretrained(folder)
    weights = dict(model.named_parameters())
    cast = {name: each.bfloat16() for name, each in weights.items()}  # the peers reuse this memory
    publisher = pl.publish(model, "policy", dtype=torch.bfloat16)
    llm.init_weight_transfer_engine({"init_info": {"name": "policy"}})
    joining = thread.submit(join, folder, 0)
    llm.collective_rpc("join_trainer", args=(folder, {n: list(t.shape) for n, t in cast.items()}))
    group = joining.result()

    def peerlane() -> None:
        version = publisher.update()
        llm.start_weight_update()
        llm.update_weights({"update_info": {"version": version}})
        llm.finish_weight_update()

    def file() -> None:
        state = {name: cast[name].copy_(each) for name, each in weights.items()}
        save_file(state, f"{folder}/model.safetensors")
        llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})

    def broadcast() -> None:
        for sent in [group.broadcast(cast[name].copy_(each), 0) for name, each in weights.items()]:
            sent.wait()

    def gloo() -> None:
        sending = thread.submit(broadcast)
        llm.collective_rpc("receive_from_trainer")
        sending.result()

    sums: list[Any] = []

    def seconds(way: Callable[[], None]) -> float:
        """The weights change sign each time, so every other checksum is the same, by any way."""
        for each in weights.values():
            each.neg_()
        start = time.perf_counter()
        way()
        spent = time.perf_counter() - start
        sums.append(llm.collective_rpc("compute_weight_checksums"))
        assert sums[-3:-2] in ([], sums[-1:])
        assert sums[-2:-1] != sums[-1:]
        return spent

    ways = {"Peerlane": peerlane, FILE: file, GLOO: gloo}
    return in_turns({name: lambda way=way: seconds(way) for name, way in ways.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", type=Path, help="a page whose marked table is replaced")
    page = parser.parse_args().write
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, ThreadPoolExecutor(1) as thread:
        seconds = measure(folder, thread)
    work, ours = "SmolLM2-135M, from float32 to bfloat16", seconds.pop("Peerlane")
    rows = [against_fastest(work, ours, {peer: each}, at_least=3) for peer, each in seconds.items()]
    print(*(lines := [machine(), "", *HEADER, *map(str, rows)]), sep="\n")
    if page:
        rewrite(page, "make bench-vllm", lines)


if __name__ == "__main__":
    main()
