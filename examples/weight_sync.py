"""Trains distilgpt2 in bfloat16 while two other processes follow its weights.

One pulls versions into its model. The other loads a stream, as one would for a model that is too
large for a spare copy. After each step, both must give exactly the trainer's logits.
"""

import multiprocessing

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import peerlane as pl

MODEL, STEPS = "distilbert/distilgpt2", 3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.set_num_threads(1)  # so that every process adds in the same order


def blank_model():
    config = AutoConfig.from_pretrained(MODEL)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(DEVICE)


@torch.no_grad()
def logits(model, tokens):
    return model.eval()(tokens.to(DEVICE)).logits.cpu()


def follow_versions(handle, tokens, replies):
    model = blank_model()
    with pl.subscribe(handle, into=model) as subscriber:
        for version in range(2, 2 + STEPS):
            subscriber.pull(timeout=300, version=version)
            replies.put(logits(model, tokens))


def follow_streams(streams, tokens, replies):
    model = blank_model()
    parameters = dict(model.named_parameters())
    for _ in range(STEPS):
        for name, tensor in streams.get_stream(timeout=300):
            parameters[name].data.copy_(tensor)
        replies.put(logits(model, tokens))


def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer("New weights reach every worker.", return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with pl.Fabric() as fabric, pl.publish(model) as publisher:
        streams = fabric.queues.create_queue(DEVICE, DEVICE)
        replies = fabric.queues.create_queue("cpu", "cpu")
        spawn = multiprocessing.get_context("spawn")
        followers = [
            spawn.Process(target=follow, args=(source, tokens, replies), daemon=True)
            for follow, source in ((follow_versions, publisher.handle), (follow_streams, streams))
        ]
        for follower in followers:
            follower.start()

        previous = logits(model, tokens)
        for _ in range(STEPS):
            loss = model(tokens.to(DEVICE), labels=tokens.to(DEVICE)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            version = publisher.update()
            streams.put_stream(model.named_parameters(), bucket_bytes=32 << 20)

            expected = logits(model, tokens)
            assert not torch.equal(expected, previous)
            assert all(torch.equal(replies.get(timeout=300), expected) for _ in followers)
            print(f"version {version}: loss {loss.item():.3f}, and both followers agree exactly")
            previous = expected
        for follower in followers:
            follower.join()


if __name__ == "__main__":
    main()
