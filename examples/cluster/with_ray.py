"""An actor trains a small policy on what three others make with its latest weights.

Half-way the trainer is killed. Ray restarts it, and the workers find the new one by themselves.
It joins the cluster that `ray start` has made, or else starts one. Several nodes need --network,
which opens ports. Trusted networks only: whoever reaches one can read and write its process.
"""

import argparse

import ray
import torch

from peerlane.integrations.ray import ActorQueue, ActorSubscriber, default_fabric

WORKERS, STEPS = 3, 3


def policy():
    return torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))


# With a second thread it can tell a worker where things are while `step` waits for that worker.
@ray.remote(max_restarts=1, max_task_retries=-1, max_concurrency=2)
class Trainer:
    def __init__(self, network):
        self.model = policy()  # a real trainer loads its last checkpoint here
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)
        fabric = default_fabric(network)
        self.publisher = fabric.coherence.publish(self.model.state_dict())
        self.queue = fabric.queues.create_queue("cpu", "cpu")

    def weights(self):
        return self.publisher

    def rollouts(self):
        return self.queue

    def step(self):
        for _ in range(WORKERS):
            version, states, actions = self.queue.get(timeout=60)
            predicted = self.model(states)
            assert version == self.publisher.version
            torch.testing.assert_close(predicted, actions)
            loss = (predicted - states.sum(1, keepdim=True)).square().mean()
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return version, loss.item()

    def publish(self):
        self.publisher.update()


@ray.remote(scheduling_strategy="SPREAD")
class Worker:
    def __init__(self, trainer, network):
        default_fabric(network)
        self.model = policy()
        self.weights = ActorSubscriber(trainer.weights, into=self.model.state_dict())
        self.rollouts = ActorQueue(trainer.rollouts)

    def roll_out(self):
        version = self.weights.pull(timeout=60)
        states = torch.randn(64, 8)
        with torch.no_grad():
            self.rollouts.put((version, states, self.model(states)), timeout=60)


def train(trainer, workers):
    for step in range(STEPS):
        if step:
            ray.get(trainer.publish.remote())
        ray.get([worker.roll_out.remote() for worker in workers])
        version, loss = ray.get(trainer.step.remote())
        print(f"version {version}: loss {loss:.3f}, and {WORKERS} workers agree")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", action="store_true")
    network = parser.parse_args().network
    ray.init()
    trainer = Trainer.remote(network)
    workers = [Worker.remote(trainer, network) for _ in range(WORKERS)]
    train(trainer, workers)
    ray.kill(trainer, no_restart=False)
    print("the trainer has been killed")
    train(trainer, workers)


if __name__ == "__main__":
    main()
