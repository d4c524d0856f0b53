"""An engine that follows a trainer on another host."""

from check_engines import folder as folder
from engines import LIMIT
from hosts import ENVIRONMENT, TESTS, Network

PATHS = {"PYTHONPATH": f"{ENVIRONMENT['PYTHONPATH']}:{TESTS / 'checks/vllm'}"}
TRAINER = """
import torch, transformers
model = transformers.LlamaForCausalLM.from_pretrained(folder / "start").bfloat16()
publisher = pl.publish(model, "far")

def step():
    for each in model.parameters():
        each.data += torch.randn_like(each) / 8
    model.save_pretrained(folder / "far")
    return publisher.update()
"""


def test_two_workers_follow_a_trainer_on_another_host_through_a_restart(folder):
    with Network() as network:
        a, b = network.add_host(), network.add_host()
        worker = b.python(**PATHS)
        worker.begin(
            """
            from engines import InProcess
            engine = InProcess(folder / "start", tensor_parallel_size=2)
            engine.follow("far", network="eth0", names=str(folder), wait=600)
            """,
            folder=folder,
        )
        seen = []
        for _ in range(2):
            (trainer := a.member(names=folder)).run(TRAINER, folder=folder, seconds=LIMIT)
            if not seen:
                worker.result(LIMIT)
            worker.run("engine.update(version=version)", version=trainer.run("step()"))
            seen.append(worker.run("engine.checksums()"))
            assert seen[-1] == worker.run("engine.checksums_after_loading(folder / 'far')")
            trainer.kill()
        assert seen[0] != seen[1]
