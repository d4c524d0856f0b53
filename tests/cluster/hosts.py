'''Separate hosts on one machine: network namespaces, each with an `eth0` and no route out.

    owner, reader = a.python(), b.python()
    owner.run("""
        fabric = pl.Fabric(network="eth0")
        buffer = fabric.buffers.create(np.arange(n), "cpu")
    """, n=1000)
    reader.run("fabric = pl.Fabric(network='eth0')")
    assert reader.run("fabric.open(h).size", h=owner.pickled("fabric.share(buffer)")) == 1000

As a script, this file is the program behind `Python`.
'''

import ast
import contextlib
import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from helpers import wait_until

TESTS = Path(__file__).parent.parent
LIMIT = 30  # seconds, for any wait that should end at once
PRELUDE = """
import asyncio, os, pickle, signal, sys, threading, time
import numpy as np, peerlane as pl
from helpers import KIB, LIMIT, MIB, pattern, same, wait_until

def succeeds(call):
    try:
        call()
    except pl.PeerLostError:
        return False
    return True
"""
ENVIRONMENT = {
    "UCX_TLS": "tcp",  # or UCX would find that the hosts share their memory
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join(map(str, (TESTS, TESTS / "cluster"))),
}


class Namespace:
    def __init__(self, name):
        self.name = name
        _call("ip", "netns", "add", name)

    def ip(self, arguments):
        return _call("ip", "-n", self.name, *arguments.split())

    def nft(self, script):
        _call("ip", "netns", "exec", self.name, "nft", script)

    def kill(self):
        """Kills every process in here, with those that the tests' programs have started."""
        while processes := _call("ip", "netns", "pids", self.name).split():
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(process), signal.SIGKILL)

    def remove(self):
        try:
            self.kill()
        finally:
            _call("ip", "netns", "delete", self.name)


class Network(contextlib.ExitStack):
    """A switch and its hosts. Leaving the `with` block removes them, and all that runs on them."""

    def __init__(self):
        super().__init__()
        self._name, self._count = f"peerlane-{os.urandom(4).hex()}", 0

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self._switch = Namespace(self._name)
            self.callback(self._switch.remove)
            self._switch.ip("link add bridge0 up type bridge")
            undo.pop_all()
        return self

    def add_host(self):
        self._count += 1
        host = Host(f"{self._name}-{self._count}", self._count, self._switch)
        self.callback(host.remove)
        host.plug_in()
        return host


class Host(Namespace):
    def __init__(self, name, number, switch):
        super().__init__(name)
        self.address = f"192.0.2.{number}"  # reserved for documentation, so nobody's
        self._switch, self._port = switch, f"port{number}"
        self._started = contextlib.ExitStack()

    def __repr__(self):
        return f"<Host {self.address}>"

    def plug_in(self):
        self._switch.ip(f"link add {self._port} type veth peer name eth0 netns {self.name}")
        self._switch.ip(f"link set {self._port} master bridge0 up")
        self.ip(f"address add {self.address}/24 dev eth0")
        self.ip("link set eth0 up")
        self.ip("link set lo up")

    def start(self, *command, env=None, **options):
        """A `subprocess.Popen` on this host."""
        # Unlike `setns`, this mounts the namespace's own sysfs, which UCX reads.
        command = ["ip", "netns", "exec", self.name, *map(str, command)]
        environment = os.environ | ENVIRONMENT | (env or {})
        return self._started.enter_context(subprocess.Popen(command, env=environment, **options))

    def python(self, *, launcher=(), **environment):
        """A new interpreter on this host, which has run `PRELUDE`."""
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            command = *launcher, sys.executable, __file__, theirs.fileno()
            process = self.start(*command, env=environment, pass_fds=[theirs.fileno()])
        return Python(process, self._started.enter_context(ours))

    def member(self, timeout=10, names=None, **options):
        """An interpreter with a `fabric` whose network is on."""
        python = self.python(**options)
        python.run(f"fabric = pl.default_fabric('eth0', {timeout}, names)", names=names)
        return python

    def listeners(self):
        """The addresses on which something accepts TCP connections."""
        rows = _call("ip", "netns", "exec", self.name, "ss", "-Hltn").splitlines()
        return {row.split()[3].rpartition(":")[0] for row in rows}

    def cut(self):
        """From now on every packet to or from this host vanishes, and neither side is told."""
        for side, device in self._ends():
            hook = f"type filter hook ingress device {device} priority 0; policy drop;"
            side.nft(f"table netdev cut_{device} {{ chain cut {{ {hook} }}; }}")

    def repair(self):
        for side, device in self._ends():
            side.nft(f"delete table netdev cut_{device}")

    def reset(self):
        """Ends the TCP connections that this host has with others, each with a reset."""
        others = "state", "established", "not", "dst", self.address
        _call("ip", "netns", "exec", self.name, "ss", "--kill", "--tcp", *others)

    @contextlib.contextmanager
    def resetting(self):
        """Meanwhile this host answers every TCP packet by ending its connection."""
        hook = "type filter hook input priority 0; iif eth0 meta l4proto tcp reject with tcp reset;"
        self.nft(f"table ip resets {{ chain resets {{ {hook} }}; }}")
        yield
        self.nft("delete table ip resets")

    @contextlib.contextmanager
    def slowed(self, rate="20mbit"):
        """Meanwhile this host sends no faster than that."""
        shaper = "tbf", "rate", rate, "burst", "1mb", "latency", "20ms"
        _call("tc", "-n", self.name, "qdisc", "add", "dev", "eth0", "root", *shaper)
        yield
        _call("tc", "-n", self.name, "qdisc", "delete", "dev", "eth0", "root")

    def wait_for_sent(self, nbytes):
        wait_until(lambda: self.sent >= nbytes)

    @property
    def sent(self):
        """Bytes that have left through `eth0`."""
        return self._counter("tx")

    @property
    def received(self):
        return self._counter("rx")

    def remove(self):
        with self._started:
            super().remove()

    def _ends(self):
        return (self, "eth0"), (self._switch, self._port)

    def _counter(self, direction):
        (link,) = json.loads(self.ip("-json -statistics link show eth0"))
        return link["stats64"][direction]["bytes"]


class Python:
    """Runs pieces of code, one after the other, which share their variables."""

    def __init__(self, process, pipe):
        self.process, self._pipe = process, pipe

    def run(self, code, *, seconds=LIMIT, **variables):
        """Sets the variables and runs the code. Gives its last expression, or raises its error."""
        self.begin(code, **variables)
        return self.result(seconds)

    def begin(self, code, **variables):
        """Like `run`, but leaves the outcome to `result`. The code may `send(value)` earlier."""
        self._pipe.send((textwrap.dedent(code), pickle.dumps(variables)))

    def result(self, seconds=LIMIT):
        """The next thing that the code has sent, or else its outcome."""
        assert self.has_result(seconds), f"no answer within {seconds} s"
        try:
            value, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise AssertionError(f"the process ended with {self.process.wait(LIMIT)}") from None
        if error is not None:
            raise error from RuntimeError(f"on the host:\n{value}")
        return value

    def has_result(self, seconds=0):
        return self._pipe.poll(seconds)

    def pickled(self, expression):
        """A value for another process's variable, which the test itself does not unpickle."""
        return Pickled(self.run(f"pickle.dumps(({expression}))"))

    @contextlib.contextmanager
    def stopped(self):
        self.process.send_signal(signal.SIGSTOP)
        yield
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait(LIMIT)

    def exit(self):
        """Lets the interpreter end in the ordinary way, and returns its status."""
        self._pipe.close()
        return self.process.wait(LIMIT)


class Pickled(bytes):
    def __reduce__(self):
        return pickle.loads, (bytes(self),)


def _call(*command):
    ended = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT)
    assert ended.returncode == 0, f"{' '.join(command)}: {ended.stderr}"
    return ended.stdout


def _evaluate(code, scope):
    tree = ast.parse(code)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, "<test>", "exec"), scope)
    return last and eval(compile(ast.Expression(last.value), "<test>", "eval"), scope)


def _portable(error):
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))


def _serve(pipe):
    os.set_inheritable(pipe.fileno(), False)
    scope = {"__name__": "__main__", "send": lambda value: pipe.send((value, None))}
    exec(PRELUDE, scope)
    while True:
        try:
            code, variables = pipe.recv()
        except (EOFError, ConnectionError):
            return
        try:
            scope.update(pickle.loads(variables))
            pipe.send((_evaluate(code, scope), None))
        except BaseException as error:
            pipe.send((traceback.format_exc(), _portable(error)))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
