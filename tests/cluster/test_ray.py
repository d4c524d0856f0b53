import importlib.util
import queue
import subprocess
import sys
from types import SimpleNamespace

import pytest
import queue_contract
import ray_nodes
from helpers import MIB
from hosts import TESTS, Network

import peerlane as pl

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs peerlane[ray]")

EXAMPLE = TESTS.parent / "examples/cluster/with_ray.py"
DRIVER = """
import ctypes, helpers, ray, select
from peerlane.integrations.ray import ActorQueue, ActorSubscriber, default_fabric

@ray.remote(num_cpus=0, max_concurrency=2, max_task_retries=-1)
class Trainer:
    def __init__(self, network):
        self.fabric = default_fabric(network, network_timeout=1)
        self.arrays = {"w": np.full(MIB, os.getpid(), np.int32)}
        self.publisher = self.fabric.coherence.publish(self.arrays)
        self.queue = self.fabric.queues.create_queue("cpu", "cpu")

    def weights(self):
        return self.publisher

    def messages(self):
        return self.queue

    def run(self, expression, **variables):
        return eval(expression, vars(helpers) | variables | {"self": self})

def start(node, restarts=0):
    network = len(ray.nodes()) > 1
    return Trainer.options(resources={node: 0.01}, max_restarts=restarts).remote(network)

def ask(actor, expression, **variables):
    return ray.get(actor.run.remote(expression, **variables), timeout=LIMIT)

def kill(actor):
    process = ask(actor, "os.getpid()")
    ending = ctypes.CDLL(None).syscall(434, process, 0)  # pidfd_open, which conda's Python lacks
    os.kill(process, signal.SIGKILL)
    assert select.select([ending], [], [], LIMIT)[0]
    os.close(ending)

ray.init()
"""


@pytest.fixture(scope="module")
def head():
    """One node, `a`, with a driver."""
    with ray_nodes.settings() as environment, Network() as network:
        host = network.add_host()
        ray_nodes.start(host, "a", environment)
        driver = host.python(**environment)
        driver.run(DRIVER)
        yield SimpleNamespace(network=network, a=host, environment=environment, driver=driver)


@pytest.fixture(scope="module")
def cluster(head):
    """With a second node, `b`."""
    head.b = head.network.add_host()
    ray_nodes.start(head.b, "b", head.environment)
    head.driver.run("wait_until(lambda: len(ray.nodes()) == 2)")
    head.driver.run("default_fabric(True, network_timeout=1); None")
    return head


@pytest.fixture
def driver(cluster):
    yield cluster.driver
    cluster.driver.run("ray.kill(trainer)")


def test_importing_peerlane_does_not_import_ray(run_program):
    assert run_program("pl.Fabric().close(); print('ray' in sys.modules)") == "False"


def test_one_node_needs_no_network_until_it_is_asked_for(head):
    if hasattr(head, "b"):
        pytest.skip("the second node has joined")
    head.driver.run("""
        trainer = start("a")
        weights = ActorSubscriber(trainer.weights)
        import psutil  # Ray brings it
        sockets = psutil.Process().net_connections
        ports = lambda: {each.laddr for each in sockets() if each.status == "LISTEN"}
        before = ports()
    """)
    assert head.driver.run("weights.pull(LIMIT), ports() - before") == (1, set())
    added = head.driver.run("default_fabric(True); [port.ip for port in ports() - before]")
    assert set(added) == {head.a.address}
    with pytest.raises(ValueError, match="on already, on eth0"):
        head.driver.run("default_fabric(False)")
    head.driver.run("default_fabric().close(); ray.kill(trainer)")


def test_buffers_and_queues_pass_between_actors_on_two_nodes(cluster, driver):
    driver.run("""
        trainer, other = start("a"), start("b")
        ask(trainer, "setattr(self, 'x', self.fabric.buffers.create(pattern(MIB), 'cpu'))")
        handle = trainer.run.remote("self.fabric.share(self.x)")
        ask(other, "None")
    """)
    before = cluster.b.received
    read = "same(self.fabric.buffers.create(self.fabric.open(x), 'cpu').numpy(), pattern(MIB))"
    assert driver.run("ask(other, read, x=handle)", read=read)
    assert cluster.b.received - before > MIB
    driver.run("ask(other, 'x.put(pattern(99))', x=trainer.messages.remote()); ray.kill(other)")
    assert driver.run("ask(trainer, 'same(self.queue.get(timeout=LIMIT), pattern(99))')")


def test_the_contract_of_all_queues_holds(driver):
    driver.run("import queue_contract; trainer = start('a')")
    for name, options in queue_contract.CHECKS.items():
        make = f"setattr(self, 'queue', self.fabric.queues.create_queue('cpu', 'cpu', **{options}))"
        driver.run(
            "ask(trainer, make); (q := ActorQueue(trainer.messages)).qsize()",
            make=make,
        )
        driver.run(f"queue_contract.{name}(q)")


def test_the_default_fabric_is_the_packages(driver):
    assert driver.run("trainer = start('a'); default_fabric() is pl.default_fabric()")


@pytest.mark.parametrize("node", ["a", "b"], ids=["same node", "other node"])
def test_followers_outlast_a_restart_but_not_the_last_death(driver, node):
    driver.run(
        """
        trainer, into = start(node, restarts=1), {"w": np.zeros(MIB, np.int32)}
        weights = ActorSubscriber(trainer.weights, into)
        inbox = ActorQueue(trainer.messages)
        outbox = ray.get(ray.put(inbox))
        is_current = lambda: bool((into["w"] == ask(trainer, "os.getpid()")).all())
        ask(trainer, "self.publisher.update()")
        outbox.put("first", timeout=LIMIT)
        """,
        node=node,
    )
    assert driver.run("weights.pull(LIMIT), is_current()") == (2, True)
    assert driver.run("ask(trainer, 'self.queue.get(timeout=LIMIT)')") == "first"
    driver.run("ask(trainer, 'self.queue.put(1)')")
    assert driver.run("inbox.get(timeout=LIMIT)") == 1

    driver.run("kill(trainer)")
    with pytest.raises(pl.PeerLostError):
        driver.run("weights.pull(0.2)")
    assert driver.run("weights.version") == 2
    assert driver.run("asyncio.run(weights.apull(LIMIT)), is_current()") == (1, True)
    driver.run("outbox.put('second', timeout=LIMIT)")
    assert driver.run("ask(trainer, 'self.queue.get(timeout=LIMIT)')") == "second"
    driver.run("ask(trainer, 'self.queue.put(2)')")
    assert driver.run("asyncio.run(inbox.aget(LIMIT))") == 2
    assert driver.run("weights.restarts, inbox.restarts, outbox.restarts") == (1, 1, 1)
    with pytest.raises(queue.Empty):
        driver.run("inbox.get(block=False)")

    driver.run("kill(trainer)")
    for call in ["weights.pull()", "inbox.get()", "outbox.put(3)"] * 2:
        with pytest.raises(pl.PeerLostError, match="will not restart"):
            driver.run(call)


def test_a_cut_link_is_no_restart_and_an_orderly_end_no_loss(cluster, driver):
    driver.run("""
        trainer = start("b")
        weights, inbox = ActorSubscriber(trainer.weights), ActorQueue(trainer.messages)
        weights.pull(LIMIT)
        ask(trainer, "self.publisher.update(), self.queue.put(1), self.queue.put(2)")
        weights.pull(LIMIT), inbox.get(timeout=LIMIT)
    """)
    cluster.b.cut()
    try:
        with pytest.raises(pl.PeerLostError):
            driver.run("weights.pull(1.5)")
    finally:
        cluster.b.repair()
    driver.run("ask(trainer, 'self.publisher.update()')")
    # TCP backs off during a cut, so it can stay silent for longer than the network's timeout.
    driver.run("wait_until(lambda: succeeds(lambda: weights.pull(LIMIT)))")
    assert driver.run("weights.version, weights.restarts") == (3, 0)

    driver.run("ask(trainer, 'self.publisher.close(), self.queue.shutdown()')")
    assert driver.run("list(inbox)") == [2]
    with pytest.raises(pl.ShutDown):
        driver.run("weights.pull(LIMIT)")


def test_wrong_arguments_say_what_is_wanted(driver):
    driver.run("trainer = start('a')")
    for call, error, message in [
        ("ActorQueue(trainer)", TypeError, "an actor's method"),
        ("ActorQueue(trainer.weights).get()", TypeError, r"weights\(\) must return a queue"),
        ("ActorSubscriber(trainer.messages).pull()", TypeError, "must return a publisher"),
        ("ActorSubscriber(trainer.weights).pull('soon')", TypeError, "number of seconds"),
        ("(q := ActorQueue(trainer.messages)).close(); q.get()", pl.ClosedError, "is closed"),
        ("default_fabric(0)", TypeError, "an interface's name"),
    ]:
        with pytest.raises(error, match=message):
            driver.run(call)


def test_the_example_trains_through_a_restart(cluster):
    example = cluster.a.start(
        *(sys.executable, EXAMPLE, "--network"),
        env=cluster.environment,
        stdout=subprocess.PIPE,
        text=True,
    )
    output, _ = example.communicate(timeout=90)
    assert example.returncode == 0
    assert [half.count("3 workers agree") for half in output.split("has been killed")] == [3, 3]
