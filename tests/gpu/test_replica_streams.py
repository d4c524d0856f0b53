"""Replicas of arrays that other code's streams write and read."""

import numpy as np
import pytest
from cuda_helpers import let_others_run
from helpers import LIMIT, MIB, pattern, same

pytestmark = pytest.mark.gpu

ZEROS = np.zeros(MIB, np.uint8)


def in_a_block(coherence, array, replica):
    with coherence.write(array):
        array.fill(7)


def recorded(coherence, array, replica):
    array.fill(7)
    coherence.record_access(array, "write")


def before_tracking(coherence, array, replica):
    coherence.untrack(replica), coherence.untrack(array)
    array.fill(7)
    coherence.track(replica, array)


@pytest.mark.parametrize("write", [in_a_block, recorded, before_tracking])
@pytest.mark.parametrize("reader", ["fetch", "transfer"])
def test_a_write_is_waited_for_after_its_stream_is_current_no_more(
    fabric, gpu, tools, stream, write, reader
):
    coherence, array, idle = fabric.coherence, tools.array(ZEROS, stream), tools.stream()
    replica, target = coherence.replicate(array, gpu), fabric.buffers.create(ZEROS, gpu)
    coherence.synchronize(array)
    stream.hold()
    write(coherence, array, replica)
    array.stream = idle
    if reader == "fetch":
        transfer, target = coherence.prefetch(replica), replica
    else:
        transfer = fabric.scheduler.schedule(array, target)
    let_others_run(fabric, gpu)
    assert not transfer.done()
    stream.release()
    transfer.result(LIMIT)
    assert set(target.numpy()) == {7}


def test_a_fetch_overwrites_nothing_that_a_stream_has_yet_to_read(fabric, gpu, tools, stream):
    coherence, source, seen = fabric.coherence, pattern(MIB), tools.pinned(ZEROS)
    replica, idle = tools.array(ZEROS, stream), tools.stream()
    coherence.track(replica, source)
    with coherence.read(replica):
        stream.hold()
        stream.copy(seen.ctypes.data, replica.address, MIB)
    replica.stream = idle
    with coherence.write(source) as part:
        part.numpy()[:] = 7
    fetch = coherence.prefetch(replica)
    let_others_run(fabric, gpu)
    stream.finish()
    fetch.result(LIMIT)
    assert same(seen, pattern(MIB))
