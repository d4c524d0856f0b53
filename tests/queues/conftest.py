import multiprocessing

import pytest
from helpers import LIMIT


@pytest.fixture
def make(fabric):
    def make(**options):
        return fabric.queues.create_queue("cpu:0", "cpu:1", **options)

    return make


@pytest.fixture
def start():
    """Starts a function of `workers.py` in a new process, which must end well or be killed."""
    started = []

    def start(work, *arguments, method="forkserver"):
        context = multiprocessing.get_context(method)
        context.set_forkserver_preload(["peerlane._public"])
        started.append(context.Process(target=work, args=arguments, daemon=True))
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.join(LIMIT)
        process.kill()
    assert {process.exitcode for process in started} <= {0, -9}
