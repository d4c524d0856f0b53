"""Ctrl-C at each point of a call leaves the books right."""

import contextlib
import itertools
import signal
import sys

import numpy as np
import pytest
from helpers import KIB, LIMIT, MIB, same

import peerlane as pl

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(autouse=True)
def default_handler():
    """A process that was started in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def at_each_point(action):
    """Runs it again and again, with a Ctrl-C at one call after another, and yields after each."""
    for chosen in itertools.count():
        points = itertools.count()

        def interrupt(frame, event, _, points=points, chosen=chosen):
            # Python looks for signals as a function starts, and after a native one.
            if event in ("call", "c_return") and next(points) == chosen:
                signal.raise_signal(signal.SIGINT)

        with contextlib.suppress(KeyboardInterrupt):
            try:
                sys.setprofile(interrupt)
                action()
            finally:
                sys.setprofile(None)
        yield
        if next(points) <= chosen:
            return


@pytest.mark.parametrize("way", ["block", "transfer"])
def test_replicas_agree_after_an_interrupted_write(fabric, way):
    coherence, source, value = fabric.coherence, np.zeros(KIB, int), 0
    replica = coherence.replicate(source, "cpu:1")

    def write():
        if way == "transfer":
            fabric.scheduler.schedule(np.full(9, value), replica, target_offset=5)
            return
        with coherence.write(replica, 5, 9) as part:
            part.numpy()[:] = value

    for _ in at_each_point(write):
        coherence.synchronize(source, timeout=LIMIT)
        assert same(replica, source)
        value += 2
        with coherence.write(source, timeout=LIMIT) as whole:
            whole.numpy()[:] = value - 1
        with coherence.read(replica, timeout=LIMIT) as whole:
            assert (whole.numpy() == value - 1).all()
    assert value > 100


def test_a_pool_that_is_interrupted_while_it_grows_loses_no_memory():
    with pl.DeviceBufferPool("cpu:0") as pool:
        for _ in at_each_point(lambda: pool.allocate(64 * KIB)):
            pool.cleanup()
            assert pool.statistics().reserved_bytes == 0


def test_a_large_allocation_can_be_interrupted_between_its_steps(monkeypatch):
    memory, steps = pl.device("cpu:0").backend.memory, []

    def commit(address, size):
        steps.append(size)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(memory, "commit", commit)
    with pl.DeviceBufferPool("cpu:0") as pool:
        with pytest.raises(KeyboardInterrupt):
            pool.allocate(512 * MIB)
        assert (len(steps), pool.statistics().reserved_bytes) == (1, 0)


def test_another_librarys_handler_stays_installed(run_program):
    code = """
        import faulthandler, tempfile
        with tempfile.TemporaryFile() as log, pl.Fabric(["cpu:0"]) as fabric:
            faulthandler.register(signal.SIGINT, file=log)
            fabric.coherence.replicate(np.ones(8 * MIB), "cpu:0")
            signal.raise_signal(signal.SIGINT)
            print(log.seek(0, os.SEEK_END) > 0)
    """
    assert run_program(code) == "True"
