"""Every component works within a real limit, and what exceeds it is an error that says so."""

import os
import re
import textwrap
from pathlib import Path

import pytest
from helpers import MIB

PRELUDE = """
import logging, pickle
from faults.scenario import use_everything
logging.disable()

def refusal(call, *arguments):
    try:
        call(*arguments)
    except pl.PeerlaneError as error:
        return f"{type(error).__name__}: {error}"

def until_refused(make):
    kept = []
    while not (error := refusal(lambda: kept.append(make()))):
        pass
    return error
"""


@pytest.fixture
def run(run_program):
    def run(code, *launcher, **environment):
        whole = PRELUDE + textwrap.dedent(code)
        printed = run_program(whole, launcher=launcher, OPENBLAS_NUM_THREADS="1", **environment)
        return printed.splitlines()

    return run


@pytest.fixture
def small_cgroup():
    """A launcher into a group of 320 MiB, below this process's own."""
    groups = dict(re.findall(r"^\d+:(.*?):/(.*)", Path("/proc/self/cgroup").read_text(), re.M))
    top, limit = ("memory", "memory.limit_in_bytes") if "memory" in groups else ("", "memory.max")
    group = Path("/sys/fs/cgroup", top, groups.get(top, ""), f"peerlane-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"no cgroup can be made: {error}")
    try:
        if not (group / limit).exists():
            pytest.skip("the memory controller is not delegated to this process's cgroup")
        (group / limit).write_text(str(320 * MIB))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]
    finally:
        group.rmdir()


FILL_MEMORY = """
    use_everything()
    array = np.ones(24 * MIB, "u1")
    for hoard in (
        lambda: fabric.buffers.create(array, "cpu:1"),
        lambda: queue.put(array) or queue.get(),
        lambda: queue.put_stream({"array": array}) or dict(queue.get_stream()),
        lambda: fabric.coherence.replicate(array, "cpu:1", sync="eager"),
        lambda: fabric.coherence.publish([array]),
    ):
        with pl.Fabric() as fabric, fabric.queues.create_queue("cpu:0", "cpu:1") as queue:
            print(until_refused(hoard))
    use_everything()
"""


def test_a_cgroups_limit_is_an_error_and_not_a_kill(run, small_cgroup):
    errors = run(FILL_MEMORY, *small_cgroup)
    assert [f"the cgroup's limit of {320 * MIB} bytes" in each for each in errors] == [True] * 5


def test_a_limit_on_address_space_is_an_error(run):
    errors = run(FILL_MEMORY, "prlimit", f"--as={800 * MIB}", MALLOC_ARENA_MAX="1")
    assert ["ulimit" in each for each in errors] == [True] * 5, errors


def test_pools_leave_most_of_a_limited_address_space_to_the_program(run):
    code = """
        with pl.Fabric() as fabric:
            small = [fabric.pool(f"cpu:{n}").allocate(1) for n in range(4)]
            print(np.empty(3000 * MIB, "u1").size // MIB)
    """
    assert run(code, "prlimit", f"--as={4096 * MIB}") == ["3000"]


def test_256_descriptors_serve_thousands_of_things_and_their_end_is_an_error(run):
    code = """
        use_everything()
        with pl.Fabric() as fabric:
            buffers = [fabric.buffers.create(np.full(9, n), "cpu:1") for n in range(1100)]
            opened = [fabric.open(fabric.share(buffer)) for buffer in buffers]
            mesh = fabric.queues.create_mesh([f"cpu:{n}" for n in range(16)])
            for queue, buffer in zip(mesh.values(), opened):
                queue.put(buffer)
            print([queue.get().numpy()[0] for queue in mesh.values()] == list(range(240)))
            print(until_refused(lambda: fabric.queues.create_queue("cpu:0", "cpu:1")))
            print(until_refused(lambda: fabric.pool("cpu:0").allocate_memory_mapped(1)))
            print(until_refused(lambda: fabric.coherence.publish([np.ones(1)])))
        use_everything()
    """
    served, *errors = run(code, "prlimit", "--nofile=256")
    assert served == "True"
    assert [bool(re.search("open files.*ulimit", each)) for each in errors] == [True] * 3, errors


def test_dockers_dev_shm_is_no_limit(run, own_mounts):
    code = """
        assert os.system("mount -t tmpfs -o size=64m docker /dev/shm") == 0
        use_everything()
        with pl.Fabric() as fabric:
            queue = fabric.queues.create_queue("cpu:0", "cpu:1")
            if not os.fork():
                queue.put(np.broadcast_to(np.arange(1000), (25_000, 1000))), queue.close()
                os._exit(0)
            received = queue.get(timeout=60)
            print(received.nbytes, (received == np.arange(1000)).all(), os.listdir("/dev/shm"))
            print(refusal(queue.put, np.broadcast_to(np.ones(1), 1 << 42)))
    """
    sent, error = run(code, *own_mounts)
    assert sent == "200000000 True []"
    assert error.startswith(f"OutOfMemoryError: no room in a queue for {8 << 42} bytes")


def test_a_full_disk_fails_only_what_needs_a_file(run, own_mounts, tmp_path):
    code = """
        import contextlib, pathlib
        disk = pathlib.Path(os.environ["TMPDIR"])
        assert os.system(f"mount -t tmpfs -o size=8m small {disk}") == 0
        array = np.ones(MIB, "u1")
        with pl.Fabric() as fabric:
            pool, schedule = fabric.pool("cpu:0"), fabric.scheduler.schedule
            sparse = pool.allocate_memory_mapped(MIB)
            with contextlib.suppress(OSError):
                (disk / "rival").write_bytes(bytes(9 * MIB))
            print(refusal(pool.allocate_memory_mapped, MIB, disk / "new"))
            print(refusal(schedule(array, sparse).result))
            print(refusal(lambda: schedule(array, array.copy(), strategy="memory_mapped")))
            queue = fabric.queues.create_queue("cpu:0", "cpu:1")
            queue.put(fabric.buffers.create(array, "cpu:0"))
            print(queue.get().numpy().sum(), os.listdir(disk))
            (disk / "rival").unlink()
            schedule(array, sparse).result()
        use_everything()
    """
    new, sparse, staged, rest = run(code, *own_mounts, TMPDIR=str(tmp_path))
    assert all(re.match("OutOfMemoryError.* 0 bytes free", each) for each in (new, staged))
    assert re.match("TransferError.*No space left", sparse)
    assert rest == f"{MIB} ['rival']"


def test_one_core_is_enough(run):
    code = """
        use_everything()
        there, back = pl.P2PMessageQueueFactory().create_bidirectional("cpu:0", "cpu:1", capacity=1)
        if not os.fork():
            for message in there:
                back.put(message + 1)
            os._exit(0)
        count = np.zeros(1, int)
        for _ in range(2000):
            there.put(count)
            count = back.get(timeout=60)
        there.shutdown(), os.wait()
        print(pl.device("cpu:0").capabilities.copy_engines, *count)
    """
    assert run(code, "taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))) == ["1 2000"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be two other users")
def test_an_ordinary_user_has_everything_and_another_cannot_attach(run):
    code = """
        import multiprocessing.connection
        use_everything()  # which imports all: other users may be unable to read this checkout
        name = f"private-{os.getpid()}"
        owners_end, guests_end = multiprocessing.Pipe()

        def own(fabric):
            use_everything()
            queue = fabric.queues.create_queue("cpu:0", "cpu:1", name=name)
            buffer = fabric.buffers.create(np.ones(1), "cpu:0")
            publisher = fabric.coherence.publish([buffer], name)
            for _ in range(2):
                owners_end.send((pickle.dumps(queue), fabric.share(buffer), publisher.handle))
            owners_end.recv()

        def attach(fabric):
            queue, buffer, publisher = guests_end.recv()
            subscribe = fabric.coherence.subscribe
            ways = pl.open_queue, pickle.loads, fabric.open, subscribe, subscribe
            errors = map(refusal, ways, (name, queue, buffer, name, publisher))
            print(*{str(error).partition(":")[0] for error in errors})

        def start(user, work):
            if pid := os.fork():
                return pid
            os.setgroups([]), os.setgid(user), os.setuid(user)
            with pl.Fabric() as fabric:
                work(fabric)
            sys.stdout.flush(), os._exit(0)

        owner = start(60001, own)
        owners_end.close()
        for user in (60001, 60002):
            assert os.waitpid(start(user, attach), 0)[1] == 0
        guests_end.send(None)
        assert os.waitpid(owner, 0)[1] == 0
    """
    assert run(code) == ["None", "StaleHandleError"]


@pytest.mark.parametrize("dtype", [None, "i8"])
def test_tiny_messages_stay_within_a_cgroups_limit(run, small_cgroup, dtype):
    code = f"""
        queues = pl.Fabric().queues
        queue = queues.create_queue("cpu:0", "cpu:0", backpressure="grow", dtype={dtype!r})
        batch = {"np.arange(1000)" if dtype else "[b'x'] * 1000"}
        print(until_refused(lambda: queue.put_many(batch)))
    """
    assert "the cgroup's limit" in run(code, *small_cgroup)[0]


@pytest.mark.parametrize("message", ["np.ones(100 * MIB, 'u1')", "bytes(100 * MIB)"])
def test_a_get_that_finds_no_memory_leaves_its_message(run, message):
    code = f"""
        import resource
        queue = pl.Queue()
        queue.put(1), queue.get(), queue.put({message}), queue.put("next")
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 50 * MIB, -1))
        print(refusal(queue.get).split(":")[0], queue.qsize())
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        print(len(queue.get_nowait()) // MIB, queue.get_nowait())
    """
    assert run(code) == ["OutOfMemoryError 2", "100 next"]
