"""Rank 0 trains a small policy on what the other ranks make with its latest weights.

    torchrun --standalone --nproc-per-node 3 with_torchrun.py

On several hosts, give torchrun its --nnodes, --node-rank and --master-addr, and this script
--network eth0. Trusted networks only: whoever reaches the port can read and write the process.
"""

import argparse

import torch
import torch.distributed as dist

import peerlane as pl
from peerlane.integrations.torch import exchange

STEPS = 5


def policy():
    return torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))


def train(fabric):
    model = policy()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    publisher = fabric.coherence.publish(model.state_dict())
    rollouts = fabric.queues.create_queue("cpu", "cpu")
    workers = exchange((publisher, rollouts))[1:]

    for step in range(STEPS):
        if step:
            publisher.update()
        for _ in workers:
            version, states, actions = rollouts.get(timeout=60)
            predicted = model(states)
            assert version == publisher.version
            torch.testing.assert_close(predicted, actions)
            loss = (predicted - states.sum(1, keepdim=True)).square().mean()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"version {version}: loss {loss.item():.3f}, and {len(workers)} workers agree")
    publisher.close()


@torch.no_grad()
def infer(fabric):
    model = policy()
    weights, rollouts = exchange(None)[0]
    subscriber = fabric.coherence.subscribe(weights, into=model.state_dict())
    for _ in range(STEPS):
        version = subscriber.pull(timeout=60)
        states = torch.randn(64, 8)
        rollouts.put((version, states, model(states)), timeout=60)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", help="the interface that reaches the other hosts")
    network = parser.parse_args().network
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    with pl.Fabric(network=network) as fabric:
        (infer if dist.get_rank() else train)(fabric)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
