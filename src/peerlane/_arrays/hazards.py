"""Waits on the native hazard tracker, which knows every pending read and write by address."""

import errno
import os

from peerlane import _native
from peerlane._arguments import size_text
from peerlane._devices.cuda import driver
from peerlane._errors import TransferCancelledError, TransferError, TransferLostError, os_error
from peerlane._native import Cause, Job, View
from peerlane._runtime.jobs import until, until_done
from peerlane._runtime.waiting import Steps, block

_ERRORS = {Cause.CANCELLED: TransferCancelledError, Cause.LOST: TransferLostError}


def until_unclaimed(view: View, *, readers: bool = True) -> Steps[None]:
    """Waits for the transfers, scheduled so far, that write these bytes, and their `readers`."""
    for job, writes in _native.blockers(view):
        if writes or readers:
            yield from _until_finished_with(view, job, writes)
    _native.reap()


def finish_transfers(device: str | None = None) -> None:
    """Blocks for each transfer that waits for no future, and so is sure to end."""
    block(until_done(_native.pending(device=device, gated=False)))
    _native.reap()


def _until_finished_with(view: View, job: Job, writes: bool) -> Steps[None]:
    yield from until(job, lambda: job.retired or (writes and job.has_landed(view)))
    if writes and job.poisoned and not job.has_landed(view):
        error = explain(job)
        raise type(error)(f"the buffer is not completely written, so write it again: {error}")


def explain(job: Job) -> TransferError:
    """The error of a job that has not succeeded."""
    assert job.failure is not None
    cause, error_number, offset, upstream = job.failure
    what = _what_happened(cause, error_number, offset)
    subject = f"the transfer of {size_text(job.nbytes)}"
    if upstream:
        needed = "a future" if cause == Cause.REFUSED else "a transfer"
        kind = TransferLostError if cause == Cause.LOST else TransferError
        return kind(f"{subject} did not run, because it needed {needed} that {what}")
    kind = _ERRORS.get(cause, TransferError)
    return kind(f"{subject}, {job.moved / (job.size or 1):.0%} complete, {what}")


def _what_happened(cause: Cause, error_number: int, offset: int) -> str:
    match cause:
        case Cause.CANCELLED:
            return "was cancelled"
        case Cause.REFUSED:
            return "was cancelled or raised"
        case Cause.MISMATCH:
            return (
                f"failed verification at byte {offset}: the target differs from the source. Other "
                "code must leave both alone until the transfer is done; if it has, and they are on "
                "two GPUs, set PEERLANE_P2P=0"
            )
        case Cause.IO if error_number == errno.ENOMEM:
            return f"failed: {os_error(error_number)}"
        case Cause.IO:
            truncated = "; the file has been truncated" * (error_number == errno.ENODATA)
            return f"could not use its mapped file: {os.strerror(error_number)}{truncated}"
        case Cause.DRIVER:
            return f"failed with {driver.describe(error_number)}"
        case Cause.LOST:
            return (
                "lost its other host, which has ended or was silent for network_timeout; when it "
                "is back, open the handle again"
            )
        case Cause.FORKED:
            return "was pending when this process was forked, and belongs to the parent"
