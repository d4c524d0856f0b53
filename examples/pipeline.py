"""Runs a language model as two stages in two processes, with several prompts in flight."""

import multiprocessing

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import peerlane as pl

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The fastest way across the river is", "A good cup of tea needs", "In the year 1900,"]
SPLIT, NEW_TOKENS = 3, 5  # the layers of the first stage, and the tokens to add to each prompt


def load(device: pl.Device):
    model = AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False).requires_grad_(False)
    return model.to(device.id if device.kind == "cuda" else "cpu")


def first_stage(model, prompts: list, forward: pl.P2PMessageQueue, back: pl.P2PMessageQueue):
    stage, texts = model.transformer, list(prompts)
    stage.h, stage.ln_f = stage.h[:SPLIT], torch.nn.Identity()
    for number, text in enumerate(texts):
        forward.put((number, stage(text).last_hidden_state))
    for _ in range(NEW_TOKENS * len(texts)):
        number, token = back.get(timeout=300)
        texts[number] = text = torch.cat([texts[number], token], dim=1)
        if text.shape[1] < prompts[number].shape[1] + NEW_TOKENS:
            forward.put((number, stage(text).last_hidden_state))
    return texts


def second_stage(forward: pl.P2PMessageQueue, back: pl.P2PMessageQueue) -> None:
    try:
        model = load(forward.destination)
        model.transformer.h = model.transformer.h[SPLIT:]
        model.transformer.wpe.weight.zero_()  # the first stage has added the positions
        for number, hidden in forward:  # it arrives on this stage's device
            logits = model(inputs_embeds=hidden, logits_to_keep=1).logits
            back.put((number, logits.argmax(-1)))
    finally:
        back.shutdown()  # or after an error here, the first stage would go on waiting


if __name__ == "__main__":
    with pl.Fabric(None if torch.cuda.is_available() else ["cpu:0", "cpu:1"]) as fabric:
        forward, back = fabric.queues.create_bidirectional(fabric.devices[0], fabric.devices[-1])
        spawn = multiprocessing.get_context("spawn")
        worker = spawn.Process(target=second_stage, args=(forward, back), daemon=True)
        worker.start()

        tokenizer, model = AutoTokenizer.from_pretrained(MODEL), load(forward.source)
        prompts = [torch.tensor([tokenizer.encode(text)], device=model.device) for text in PROMPTS]
        texts = first_stage(model, prompts, forward, back)
        forward.shutdown()
        worker.join()
        print(f"{forward.statistics().sent} activations from {forward.source} to {back.source}")

    whole = load(forward.source)
    for text in texts:
        print(repr(tokenizer.decode(text[0])))
        chosen = whole(text[:, :-1], logits_to_keep=NEW_TOKENS).logits.argmax(-1)
        assert torch.equal(chosen, text[:, -NEW_TOKENS:]), "the whole model gives other tokens"
