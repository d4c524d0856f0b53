"""What Peerlane asks of the driver, and what it spares it."""

import textwrap

import pytest

WARM = """
fabric = pl.Fabric()
create, schedule = fabric.buffers.create, fabric.scheduler.schedule
def main():
    there = create(pattern(64 * MIB), "cuda:0")
    pinned = create(there, "cpu:0", pinned=True).wait()
{}
with fabric:
    main()
"""


@pytest.fixture
def when_warm(simulate):
    def run(code, *options, **environment):
        body = textwrap.indent(textwrap.dedent(code), "    ")
        return simulate(WARM.format(body), *options, **environment)

    return run


def test_a_warm_pool_makes_no_call(when_warm):
    code = """
        there.close(), pinned.close()
        before = stand_in.calls()
        for size in (1, MIB, 64 * MIB):
            fabric.pool("cuda:0").allocate(size)
        fabric.pool("cpu:0").allocate(64 * MIB, pinned=True)
        print(stand_in.calls() - before)
    """
    assert when_warm(code) == ["0"]


def test_pageable_memory_and_files_pass_through_bounded_pinned_staging(when_warm):
    code = """
        file = fabric.pool("cpu:0").allocate_memory_mapped(64 * MIB)
        for host in (np.empty(64 * MIB, "u1"), file):
            for _ in range(3):
                schedule(there, host), schedule(host, there).result(LIMIT)
        print(stand_in.pageable_copies(), (stand_in.pinned_bytes() - pinned.nbytes) // MIB)
        print(stand_in.calls("cuCtxSynchronize"), same(there, pinned))
    """
    assert when_warm(code, PEERLANE_THREADS="2") == ["0 32", "0 True"]


def test_each_direction_has_a_few_chunks_in_flight_and_cancel_waits_for_those(when_warm):
    code = """
        up, landing = create(there, "cuda:0").wait(), create(pinned, "cpu:0", pinned=True).wait()
        in_bulk = pl.TransferStrategy(chunk_size=4 * MIB)
        stand_in.pause()
        bulk = [schedule(pinned, up, strategy=in_bulk), schedule(there, landing, strategy=in_bulk)]
        wait_until(lambda: stand_in.queued_bytes() == 16 * MIB)
        cancel = threading.Thread(target=bulk[1].cancel)
        cancel.start()
        cancel.join(0.05)
        print(cancel.is_alive(), stand_in.queued_bytes() // MIB)
        stand_in.resume()
        cancel.join(LIMIT)
        print(bulk[1].progress * 64)
    """
    assert when_warm(code) == ["True 16", "8.0"]


@pytest.mark.parametrize(
    ("version", "calls"), [(12000, "0 500"), (12080, "1 0"), (13000, "1 0")], ids=str
)
def test_neighbouring_blocks_merge_and_the_rest_go_as_a_batch(when_warm, version, calls):
    code = """
        source, target = pinned.reshape(-1, KIB), there.reshape(-1, KIB)
        taken = (np.random.default_rng(0).permutation(500)[:, None] * 3 + [0, 1]).ravel()
        names = "cuMemcpyBatchAsync", "cuMemcpyAsync"
        before = list(map(stand_in.calls, names))
        fabric.scheduler.schedule_blocks(source, target, taken, range(1000)).result(LIMIT)
        print(*np.subtract(list(map(stand_in.calls, names)), before))
        print(same(target[:1000], source.numpy()[taken]))
    """
    assert when_warm(code, f"--driver {version}", PEERLANE_KERNELS="0") == [calls, "True"]


def test_a_transfer_behind_a_stream_needs_no_gil(when_warm):
    code = """
        import time
        tools = Toolbox(there.device)
        stream, target = tools.stream(), np.zeros(64 * MIB, "u1")
        ones = tools.array(np.ones(8, "u1"), stream)
        schedule(ones, there), schedule(there, target).result()  # new links wait for the GPU
        stream.hold()
        target[:8] = 0
        schedule(ones, there)
        last = schedule(there, target)
        sys.setswitchinterval(1000)
        stream.release()
        deadline = time.monotonic() + LIMIT
        while last.progress < 1 and time.monotonic() < deadline:
            pass
        print(last.progress, target[:8].all())
        tools.close()
    """
    assert when_warm(code) == ["1.0 True"]


def test_the_progress_thread_sleeps_through_a_long_copy(when_warm):
    code = """
        target = fabric.pool("cuda:0").allocate(64 * MIB)
        before = stand_in.busy_waits(), stand_in.launches()
        schedule(pinned, target, strategy=pl.TransferStrategy(chunk_size=8 * MIB)).result(LIMIT)
        print(stand_in.busy_waits() - before[0] <= 1, stand_in.launches() - before[1])
    """
    assert when_warm(code) == ["True 8"]  # only the last chunk's end is awaited eagerly


def test_an_urgent_copy_within_a_gpu_gets_a_stream_of_high_priority(when_warm):
    code = """
        target = fabric.pool("cuda:0").allocate(MIB)
        for priority in ("normal", "critical"):
            schedule(there[:MIB], target, priority=priority).result(LIMIT)
            print(stand_in.urgent_copies())
    """
    assert when_warm(code) == ["0", "1"]


def test_a_stream_of_a_green_context_counts_as_one_of_its_gpu(when_warm):
    code = """
        cu("CtxPushCurrent", stand_in.green_context(0))
        handle = int(cu("StreamCreate", NON_BLOCKING))
        cu("CtxPopCurrent")
        tools = Toolbox(there.device)
        stream, place = tools.stream(handle), address(there)
        stream.hold()
        stream.fill(place, 7, MIB)
        transfer = schedule(there, pinned, stream=handle)
        stream.release()
        print(set(pinned[:MIB].numpy().tolist()))
        tools.close(), cu("StreamDestroy", handle)
    """
    assert when_warm(code) == ["{7}"]


def test_order_before_overfills_no_launch_queue(when_warm):
    """A driver call that finds the queue full blocks, past any timeout and Ctrl-C."""
    code = """
        tools = Toolbox(there.device)
        writer, reader = tools.stream(), tools.stream()
        source, target = pinned.reshape(-1, KIB), there.reshape(-1, KIB)
        taken = np.random.default_rng(0).permutation(5000) * 2
        writer.hold()
        move = fabric.scheduler.schedule_blocks
        transfer = move(source, target, taken, range(5000), stream=writer)
        try:
            transfer.order_before(reader, 0.05)
        except TimeoutError:
            print("timed out")
        writer.release()
        transfer.order_before(reader, LIMIT)
        print(same(target[:5000], source.numpy()[taken]))
        tools.close()
    """
    assert when_warm(code, "--driver 12000", PEERLANE_KERNELS="0") == ["timed out", "True"]


def test_chunks_grow_once_a_link_proves_faster_than_its_probe(when_warm):
    code = """
        import itertools, types
        from peerlane._devices import pattern as probe
        from peerlane._transfer import routes
        probe.time = types.SimpleNamespace(perf_counter=itertools.count().__next__)  # a busy GPU
        routes._GPU_CHUNK_SECONDS = 1  # the stand-in is far slower than a GPU
        target = fabric.pool("cuda:0").allocate(64 * MIB)
        first = schedule(there, target)
        first.result(LIMIT)
        print(schedule(there, target).plan.chunk_size > first.plan.chunk_size)
    """
    assert when_warm(code) == ["True"]


@pytest.mark.parametrize("sizes", [(150, 150), (150, 170)], ids=str)
def test_a_full_gpu_takes_back_what_a_waiting_receiver_has_dropped(simulate, sizes):
    code = f"""
        with pl.Fabric() as fabric:
            channel = fabric.queues.create_queue("cuda:1", "cuda:0")
            replies = fabric.queues.create_queue("cpu", "cpu")
            import multiprocessing
            sys.path.insert(0, os.path.join(sys.path[0], "gpu"))
            from test_dropping import consume
            receiver = multiprocessing.get_context("spawn").Process(
                target=consume, args=(channel, replies)
            )
            receiver.start()
            for size in {sizes}:
                channel.put(np.zeros(size * MIB, "u1"))
                print(replies.get(timeout=LIMIT))
            channel.put(None), receiver.join(LIMIT)
    """
    assert simulate(code, STAND_IN_MEMORY=str(256 << 20)) == ["dropped"] * 2
