"""Random accesses to overlapping replicas see what they would see in one plain array."""

from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from helpers import LIMIT, pattern, same, strided
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    precondition,
    rule,
    run_state_machine_as_test,
)

import peerlane as pl

SIZE, DTYPE = 48, np.dtype("u2")
LAYOUTS = {
    "plain": lambda buffer: buffer[: len(buffer) // 2],
    "every other": lambda buffer: buffer[::2],
    "backward": lambda buffer: buffer[::-2],
    "transposed": lambda buffer: pl.wrap(strided(buffer.reshape(-1, 4), lambda a: a[:, :2].T)),
}


@dataclass(eq=False)
class Tracked:
    buffer: pl.P2PBuffer
    start: int
    stale: np.ndarray
    """The elements that it may lack. With eager copies or prefetching, it lacks fewer."""

    def contents(self):
        return self.buffer.numpy().reshape(-1)


class Replicas(RuleBasedStateMachine):
    def __init__(self, devices):
        super().__init__()
        self.fabric, self.devices, self.seed = pl.Fabric(devices), devices, 0
        self.coherence, self.scheduler = self.fabric.coherence, self.fabric.scheduler
        self.model = self.fresh(SIZE)
        original = self.fabric.buffers.create(self.model, devices[0])
        self.coherence.track(original)
        self.copies = [Tracked(original, 0, np.zeros(SIZE, bool))]

    def teardown(self):
        try:
            self.synchronize()
        finally:
            self.copies.clear()
            self.fabric.close()

    def fresh(self, shape):
        self.seed += 1
        return pattern(shape, DTYPE, self.seed)

    def pick(self, data):
        """A copy, a range of it, and that range in the model."""
        copy = self.copies[data.draw(st.integers(0, len(self.copies) - 1))]
        offset = data.draw(st.integers(0, copy.buffer.size - 1))
        count = data.draw(st.integers(1, copy.buffer.size - offset))
        return copy, offset, count, slice(copy.start + offset, copy.start + offset + count)

    def wrote(self, writer, where, values):
        self.model[where] = values
        for copy in self.copies:
            copy.stale[where] = copy is not writer

    @precondition(lambda self: len(self.copies) < 6)
    @rule(data=st.data(), sync=st.sampled_from(["lazy", "lazy", "eager", "write_through"]))
    def replicate(self, data, sync):
        source, offset, count, where = self.pick(data)
        layout = data.draw(st.sampled_from(list(LAYOUTS)[: 3 if count % 2 else 4]))
        device = self.devices[data.draw(st.integers(0, len(self.devices) - 1))]
        buffer = LAYOUTS[layout](self.fabric.buffers.create(self.fresh(2 * count), device))
        self.coherence.track(buffer, source.buffer, offset, count, sync=sync)
        self.copies.append(Tracked(buffer, where.start, np.ones(SIZE, bool)))

    @precondition(lambda self: len(self.copies) > 1)
    @rule(data=st.data(), closes=st.booleans())
    def leave(self, data, closes):
        gone = self.copies.pop(data.draw(st.integers(0, len(self.copies) - 1)))
        if closes:
            gone.buffer.close()
        del gone
        assert self.coherence.statistics().tracked == len(self.copies)

    @rule(data=st.data())
    def record_a_read(self, data):
        copy, offset, count, where = self.pick(data)
        before = self.coherence.statistics()
        self.coherence.record_access(copy.buffer, "read", offset, count, timeout=LIMIT)
        after = self.coherence.statistics()
        assert same(copy.contents()[offset : offset + count], self.model[where])
        assert after.bytes_moved - before.bytes_moved <= copy.stale[where].sum() * DTYPE.itemsize
        assert after.synchronizations - before.synchronizations <= 1
        copy.stale[where] = False

    @rule(data=st.data())
    def read(self, data):
        copy, offset, count, where = self.pick(data)
        with self.coherence.read(copy.buffer, offset, count, timeout=LIMIT) as part:
            assert same(part, self.model[where])

    @rule(data=st.data(), announced=st.booleans())
    def write(self, data, announced):
        copy, offset, count, where = self.pick(data)
        values = self.fresh(count)
        if announced:
            with self.coherence.write(copy.buffer, offset, count, timeout=LIMIT) as part:
                assert same(part, self.model[where])
                self.scheduler.schedule(values, part).result(LIMIT)
        else:
            self.coherence.record_access(copy.buffer, "read", offset, count, timeout=LIMIT)
            if copy.buffer.device.capabilities.host_accessible:
                copy.buffer.numpy().flat[offset : offset + count] = values
            else:
                self.scheduler.schedule(values, copy.buffer, 0, offset).result(LIMIT)
            self.coherence.record_access(copy.buffer, "write", offset, count)
        self.wrote(copy, where, values)

    @rule(data=st.data())
    def transfer_between_copies(self, data):
        source, source_offset, most, taken = self.pick(data)
        target, target_offset, count, placed = self.pick(data)
        count = min(count, most)
        self.scheduler.schedule(source.buffer, target.buffer, source_offset, target_offset, count)
        values = self.model[taken][:count].copy()
        self.wrote(target, slice(placed.start, placed.start + count), values)

    @rule(data=st.data())
    def transfer_blocks_in(self, data):
        copy, *_ = self.pick(data)
        positions = np.arange(copy.buffer.size).reshape(copy.buffer.shape) + copy.start
        axis = data.draw(st.integers(0, positions.ndim - 1))
        blocks = data.draw(st.lists(st.integers(0, positions.shape[axis] - 1), unique=True))
        where = positions.take(np.array(blocks, int), axis)
        values = self.fresh(where.shape)
        self.scheduler.schedule_blocks(values, copy.buffer, range(len(blocks)), blocks, axis=axis)
        self.wrote(copy, where, values)

    @rule(data=st.data())
    def transfer_bytes_out(self, data):
        """Through a view of another type, where the copy has one."""
        copy, offset, count, where = self.pick(data)
        made = self.fabric.buffers.create_slice(copy.buffer, self.devices[-1], offset, count)
        assert same(made, self.model[where])
        if copy.buffer.ndim == 1:
            low_bytes = copy.buffer[offset : offset + 1].view("u1")[:1]
            made = self.fabric.buffers.create(low_bytes, self.devices[0])
            assert same(made, self.model[where].view("u1")[:1])

    @rule(data=st.data(), cancelled=st.lists(st.booleans(), min_size=1, max_size=4))
    def hold_back_writes_and_cancel_some(self, data, cancelled):
        gate, writes = Future(), []
        for _ in cancelled:
            copy, offset, count, where = self.pick(data)
            values = self.fresh(count)
            transfer = self.scheduler.schedule(values, copy.buffer, 0, offset, after=gate)
            writes.append((transfer, where, values))
            if data.draw(st.booleans()):
                self.coherence.prefetch(copy.buffer)
        for (transfer, where, values), cancels in zip(writes, cancelled, strict=True):
            if not (cancels and transfer.cancel()):
                self.model[where] = values
        gate.set_result(None)
        for device in self.devices:
            self.scheduler.wait_for_device(device, LIMIT)
        for copy in self.copies:
            copy.stale[:] = True

    @rule()
    def synchronize(self):
        self.coherence.synchronize(self.copies[0].buffer, timeout=LIMIT)
        for copy in self.copies:
            assert same(copy.contents(), self.model[copy.start :][: copy.buffer.size])
            copy.stale[:] = False
        counts = self.coherence.statistics()
        assert (counts.incoherent, counts.conflicts) == (0, 0)


def test_replicas_behave_as_one_array(device):
    neighbour = next(each for each in pl.devices() if each.kind == device.kind)
    devices = list(dict.fromkeys([device, neighbour, pl.device("cpu:2")]))
    search = settings(max_examples=max(5, settings.default.max_examples // 3))
    run_state_machine_as_test(lambda: Replicas(devices), settings=search)
