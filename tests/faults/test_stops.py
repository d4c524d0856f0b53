"""Another process is stopped with each lock that it takes, in turn."""

import os

import pytest

PROGRAM = """
import contextlib, ctypes, queue
from peerlane._channels import channel, endpoint
channel.LOCK_SECONDS = endpoint.LOCK_SECONDS = 0.01
own, array, errors = pl.Queue(), np.ones(9), set()
own.clear()  # which sets up its streams
own.put(array)

if not (child := os.fork()):
    ctypes.CDLL(None).stop_at_locks()
    {work}
    os._exit(0)

def attempt(call, is_held_up=lambda: True):
    try:
        call()
    except (queue.Empty, queue.Full) as error:
        errors.add(f"{{type(error).__name__}}: {{error}}" if is_held_up() else "")
    except pl.PeerlaneError:  # a stream has broken off
        pass

def in_new_process(call):
    if not (pid := os.fork()):
        signal.alarm(30)
        attempt(call)
        own.close()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0

while os.WIFSTOPPED(status := os.waitpid(child, os.WUNTRACED)[1]):
    {probes}
    os.kill(child, signal.SIGCONT)
print(status, *sorted(errors - {{""}}), sep="\\n")
"""
STOPPED = "a process that is stopped holds the queue's lock"


@pytest.fixture
def run_beside(run_program, build_shim):
    def run(work, probes):
        preloaded = f"{os.environ.get('LD_PRELOAD', '')} {build_shim('stopper')}"
        program = PROGRAM.format(work="\n    ".join(work), probes="\n    ".join(probes))
        status, *errors = run_program(program, LD_PRELOAD=preloaded).splitlines()
        assert status == "0"
        return errors

    return run


WORK = {
    "sender": "own.put(array), own.put(bytes(MIB)), own.put_many([bytes(8000)] * 9)",
    "receiver": "own.peek(), own.get(), own.cleanup(), own.clear(), own.close()",
}


@pytest.mark.parametrize("stopped", WORK)
def test_a_stopped_end_can_hold_up_both_and_their_timeouts_say_so(run_beside, stopped):
    probes = [
        "attempt(lambda: own.put(array, timeout=0.001))",
        "attempt(lambda: own.get(timeout=0.001), own.qsize)",
        "in_new_process(lambda: own.put_nowait(array))",
        "in_new_process(own.get_nowait)",
    ]
    assert run_beside([WORK[stopped]], probes) == [f"Empty: {STOPPED}", f"Full: {STOPPED}"]


@pytest.mark.parametrize("stopped", ["sender", "receiver"])
def test_a_stream_times_out_wherever_its_other_end_is_stopped(run_beside, stopped):
    ends = {
        "sender": "own.put_stream({'a': np.ones(4096)}, 8192, timeout=0.001)",
        "receiver": "list(own.get_stream(0.001))",
    }
    work = ["with contextlib.suppress(queue.Empty, queue.Full, pl.PeerlaneError):"]
    work.append(f"    {ends.pop(stopped)}")
    errors = run_beside(work, [f"attempt(lambda: {ends.popitem()[1]})"])
    assert any(STOPPED in each for each in errors)
