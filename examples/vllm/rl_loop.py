"""Teaches SmolLM2 to write digits: vLLM generates, and PyTorch takes a step of REINFORCE.

After each step the engine must give the trainer's probabilities, and no longer its own old ones.
"""

import torch
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams

import peerlane as pl

MODEL, PROMPT, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", "My favourite thing is", 3
# These keep the engine small enough for a CPU. On a GPU, leave them out.
SMALL = {
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 8,
    "block_size": 32,
    "kv_cache_memory_bytes": 128 << 20,
    "gpu_memory_utilization": 0.1,
    "kernel_config": {"enable_jit_warmup": False},
}


def log_probabilities(model, prompt, answers):
    tokens = torch.tensor([[*prompt, *answer.token_ids] for answer in answers])
    scores = model(tokens).logits[:, len(prompt) - 1 : -1].log_softmax(-1)
    return scores.gather(-1, tokens[:, len(prompt) :, None])[..., 0]


def main():
    llm = LLM(MODEL, dtype="float32", weight_transfer_config={"backend": "peerlane"}, **SMALL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-5)
    publisher = pl.publish(model, "policy")
    llm.init_weight_transfer_engine({"init_info": {"name": "policy"}})

    for step in range(STEPS + 1):
        sampling = SamplingParams(n=8, max_tokens=12, ignore_eos=True, logprobs=0, seed=step)
        (request,) = llm.generate([PROMPT], sampling, use_tqdm=False)
        prompt, answers = request.prompt_token_ids, request.outputs
        engines = torch.tensor([answer.cumulative_logprob for answer in answers])
        trainers = log_probabilities(model, prompt, answers).sum(-1)
        rewards = torch.tensor(
            [sum(map(str.isdigit, each.text)) - len(each.text) / 50 for each in answers]
        )
        gap = (engines - trainers).abs().max()
        reward = f"reward {rewards.mean():.2f}"
        print(f"version {publisher.version}: {reward}, log-probabilities within {gap:.0e}")
        assert gap < 0.01
        if step == STEPS:
            break

        (-(rewards - rewards.mean()) * trainers).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            assert (log_probabilities(model, prompt, answers).sum(-1) - engines).abs().max() > 0.1

        version = publisher.update()
        llm.start_weight_update()
        llm.update_weights({"update_info": {"version": version}})
        llm.finish_weight_update()
        llm.reset_prefix_cache()


if __name__ == "__main__":
    main()
