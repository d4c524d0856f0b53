"""Cancellation, failed verification, and what they do to other transfers."""

import concurrent.futures
import logging.handlers
import queue
import threading

import numpy as np
import pytest
from helpers import LIMIT, MIB, leaky_array, pattern, same, wait_until

import peerlane as pl

SLOWLY = pl.TransferStrategy(chunk_size=1)


def cancel_half_way(transfer):
    wait_until(lambda: transfer.progress > 0)
    assert transfer.cancel()


def zeros(size=8):
    return np.zeros(size, np.uint8)


def ones(size=8):
    return np.ones(size, np.uint8)


def test_a_transfer_cancelled_in_time_leaves_its_target_alone(fabric, scheduler, device, gate):
    target = fabric.buffers.create(zeros(), device)
    transfer = scheduler.schedule(ones(), target, after=gate)
    assert (transfer.cancel(), transfer.cancel()) == (True, True)
    assert (transfer.done(), transfer.cancelled(), transfer.progress) == (True, True, 0)
    assert not target.wait(0).numpy().any()
    with pytest.raises(concurrent.futures.CancelledError):
        transfer.result()


def test_a_finished_transfer_cannot_be_cancelled(scheduler):
    transfer = scheduler.schedule(ones(), zeros())
    assert not transfer.cancel()
    assert transfer.exception() is None


@pytest.mark.parametrize("kind", ["auto", "host_staged"])
def test_no_byte_lands_after_cancel_returns(fabric, scheduler, ends, kind):
    source, target = ends[0].create(ones(32 * MIB)), ends[1].create(zeros(32 * MIB))
    before, pool = scheduler.statistics().bytes, fabric.pool(target.device)
    transfer = scheduler.schedule(source, target, strategy=pl.TransferStrategy(kind, chunk_size=1))
    cancel_half_way(transfer)
    landed = scheduler.statistics().bytes - before
    assert transfer.exception() is not None
    assert np.count_nonzero(target.numpy()) == landed == transfer.progress * source.size
    source.close(), target.close()
    assert pool.statistics().active_buffers == 0


def test_a_reused_block_has_forgotten_its_failure(pool, scheduler):
    target = pool.allocate(64 * MIB)
    cancel_half_way(scheduler.schedule(ones(target.size), target, strategy=SLOWLY))
    target.close()
    assert pool.allocate(64 * MIB).numpy()[0] == 1


def test_half_written_bytes_are_not_shown_unwarned(pool, scheduler):
    source, target = np.broadcast_to(np.uint8(1), 64 * MIB), pool.allocate(64 * MIB)
    transfer = scheduler.schedule(source, target, strategy=pl.TransferStrategy(chunk_size=1))
    wait_until(lambda: transfer.progress > 0)
    transfer.cancel()
    for look in (
        target.numpy,
        lambda: np.asarray(target),
        scheduler.schedule(target[:8], zeros()).result,
    ):
        with pytest.raises(pl.TransferError, match="cancelled"):
            look()
    scheduler.schedule(zeros(), target)
    assert not target[:8].numpy().any()
    with pytest.raises(pl.TransferError):
        target[:9].numpy()
    assert transfer.exception() is not None
    assert target.numpy().size == source.size


def test_a_created_buffer_is_unreadable_until_something_fills_it(fabric, scheduler, device, gate):
    source = fabric.buffers.create_empty("cpu:0", 8)
    scheduler.schedule(ones(), source, after=gate)
    copy = fabric.buffers.create(source, device)
    assert copy.transfer.cancel()
    assert copy.transfer.exception() is not None
    second_try = scheduler.schedule(ones(), copy, after=gate)
    assert second_try.cancel()
    assert second_try.exception() is not None
    with pytest.raises(pl.TransferError, match="not completely written"):
        copy.numpy()
    scheduler.schedule(ones(), copy)
    assert copy.numpy().all()


def test_a_cancellation_fails_just_those_that_needed_its_bytes(scheduler, gate):
    source, middle, end, beyond = ones(), zeros(), zeros(), zeros()
    first = scheduler.schedule(source, middle, after=gate)
    failing = [
        scheduler.schedule(middle, end),
        scheduler.schedule(end, beyond),
        scheduler.schedule(ones(), zeros(), after=first),
    ]
    rewritten = zeros()
    unharmed = [
        scheduler.schedule(zeros(), source),
        scheduler.schedule(pattern(8)[:4], middle),
        scheduler.schedule(pattern(8)[4:], middle, 0, 4),
        scheduler.schedule(middle, rewritten),
    ]
    first.cancel()
    failing.append(scheduler.schedule(ones(), zeros(), after=first))
    for transfer in failing:
        with pytest.raises(pl.TransferError, match="needed a transfer that was cancelled"):
            transfer.result(LIMIT)
        assert not transfer.cancelled()
    assert [transfer.exception(LIMIT) for transfer in unharmed] == [None] * 4
    assert same(rewritten, pattern(8))
    counts = scheduler.statistics()
    assert (counts.transfers, counts.failed, counts.cancelled, counts.queued) == (4, 4, 1, 0)


def test_cancelling_the_middle_of_a_chain_keeps_the_rest_in_order(scheduler, gate):
    target, seen = zeros(), zeros()
    scheduler.schedule(ones(), target, after=gate)
    assert scheduler.schedule(pattern(8), target).cancel()
    read = scheduler.schedule(target, seen)
    assert not read.done()
    gate.set_result(None)
    read.result(LIMIT)
    assert seen.all()


def test_a_failure_is_not_hidden_by_a_cancelled_overwrite(pool, scheduler, gate):
    target = pool.allocate(8)
    scheduler.schedule(ones(), target, after=gate)
    scheduler.schedule(ones(), target).cancel()
    read = scheduler.schedule(target, zeros())
    gate.set_exception(RuntimeError())
    with pytest.raises(pl.TransferError):
        read.result(LIMIT)


@pytest.mark.parametrize("end", [lambda f: f.cancel(), lambda f: f.set_exception(OSError())])
def test_a_future_that_does_not_succeed_fails_its_transfers(scheduler, gate, end):
    target = zeros()
    transfer = scheduler.schedule(ones(), target, after=gate)
    end(gate)
    with pytest.raises(pl.TransferError, match="needed a future"):
        transfer.result(LIMIT)
    assert not target.any()


@pytest.mark.parametrize("kind", ["direct", "host_staged", "streaming", "memory_mapped"])
def test_verify_catches_bytes_that_do_not_stay(kind, gate):
    records, logger = queue.Queue(), logging.Logger("own")
    logger.addHandler(logging.handlers.QueueHandler(records))
    logger.setLevel(logging.ERROR)
    target = leaky_array()
    source = zeros(target.size)
    source[5] = 1
    with pl.P2PTransferScheduler(logger=logger) as scheduler:
        scheduler.schedule(source, target, strategy=kind).result(LIMIT)
        checked = pl.TransferStrategy(kind, verify=True)
        transfer = scheduler.schedule(source, target, strategy=checked, after=gate)
        reader = scheduler.schedule(target, zeros(target.size))
        gate.set_result(None)
        for failed in (transfer, reader):
            with pytest.raises(pl.TransferError, match=f"at byte (5|{target.size // 2 + 5}):"):
                failed.result(LIMIT)
    assert "verification" in records.get(timeout=LIMIT).getMessage()


def test_callbacks_run_once_whatever_the_outcome(scheduler, gate, caplog):
    ended = queue.Queue()
    transfers = [scheduler.schedule(ones(), zeros(), after=gate) for _ in range(2)]
    for transfer in transfers:
        transfer.add_done_callback(lambda _: 1 / 0)
        transfer.add_done_callback(ended.put)
    transfers[0].cancel()
    gate.set_result(None)
    assert [ended.get(timeout=LIMIT) for _ in transfers] == transfers
    transfers[1].add_done_callback(ended.put)
    assert ended.get_nowait() is transfers[1]
    assert ended.empty()
    assert caplog.text.count("ZeroDivisionError") == 2


def test_a_callback_may_schedule_wait_and_close(gate):
    fabric, copies = pl.Fabric(), queue.Queue()

    def go_on(_):
        copy = fabric.buffers.create(pattern(4 * MIB), "cpu:1")
        fabric.close()
        copies.put(copy)

    fabric.scheduler.schedule(ones(), zeros(), after=gate).add_done_callback(go_on)
    gate.set_result(None)
    assert same(copies.get(timeout=LIMIT), pattern(4 * MIB))


def test_a_foreign_target_does_not_unguard_a_pools_buffer(pool, scheduler):
    buffer, array = pool.allocate(64 * MIB), zeros(64 * MIB)
    cancel_half_way(scheduler.broadcast(zeros(64 * MIB), [buffer, array], strategy=SLOWLY))
    with pytest.raises(pl.TransferError):
        buffer.numpy()
    assert pl.wrap(array).wait(0).size == array.size


def test_a_strided_view_can_be_written_again(pool, scheduler):
    source, target = ones(32 * MIB), pool.allocate(64 * MIB).reshape(-1, 512)[::2]
    cancel_half_way(scheduler.schedule(source, target, strategy=SLOWLY))
    scheduler.schedule(source, target)
    assert target.numpy().all()


def test_writing_between_failed_bytes_does_not_hide_them(pool, scheduler, gate):
    target = pool.allocate(10_000)
    scheduler.schedule(ones(5000), target[1::2], after=gate)
    for _ in range(2):
        scheduler.schedule(ones(5000), target[::2])
    read = scheduler.schedule(target[1:2], zeros())
    gate.cancel()
    with pytest.raises(pl.TransferError):
        read.result(LIMIT)


def test_closing_does_not_hang_on_a_callback_that_waits_for_it(fabric, gate):
    closed = threading.Event()
    transfer = fabric.scheduler.schedule(ones(), zeros(), after=gate)
    outcomes = queue.Queue()
    transfer.add_done_callback(lambda _: outcomes.put(closed.wait(LIMIT)))
    fabric.close()
    closed.set()
    assert outcomes.get(timeout=LIMIT)
