"""Weights and KV blocks in real engines, held against vLLM's own loader and its own tokens."""

import contextlib
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
import torch
from engines import LIMIT, InProcess, Served, offloading
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import peerlane as pl

PROMPT = list(range(100, 400))
HYBRID = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}
ENGINES = {
    "LLM, two workers, host": (InProcess, 2, False, {"tensor_parallel_size": 2}),
    "serve, two workers, file": (Served, 2, True, {"tensor_parallel_size": 2}),
    # With LoRA there is no load plan, so all goes through `load_weights`.
    "LLM, no plan, file": (InProcess, 1, True, {"enable_lora": True}),
    "LLM, two stages, host": (InProcess, 2, False, {"pipeline_parallel_size": 2}),
    "serve, hybrid attention, chunks of blocks, host": (Served, 1, False, {"hf_overrides": HYBRID}),
}


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Holds a random Llama whose heads divide by two, and the trainers' versions of it."""
    folder, _ = tmp_path_factory.mktemp("models"), torch.manual_seed(0)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    sizes = {"vocab_size": 1001, "hidden_size": 256, "intermediate_size": 320}
    config = LlamaConfig(tie_word_embeddings=True, initializer_range=0.3, **heads, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder / "start")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder / "start")
    return folder


@pytest.fixture(scope="module", params=ENGINES)
def engine(request, folder):
    kind, workers, in_file, settings = ENGINES[request.param]
    extra = {"path": str(folder / "cache")} if in_file else {}
    extra |= {"block_size": 96} if "chunks" in request.param else {}
    settings = settings | {"kv_transfer_config": offloading(**extra)}
    shared_memory = set(Path("/dev/shm").glob("*offload*"))
    with contextlib.closing(kind(folder / "start", **settings)) as it:
        it.workers, it.files = workers, workers * in_file
        yield it
    assert not list(folder.glob("cache/*"))
    assert set(Path("/dev/shm").glob("*offload*")) == shared_memory


class Trainer:
    def __init__(self, folder, name, first=1, **environment):
        self.folder, self.name = folder, name
        command = [sys.executable, Path(__file__).with_name("trainer.py"), folder, name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.ranks = [
            subprocess.Popen([*command, rank, str(first)], env=os.environ | environment, **pipes)
            for rank in "01"
        ]
        self.version = self.replies()

    def replies(self):
        numbers = [
            next((int(line.split()[1]) for line in rank.stdout if line.startswith("version ")), 0)
            for rank in self.ranks
        ]
        return min(numbers)

    def step(self, order="step"):
        for rank in self.ranks:
            print(order, file=rank.stdin, flush=True)
        self.version = self.replies()
        return self.version

    def saved(self, version=None):
        return self.folder / f"{self.name} {version or self.version}"

    def close(self):
        for rank in self.ranks:
            rank.kill()
            rank.communicate()


@pytest.fixture
def train(folder):
    with contextlib.ExitStack() as trainers:
        yield lambda *arguments, **options: trainers.enter_context(
            contextlib.closing(Trainer(folder, *arguments, **options))
        )


def forget(engine, offloaded):
    """vLLM refuses while blocks are still being stored, and polls for that only as it steps."""
    deadline = time.monotonic() + LIMIT
    while not engine.forget(offloaded):
        assert time.monotonic() < deadline
        engine.generate([1])


def state_of(engine):
    forget(engine, offloaded=True)
    return engine.checksums(), engine.generate(PROMPT[:9])[0]


def assert_has(engine, saved):
    state = state_of(engine)
    assert engine.checksums_after_loading(saved) == state[0]
    assert state_of(engine) == state
    engine.on_workers("reset_weights")  # so that the next update has to write everything
    return state


def test_it_joins_late_and_follows_a_trainer_through_a_kill_and_a_restart(engine, train):
    trainer = train(name := uuid.uuid4().hex)
    trainer.step()
    engine.follow(name)
    engine.update()
    joined = assert_has(engine, trainer.saved(2))
    engine.update(version=trainer.step())
    last = assert_has(engine, trainer.saved(3))
    assert last[0] != joined[0]

    engine.update(version=3)
    assert trainer.step("die") == 0
    for request in {"version": 4}, {}:
        with pytest.raises(Exception, match=r"rank 1 of the publisher .* was killed"):
            engine.update(**request)
        assert state_of(engine) == last

    trainer.close()
    trainer = train(name, first=2)
    engine.update()
    assert assert_has(engine, trainer.saved(2))[0] != joined[0]
    engine.update()


def test_bad_requests_are_named_and_leave_it_serving(engine, folder):
    before = state_of(engine)
    with pytest.raises(Exception, match="'nobody'"):
        engine.follow("nobody", wait=0)
    with pytest.raises(Exception, match="follows no publisher"):
        engine.update()
    model = LlamaForCausalLM.from_pretrained(folder / "start", dtype=torch.float32)
    with pl.publish(model, name := uuid.uuid4().hex) as publisher:
        engine.follow(name)
        publisher.update()
        for request, message in [
            ({"version": 1}, "version 1 is gone"),
            ({"version": 3, "timeout": 0.1}, "no version after 2"),
            ({"verison": 2}, "verison"),
        ]:
            with pytest.raises(Exception, match=message):
                engine.update(**request)
        assert state_of(engine) == before
        engine.update()  # which casts
        assert [each.version for each in publisher.subscribers()] == [2] * engine.workers
        assert engine.checksums() == engine.checksums_after_loading(folder / "start")


def test_a_worker_reads_only_its_own_parts(engine, folder):
    if not isinstance(engine, InProcess) or engine.workers == 1:
        pytest.skip("it looks into each of two workers")
    model = LlamaForCausalLM.from_pretrained(folder / "start", dtype=torch.bfloat16)
    with pl.publish(model, name := uuid.uuid4().hex) as publisher:
        engine.follow(name)
        engine.update()
        for read in engine.on_workers(
            lambda worker: worker.weight_transfer_engine._subscriber.statistics().bytes_moved
        ):
            assert 0.49 < read / publisher.statistics().bytes < 0.62  # both stages embed


def test_a_prompt_is_restored_with_the_same_tokens(engine, folder):
    engine.checksums_after_loading(folder / "start")
    forget(engine, offloaded=True)
    prompts = [PROMPT, PROMPT[::-1]]
    cold = list(map(engine.generate, prompts))
    assert [cached for _, cached in cold] == [0, 0]
    assert cold[0] != cold[1]
    forget(engine, offloaded=False)
    engine.generate([7] * 500)  # so that blocks do not hold the right values by chance
    forget(engine, offloaded=False)
    assert list(map(engine.generate, prompts[::-1])) == [(new, 288) for new, _ in cold[::-1]]
    maps = [
        path for path in Path("/proc").glob("[0-9]*/maps") if maps_under(path, folder / "cache")
    ]
    assert len(maps) == engine.files


def maps_under(path, folder):
    with contextlib.suppress(OSError):
        return str(folder) in path.read_text()


def test_vllms_interface_for_trainers_drives_it(engine, train):
    if not isinstance(engine, Served):
        pytest.skip("the trainer's client needs a server")
    trainer = train(f"through_vllm {uuid.uuid4().hex}", SERVER=engine.url)
    for version in 2, 3:
        assert trainer.step() == version
        assert_has(engine, trainer.saved())
