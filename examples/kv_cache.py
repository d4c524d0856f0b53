"""Offloads a language model's KV cache in blocks, and restores it past background traffic."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import peerlane as pl

MODEL = "distilbert/distilgpt2"
PROMPT = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the lamp, wound the clockwork "
    "and wrote down the weather. On the last night of the winter, he looked out to sea and saw"
)
BLOCK, SLOTS = 8, 64  # the tokens in a block, and the blocks that the host has room for


def round_trip(fabric: pl.Fabric, cache, device: str) -> None:
    # Views of the model's own tensors, each as (heads, blocks, tokens, features).
    paged = [
        tensor[0].unflatten(1, (-1, BLOCK))
        for layer in cache.layers
        for tensor in (layer.keys, layer.values)
    ]
    heads, count, *block = paged[0].shape
    store = [
        fabric.buffers.create_empty("cpu:1", (SLOTS, heads, *block), tensor.dtype, pinned=True)
        for tensor in paged
    ]
    blocks, slots = range(count), torch.randperm(SLOTS)[:count].tolist()  # whichever are free
    fabric.scheduler.schedule_blocks(paged, store, blocks, slots, axis=(1, 0)).result()
    for tensor in paged:
        tensor.zero_()  # as if another request had taken its place

    # A gigabyte is already on its way over the same link when the cache is wanted back.
    bulk = [fabric.buffers.create_empty(end, 64 << 20, pinned=True) for end in ("cpu:1", device)]
    traffic = [fabric.scheduler.schedule(*bulk, priority="background") for _ in range(16)]
    restore = fabric.scheduler.schedule_blocks(
        store, paged, slots, blocks, axis=(0, 1), priority="high"
    )
    restore.result()
    behind = sum(not transfer.done() for transfer in traffic)
    print(f"{count * len(paged)} blocks are back on {device}, ahead of {behind} earlier transfers")


if __name__ == "__main__":
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)
    prompt = tokenizer(PROMPT, return_tensors="pt").to(device)
    whole_blocks = prompt.input_ids[:, : (prompt.input_ids.shape[1] - 1) // BLOCK * BLOCK]
    greedy = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}

    with torch.no_grad(), pl.Fabric() as fabric:
        kept, moved = (model(whole_blocks).cache for _ in range(2))
        round_trip(fabric, moved, device)
        expected, tokens = (
            model.generate(**prompt, cache=cache, **greedy) for cache in (kept, moved)
        )
    print(tokenizer.decode(tokens[0]))
    assert torch.equal(tokens, expected), "the restored cache gives other tokens"
