"""Trains a small Llama under FSDP2 while two tensor-parallel workers follow its weights.

The trainer's two ranks hold rows of float32. The workers hold bfloat16, cut by heads or columns,
with q, k and v fused, and gate and up. Halfway a rank is killed, and torchrun restarts the trainer
from an earlier checkpoint. Each version that a worker gets must equal its checkpoint, bit for bit.

To run it on four hosts that all see FOLDER, start on each of two, with RANK 0 and 1,

    python sharded_sync.py --folder FOLDER --network eth0 --worker RANK

and on the other two, with ADDRESS that of the first, and again after a rank is killed,

    torchrun --nnodes=2 --node-rank=RANK --master-addr=ADDRESS \\
        sharded_sync.py --folder FOLDER --network eth0
"""

import argparse
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import peerlane as pl

STEPS, KILLED_AT, RESUMED_FROM, WORKERS = 5, 4, 2, 2
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def llama():
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 160}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes, **heads))


@record
def train(folder):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, is_restarted = llama(), (folder / f"{KILLED_AT}.pt").exists()
    first = RESUMED_FROM if is_restarted else 1
    if is_restarted:
        model.load_state_dict(torch.load(folder / f"{first}.pt"))
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    tokens = torch.tensor([list(b"New weights reach every worker.")]).roll(dist.get_rank())

    def save(step):  # only the checkpoint gathers
        state = {key: value.full_tensor() for key, value in model.state_dict().items()}
        if dist.get_rank() == 0:
            torch.save(state, folder / f"{step}.pt")

    save(first)
    publisher = pl.publish(model, folder.name, dtype=torch.bfloat16, version=first)
    for step in range(first, STEPS + 1):
        if step > first:
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            save(step)
            publisher.update()
        # So that they check every version. After the last one, each leaves as soon as it has it.
        publisher.wait(subscribers=WORKERS if step < STEPS else None, timeout=300)
        dist.barrier()
        if step == KILLED_AT and not is_restarted and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()


def cut(key, whole, rank):
    """Returns a worker's part of a weight, and where that starts in the whole."""
    if whole.ndim == 1:
        return whole, (0,)
    axis = int("o_proj" in key or "down_proj" in key)
    part = whole.chunk(WORKERS, axis)[rank]
    return part, tuple(rank * part.shape[axis] * (each == axis) for each in range(2))


def fused_key(key):
    for fused, parts in FUSED.items():
        for part in parts:
            key = key.replace(f".{part}.", f".{fused}.")
    return key


def workers_weights(state, rank):
    """Returns what a worker holds of a whole model."""
    parts = {}
    for key, whole in state.items():
        parts.setdefault(fused_key(key), []).append(cut(key, whole, rank)[0])
    return {key: torch.cat(each).bfloat16() for key, each in parts.items()}


def work(folder, rank):
    state = llama().state_dict()
    weights, filled, shards = workers_weights(state, rank), {}, {}
    for key, whole in state.items():  # each published key is some rows of a worker's weight
        (part, offset), own = cut(key, whole, rank), fused_key(key)
        start = filled.get(own, 0)
        filled[own] = start + len(part)
        shards[key] = pl.Shard(weights[own][start : filled[own]], offset)

    subscriber = pl.subscribe(folder.name, into=shards, wait=300, reconnect=True)
    seen = []
    while STEPS not in seen:
        seen.append(version := subscriber.pull(timeout=300))
        expected = workers_weights(torch.load(folder / f"{version}.pt"), rank)
        assert all(torch.equal(weights[key], expected[key]) for key in weights)
    assert seen == [*range(1, KILLED_AT + 1), *range(RESUMED_FROM, STEPS + 1)]
    print(f"worker {rank} has had versions {seen}, each bit for bit")


def run_on_this_host():
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        workers = [
            fork.Process(target=work, args=(Path(folder), rank), daemon=True)
            for rank in range(WORKERS)
        ]
        for worker in workers:
            worker.start()
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        torchrun += ["--standalone", "--local-addr=localhost", "--max-restarts=1"]
        torchrun += [f"--log-dir={folder}", "--redirects=2"]
        # With a store that outlives them, restarted ranks would find the dead ones' addresses.
        own_store = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        subprocess.run(
            [*torchrun, __file__, f"--folder={folder}"], env=os.environ | own_store, check=True
        )
        for worker in workers:
            worker.join()
            assert worker.exitcode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="for checkpoints and names")
    parser.add_argument("--network", help="the interface to the other hosts")
    parser.add_argument("--worker", type=int, help="the rank of the one worker to run")
    options = parser.parse_args()
    if options.network:
        pl.default_fabric(options.network, names=options.folder)
    if dist.is_torchelastic_launched():
        train(options.folder)
    elif options.worker is not None:
        work(options.folder, options.worker)
    else:
        run_on_this_host()


if __name__ == "__main__":
    main()
