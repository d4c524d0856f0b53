import textwrap

import pytest

FORKING = """
fabric = pl.Fabric()
pool, create, schedule = fabric.pool("cpu:0"), fabric.buffers.create, fabric.scheduler.schedule

def fork(child):
    if pid := os.fork():
        return pid
    signal.alarm(60)
    child()
    sys.exit()  # through every exit handler and destructor

def join(pid):
    assert os.waitpid(pid, 0)[1] == 0
"""


@pytest.fixture
def run_forking(run_program):
    return lambda code: run_program(FORKING + textwrap.dedent(code)).split()


def test_a_child_uses_the_fabric_and_leaves_the_parents_memory_alone(run_forking):
    code = """
        kept = create(np.full(8 * MIB, 1, "u1"), "cpu:0", direct=False)
        pool.allocate(8 * MIB).close()  # cached, and so the parent's to hand out
        ready, go = os.pipe()
        def child():
            os.read(ready, 1)
            print(pool.statistics().reserved_bytes, fabric.scheduler.statistics().transfers)
            print(create(kept, "cpu:1", direct=False).numpy().all())
            kept.close()
            mine = [create(np.full(8 * MIB, 9, "u1"), "cpu:0") for _ in range(3)]
            del mine
            pool.cleanup()
            fabric.close()
        pid = fork(child)
        later = create(np.full(8 * MIB, 2, "u1"), "cpu:0")
        os.write(go, b".")
        join(pid)
        print(np.unique(kept), np.unique(later))
    """
    assert run_forking(code) == ["0", "0", "True", "[1]", "[2]"]


@pytest.mark.parametrize("free", ["pool.cleanup()", "fabric.close()"])
def test_the_parent_leaves_alone_what_a_grandchild_still_sees(run_forking, free):
    code = f"""
        shared = create(np.full(4 * MIB, 1, "u1"), "cpu:0")
        (ready, go), (ended, alive) = os.pipe(), os.pipe()
        def grandchild():
            os.closerange(3, min(ready, alive)), os.closerange(alive + 1, 1000)
            os.read(ready, 1)
            print(np.unique(shared), flush=True)
            os._exit(0)
        join(fork(lambda: fork(grandchild)))
        os.close(alive)
        shared.close()
        create(np.full(4 * MIB, 2, "u1"), "cpu:0").close()
        {free}
        os.write(go, b".")
        os.read(ended, 1)
    """
    assert run_forking(code) == ["[1]"]


@pytest.mark.parametrize(
    "end", ["os._exit(0)", "os.execv('/bin/sh', ['sh', '-c', 'echo; read x'])"]
)
def test_held_memory_returns_once_the_child_has_exited_or_called_exec(run_forking, end):
    code = f"""
        buffer = pool.allocate(4 * MIB)
        (ready, go), (heard, said) = os.pipe(), os.pipe()
        def child():
            os.dup2(ready, 0), os.dup2(said, 1)
            os.read(0, 1)
            {end}
        pid = fork(child)
        os.close(said)
        buffer.close()
        print(pool.cleanup())
        os.write(go, b".")
        os.read(heard, 1)
        print(pool.cleanup() // MIB)
        os.write(go, b"\\n")
        join(pid)
    """
    assert run_forking(code) == ["0", "4"]


def test_a_child_forked_in_mid_transfer_sees_whole_data_or_an_error(run_forking):
    code = """
        source, gate = create(np.ones(128 * MIB, "u1"), "cpu:0"), Future()
        held = pool.allocate(8)
        waiting = schedule(source[:8], held, after=gate)
        copy = create(source, "cpu:1")
        def child():
            print(copy.numpy().all())
            for wait in (held.numpy, waiting.result):
                try:
                    wait()
                except pl.TransferError as error:
                    print("forked" in str(error))
        join(fork(child))
        gate.set_result(None)
        print(held.numpy().all())
    """
    assert run_forking(code) == ["True"] * 4


def test_forks_amid_busy_threads_all_work(run_forking):
    code = """
        stop, intact = threading.Event(), []
        def churn(size):
            source = np.full(size, size % 251, "u1")
            while not stop.is_set():
                copy = create(create(source, "cpu:0"), "cpu:1", direct=False)
                intact.append(np.array_equal(copy, source))
        def child():
            source = np.arange(MIB)
            copy = create(create(source, "cpu:0"), "cpu:1", direct=False)
            os._exit(not np.array_equal(copy, source))
        threads = [threading.Thread(target=churn, args=[size]) for size in (100_000, 3 * MIB)]
        for thread in threads:
            thread.start()
        for _ in range(30):
            join(fork(child))
        stop.set()
        for thread in threads:
            thread.join(30)
        print(set(intact))
    """
    assert run_forking(code) == ["{True}"]


def test_a_fork_without_descriptors_keeps_memory_just_while_the_child_lives(run_program):
    code = """
        import contextlib, resource
        pool, (awaited, told), hoard = pl.Fabric().pool("cpu:0"), os.pipe(), []
        buffer = pool.allocate(64 * MIB)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.suppress(OSError):
            while True:
                hoard.append(os.dup(0))
        if not (child := os.fork()):
            os.close(told), os.read(awaited, 1), os._exit(0)
        del buffer
        list(map(os.close, hoard))
        held = lambda: (pool.cleanup(), pool.statistics().reserved_bytes >= 64 * MIB)[1]
        print(held())
        os.close(told), os.waitpid(child, 0)
        print(held())
    """
    assert run_program(code).split() == ["True", "False"]
