"""A queue that is staged through the host pins its memory, and keeps both GPUs busy."""

import textwrap

import pytest

PROGRAM = """
def main(fabric):
    channel = fabric.queues.create_queue("cuda:0", "cuda:1", mode="host_staged")
    def message(seed, nbytes=4 * MIB):
        return fabric.buffers.create(pattern(nbytes, seed=seed), "cuda:0").wait()
    def staged_by_processor():
        links = fabric.scheduler.statistics().links
        return sum(link.bytes for link in links if link.source.kind == link.target.kind == "cpu")
    def passes(seed):
        sent, before = message(seed), staged_by_processor()
        channel.put(sent)
        assert same(channel.get(), pattern(4 * MIB, seed=seed))
        return (staged_by_processor() - before) // sent.nbytes
{}
with pl.Fabric() as fabric:
    main(fabric)
"""


@pytest.fixture
def run(simulate):
    def run(code, **environment):
        body = textwrap.indent(textwrap.dedent(code), "    ")
        return simulate(PROGRAM.format(body), PEERLANE_THREADS="1", **environment)

    return run


def test_a_block_is_pinned_from_its_second_use_until_it_is_given_back(run):
    code = """
        print(*map(passes, range(3)))
        pinned = stand_in.pinned_bytes()
        if not os.fork():  # another process, which has no pinned memory to let go of
            os._exit(channel.cleanup() < 4 * MIB)
        print(os.wait()[1], *map(passes, range(3, 6)))
        channel.cleanup()
        wait_until(lambda: stand_in.pinned_bytes() == pinned - 4 * MIB)
    """
    assert run(code) == ["1 0 0", "0 1 0 0"]


def test_half_of_the_cap_on_pinned_memory_is_left_to_pools(run):
    code = "print(*map(passes, range(3)))"
    assert run(code, PEERLANE_PINNED_LIMIT=str(40 << 20)) == ["2 2 2"]


def test_one_message_is_uploaded_while_the_next_is_downloaded(run):
    code = """
        messages = [message(seed) for seed in range(2)]
        for _ in range(2):
            channel.put_many(messages)
            [channel.get().wait() for _ in messages]
        channel.put(messages[0])
        stand_in.pause()
        first = channel.get()
        sender = threading.Thread(target=channel.put, args=[messages[1]])
        sender.start()
        wait_until(lambda: stand_in.queued_bytes() == 8 * MIB)
        stand_in.resume()
        print(same(first, messages[0]), same(channel.get(timeout=LIMIT), messages[1]))
        sender.join(LIMIT)
    """
    assert run(code) == ["True True"]


def test_a_streams_pieces_are_pinned_until_it_ends(run):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        sent = message(0, 48 * MIB)
        channel.put(sent[:8]), channel.get().wait()  # which makes the staging memory
        before, pinned = staged_by_processor(), stand_in.pinned_bytes()
        with ThreadPoolExecutor() as threads:
            receiving = threads.submit(dict, channel.get_stream(LIMIT))
            channel.put_stream({"a": sent}, 4 * MIB, timeout=LIMIT)
            arrived = receiving.result(LIMIT)["a"]
        print(same(arrived, sent), staged_by_processor() - before < sent.nbytes / 2)
        wait_until(lambda: stand_in.pinned_bytes() == pinned)
    """
    assert run(code) == ["True True"]
