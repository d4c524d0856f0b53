"""One of two ranks that train under FSDP2, a step for each line: trainer.py FOLDER NAME RANK FIRST

It saves each version in FOLDER as a model, for vLLM's own loader, and then prints its number.
"""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import peerlane as pl

folder, name, rank, first = Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:])
dist.init_process_group("gloo", f"file://{folder}/{name} {first}.store", rank=rank, world_size=2)
model = AutoModelForCausalLM.from_pretrained(folder / "start", dtype=torch.float32)
mesh = dist.init_device_mesh("cpu", (2,))
for module in *model.model.layers, model:
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
torch.manual_seed(first + rank)


def step(version):
    tokens = torch.randint(model.config.vocab_size, (2, 16))
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    state = {key: each.full_tensor().bfloat16() for key, each in model.named_parameters()}
    if rank == 0:
        model.config.save_pretrained(folder / f"{name} {version}")
        save_file(state, folder / f"{name} {version}" / "model.safetensors")


step(first)
if "through_vllm" in name:
    from vllm.distributed import weight_transfer as transfer

    from peerlane.integrations.vllm import PeerlaneTrainerInitInfo

    engine = transfer.WeightTransferTrainerFactory.trainer_init(
        PeerlaneTrainerInitInfo(rank=rank),
        client=transfer.HTTPVLLMWeightSyncClient(os.environ["SERVER"]),
        source=transfer.ModuleSource(model),
    )
    publisher, update = engine.publisher, engine.send_weights
else:
    publisher = pl.publish(model, name, dtype=torch.bfloat16, version=first, run=first)
    update = publisher.update
    assert "vllm" not in sys.modules
print("version", first, flush=True)

for line in sys.stdin:
    step(publisher.version + 1)
    if line == "die\n" and rank == 1:  # once `update` has begun to read the model
        model.register_state_dict_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    update()
    print("version", publisher.version, flush=True)
