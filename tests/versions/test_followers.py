"""Versions between processes, and what the end of one does."""

import textwrap

import pytest

SETUP = """
import multiprocessing, time
LIMIT = 30
fork = multiprocessing.get_context("fork")
def start(work, *arguments):
    process = fork.Process(target=work, args=arguments)
    process.start()
    return process
def weights(value):
    return [np.full((size, 64), value, "i4") for size in (1, 9000, 40)]
def whole(subscriber):
    return all((array[:2] == subscriber.version).all() for array in subscriber.arrays)
def train(ready, delta, hinted, steps=10**9):
    live = weights(1)
    publisher = pl.Fabric().coherence.publish(live, f"{os.getppid()} weights", delta=delta)
    ready.put(publisher.handle)
    while publisher.version < steps:
        for array in live:
            array[: 2 if hinted else None] += 1
        publisher.update({n: slice(2) for n in range(3)} if hinted else None)
coherence, ready = pl.Fabric().coherence, pl.Queue()
"""


@pytest.fixture
def run(run_program):
    return lambda code: run_program(SETUP + textwrap.dedent(code)).split("\n")


def test_a_publisher_that_is_killed_at_any_point_leaves_a_whole_version(run):
    code = """
        for round in range(12):
            trainer = start(train, ready, bool(round % 2), round % 4 > 1)
            handle = ready.get(timeout=LIMIT)
            late = coherence.subscribe(f"{os.getpid()} weights", weights(0))
            followers = [coherence.subscribe(handle, weights(0)), coherence.subscribe(handle)]
            for _ in range(3 * round):
                assert all(each.pull(LIMIT) and whole(each) for each in followers)
            trainer.kill()
            for each in (*followers, late):
                try:
                    while True:
                        each.pull(LIMIT)
                except pl.PeerLostError:
                    assert whole(each) and each.version == each.latest_version
                    assert round % 4 > 1 or (each.arrays[1] == each.version).all()
            trainer.join(LIMIT)
        print("whole")
    """
    assert run(code) == ["whole"]


def test_subscribers_that_stall_or_die_hold_up_nothing_and_leak_nothing(run):
    code = """
        live = weights(1)
        publisher = coherence.publish(live)
        def follow():
            subscriber = pl.Fabric().coherence.subscribe(publisher.handle)
            ready.put(subscriber.pull(LIMIT))
            os.kill(os.getpid(), signal.SIGSTOP)
        def held_after_updates():
            for _ in range(3):
                publisher.update()
            return publisher.statistics().snapshots
        follower = start(follow)
        ready.get(timeout=LIMIT)
        os.waitpid(follower.pid, os.WUNTRACED)
        print(held_after_updates())
        follower.kill(), follower.join(LIMIT)
        print(held_after_updates())
    """
    assert run(code) == ["3", "2"]


def test_a_stopped_trainer_is_awaited_no_longer_than_wait(run):
    code = """
        trainer = start(train, ready, False, False)
        ready.get(timeout=LIMIT)
        os.kill(trainer.pid, signal.SIGSTOP), os.waitpid(trainer.pid, os.WUNTRACED)
        try:
            coherence.subscribe(f"{os.getpid()} weights", wait=0.1)
        except pl.PeerLostError as error:
            print("within 1 s" in str(error))
        finally:
            trainer.kill()
    """
    assert run(code) == ["True"]


def test_a_killed_rank_is_named_even_when_others_have_closed_since(run):
    code = """
        name = f"{os.getpid()} ranks"
        def rank(number):
            return pl.publish(weights(1), name, rank=number, ranks=3)
        def serve():
            with rank(2):
                signal.pause()
        last = start(serve)
        first, second = rank(0), rank(1)
        second.wait(timeout=LIMIT)
        last.kill(), last.join(LIMIT), first.close()
        try:
            second.update()
        except pl.PeerLostError as error:
            print(str(error)[:6])
    """
    assert run(code) == ["rank 2"]


def test_a_publisher_that_exits_is_no_death(run):
    code = """
        go = fork.Event()
        def serve():
            global publisher
            publisher = pl.Fabric().coherence.publish(weights(1))
            ready.put(publisher.handle)
            go.wait(LIMIT)
        trainer = start(serve)
        subscriber = coherence.subscribe(ready.get(timeout=LIMIT))
        go.set(), trainer.join(LIMIT)
        print(subscriber.pull(0), whole(subscriber))
        try:
            subscriber.pull(LIMIT)
        except pl.ShutDown:
            print("shut down")
    """
    assert run(code) == ["1 True", "shut down"]


def test_a_forked_child_can_follow_but_not_publish(run):
    code = """
        publisher = coherence.publish(weights(1))
        subscriber = coherence.subscribe(publisher.handle, weights(0))
        def child():
            print(subscriber.pull(LIMIT), whole(subscriber))
            try:
                publisher.update()
            except ValueError as error:
                print("belongs to" in str(error))
            coherence.close()
        start(child).join(LIMIT)
        print(publisher.update(), subscriber.pull(LIMIT))
    """
    assert run(code) == ["1 True", "True", "2 2"]


def test_ctrl_c_and_closing_end_a_wait(run):
    code = """
        publisher = coherence.publish(weights(1))
        subscriber = coherence.subscribe(publisher.handle)
        subscriber.pull(LIMIT)
        for end in (lambda: os.kill(os.getpid(), signal.SIGINT), subscriber.close):
            try:
                threading.Timer(0.05, end).start()
                subscriber.pull(LIMIT)
            except (KeyboardInterrupt, pl.ClosedError) as error:
                print(type(error).__name__, subscriber.version)
    """
    assert run(code) == ["KeyboardInterrupt 1", "ClosedError 1"]


def test_a_forked_child_never_pulls_into_its_parents_memory(run):
    code = """
        live, fabric = np.ones(9), pl.Fabric()
        publisher = coherence.publish(live)
        own = coherence.subscribe(publisher.handle, device="cpu:1")
        private = coherence.subscribe(publisher.handle, np.zeros(9))
        pooled = coherence.subscribe(publisher.handle, fabric.buffers.create(live, "cpu:1").numpy())
        own.pull(), private.pull(), pooled.pull()
        live += 1
        publisher.update()
        def child():
            print(own.version, own.pull(LIMIT), own.arrays[0], private.pull(), private.arrays[0])
            try:
                pooled.pull(LIMIT)
            except ValueError as error:
                print("subscribe anew" in str(error))
        start(child).join(LIMIT)
        print(own.arrays[0], private.arrays[0], pooled.arrays[0])
    """
    assert run(code) == ["0 2 2.0 2 2.0", "True", "1.0 1.0 1.0"]


def test_an_exit_handler_can_wait_for_a_follower_to_end(run_program):
    code = """
        import atexit, subprocess
        fabric, name = pl.Fabric(), f"ending-{os.getpid()}"
        atexit.register(lambda: print(follower.wait(30)))
        publisher = fabric.coherence.publish([np.zeros(4)], name)
        follow = (
            f"import peerlane as pl; s = pl.Fabric().coherence.subscribe({name!r})\\n"
            "s.pull(); print()\\ntry: s.pull()\\nexcept pl.ShutDown: pass"
        )
        follower = subprocess.Popen([sys.executable, "-uc", follow], stdout=subprocess.PIPE)
        follower.stdout.readline()
    """
    assert run_program(code) == "0"
