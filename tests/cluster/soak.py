"""Resets, cuts, stops and kills under mixed traffic: `python -m soak [--mishaps N]`, as root.

A trainer's two ranks lie on two hosts, and rank 0 also has a buffer and a queue. A worker on each
of two further hosts pulls, reads, writes, puts and gets without a pause, and checks every byte.
After each mishap, every kind of work has to succeed again.
"""

import argparse
import random
import tempfile
import time

from hosts import Network

TIMEOUT = 0.5
COMMON = """
import collections, itertools, logging, queue
logging.disable()
counts, failures, SIZE = collections.Counter(), [], 3 * MIB

def keep_doing(work):
    def loop():
        while True:
            try:
                work()
                counts[work.__name__] += 1
            except (pl.PeerLostError, TimeoutError, queue.Empty, queue.Full):
                time.sleep(0.01)
            except BaseException as error:
                return failures.append(repr(error))
    threading.Thread(target=loop, daemon=True).start()

def recover():
    before = collections.Counter(counts)
    wait_until(lambda: failures or all(counts[kind] > before[kind] + 1 for kind in kinds), 20)
    assert not failures, failures

def footprint():
    lines = open("/proc/self/smaps_rollup").read().splitlines()
    kib = next(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return kib >> 10, len(os.listdir("/proc/self/fd"))

def weights_at(version):
    # Every third version differs everywhere from the one before, and the others in 1%.
    array = np.full(SIZE // 2, version // 3, np.uint32)
    array[::100] = version
    return array
"""
RANK = """
own, kinds, numbers = np.split(weights_at(1), 2)[rank], ["train"], itertools.count(2)
shard = pl.Shard(own, (rank * own.size,), (2 * own.size,))
publisher = pl.publish([shard], "policy", rank=rank, ranks=2, delta=True)

def train():
    publisher.wait(subscribers=0)  # each update that fails would use up a number
    own[:] = np.split(weights_at(next(numbers)), 2)[rank]
    publisher.update()
    time.sleep(0.02)

keep_doing(train)
"""
OWNER = """
fixed = fabric.buffers.create(pattern(SIZE), "cpu")
written = [fabric.buffers.create(np.zeros(SIZE, np.uint8), "cpu") for _ in range(2)]
queues = [fabric.queues.create_queue("cpu", "cpu", capacity=4) for _ in range(2)]
"""
WORKER = """
kinds = ["pull", "read", "write", "talk"]
schedule, random = fabric.scheduler.schedule, np.random.default_rng()
got, expected = np.zeros(SIZE // 2, np.uint32), pattern(SIZE)
weights = pl.subscribe("policy", into=[got], wait=LIMIT, reconnect=True)

def pull():
    version = weights.pull(1)
    assert same(weights_at(version), got)

def read():
    schedule(fabric.open(fixed), mine := np.zeros(SIZE, np.uint8)).result()
    assert same(mine, expected)
    time.sleep(0.02)

def write():
    mine = np.full(SIZE, random.integers(1, 256), np.uint8)
    schedule(mine, far := fabric.open(own)).result()
    assert same(far.numpy(), mine)
    time.sleep(0.02)

def talk():
    if q.empty():
        q.put(np.full(MIB // 4, random.integers(256), np.uint8), timeout=1)
    message = q.get(timeout=1)
    assert message.size == MIB // 4 and (message == message[0]).all()
    time.sleep(0.02)

for work in pull, read, write, talk:
    keep_doing(work)
"""


class Cluster:
    def __init__(self, network, names):
        self.hosts, self._names = [network.add_host() for _ in range(4)], names
        self.processes = [self._member(host) for host in self.hosts[:2]]
        for rank, each in enumerate(self.processes):
            each.run(RANK, rank=rank)
        self.processes[0].run(OWNER)
        self.processes += [self._worker(number) for number in range(2)]

    def reset(self, chance):
        for _ in range(chance.choice([1, 1, 4])):  # a later one may hit the reconnection
            chance.choice(self.hosts).reset()

    def cut(self, chance):
        (host := chance.choice(self.hosts)).cut()
        time.sleep(self._a_while(chance))
        host.repair()

    def stop(self, chance):
        with chance.choice(self.processes).stopped():
            time.sleep(self._a_while(chance))
            if chance.random() < 0.5:
                self.reset(chance)

    def kill(self, chance):
        """The first worker is spared, so that its memory can be watched."""
        self.processes[3].kill()
        self.processes[3] = self._worker(1)

    def recover(self):
        for each in self.processes:
            each.begin("recover()")
        for each in self.processes:
            each.result()

    def footprints(self):
        return [each.run("footprint()") for each in self.processes[:3]]

    def _a_while(self, chance):
        return TIMEOUT * (
            chance.uniform(1, 1.5) if chance.random() < 0.3 else chance.uniform(0, 0.3)
        )

    def _member(self, host):
        python = host.member(TIMEOUT, self._names, MALLOC_PERTURB_="165")  # shows a use after free
        python.run(COMMON)
        return python

    def _worker(self, number):
        things = f"fabric.share(fixed), fabric.share(written[{number}]), queues[{number}]"
        python = self._member(self.hosts[2 + number])
        python.run("fixed, own, q = things\n" + WORKER, things=self.processes[0].pickled(things))
        return python


def soak(mishaps, seed=0, say=print):
    """Returns the MiB and the descriptors that each process has gained after the first quarter."""
    chance = random.Random(seed)
    with Network() as network, tempfile.TemporaryDirectory() as names:
        cluster = Cluster(network, names)
        kinds = [cluster.reset, cluster.cut, cluster.reset, cluster.stop] * 2 + [cluster.kill]
        cluster.recover()
        for number in range(mishaps):
            if number == mishaps // 4:
                early = cluster.footprints()
            (mishap := kinds[number % len(kinds)])(chance)
            try:
                cluster.recover()
            except BaseException as error:
                error.add_note(f"after mishap {number}, a {mishap.__name__}")
                raise
            if number % 50 == 0:
                say(number, cluster.footprints())
        late = cluster.footprints()
    return [(a - b, c - d) for (a, c), (b, d) in zip(late, early, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mishaps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    growth = soak(arguments.mishaps, arguments.seed)
    print("growth in MiB and descriptors:", growth)
    assert all(mib < 64 and descriptors < 32 for mib, descriptors in growth)


if __name__ == "__main__":
    main()
