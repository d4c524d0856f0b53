"""Random transfers that nobody waits for give what NumPy gives, one after another."""

from concurrent.futures import Future
from contextlib import suppress

import numpy as np
from helpers import LIMIT, pattern, same, strided
from hypothesis import given
from hypothesis import strategies as st

import peerlane as pl

ROWS, ARRAYS = 12, 4
VIEWS = {
    "whole": lambda array: array,
    "tail": lambda array: array[5:],
    "every other row": lambda array: array[::2],
    "backward": lambda array: array[::-1],
    "transposed": lambda array: array.T,
    "columns": lambda array: array[:, 1::3],
}
places = st.tuples(st.integers(0, ARRAYS - 1), st.sampled_from(list(VIEWS)))


def strategies(direct):
    kinds = ["auto", "host_staged", "streaming", "memory_mapped", *["direct"] * direct]
    return st.builds(
        pl.TransferStrategy,
        st.sampled_from(kinds),
        chunk_size=st.sampled_from([None, 333, 4096]),
        verify=st.booleans(),
    )


class World:
    """The same arrays twice: in Peerlane's hands, and as plain NumPy."""

    def __init__(self, fabric, device, columns):
        self.scheduler = fabric.scheduler
        self.model = [pattern((ROWS, columns), "u2", seed) for seed in range(ARRAYS)]
        nbytes, pool = self.model[0].nbytes, fabric.pool(device)
        neighbour = fabric.pool(next(each for each in pl.devices() if each.kind == device.kind))
        self.buffers = [
            buffer.view("u2").reshape(ROWS, columns)
            for buffer in (
                pool.allocate(nbytes),
                neighbour.allocate_streaming(nbytes, 100),
                pool.allocate_memory_mapped(nbytes),
                pl.wrap(np.empty(nbytes, np.uint8), pin=device.kind != "cpu"),
            )
        ]
        self.views = {}
        for index, buffer in enumerate(self.buffers):
            self.scheduler.schedule(self.model[index], buffer)
            for name, pick in VIEWS.items():
                by_rows = name not in ("transposed", "columns")
                self.views[index, name] = pick(buffer) if by_rows else strided(buffer, pick)
            buffer.wait(LIMIT)
        self.strategies = strategies(fabric.buffers.connect(device, neighbour.device))

    def look(self, place):
        index, name = place
        return self.views[place], VIEWS[name](self.model[index])

    def contents(self):
        """Through views that know nothing of failures."""
        return [pl.wrap(self.views[index, "transposed"]).numpy().T for index in range(ARRAYS)]

    def copy_range(self, draw, **manner):
        (source, a), (target, b) = self.look(draw(places)), self.look(draw(places))
        count = draw(st.integers(0, min(a.size, b.size)))
        i, j = (draw(st.integers(0, array.size - count)) for array in (a, b))

        def apply():
            b.flat[j : j + count] = a.flat[i : i + count]

        return self.scheduler.schedule(source, target, i, j, count, **manner), apply

    def copy_blocks(self, draw, **manner):
        name = draw(st.sampled_from(list(VIEWS)))
        (source, a), (target, b) = (self.look((draw(places)[0], name)) for _ in range(2))
        axis = draw(st.integers(0, 1))
        blocks = st.integers(0, a.shape[axis] - 1)
        placed = draw(st.lists(blocks, unique=True, max_size=6))
        taken = [draw(blocks) for _ in placed]

        def apply():
            b.swapaxes(0, axis)[placed] = a.swapaxes(0, axis)[taken]

        return self.scheduler.schedule_blocks(
            source, target, taken, placed, axis=axis, **manner
        ), apply

    def broadcast(self, draw, **manner):
        source, a = self.look(draw(places))
        chosen = draw(st.sets(st.integers(0, ARRAYS - 1)))

        def apply():
            sent = a.flatten()
            for index in chosen:
                self.model[index].flat[: sent.size] = sent

        return self.scheduler.broadcast(source, [self.buffers[i] for i in chosen], **manner), apply

    def any_transfer(self, draw, after):
        request = draw(st.sampled_from([self.copy_range, self.copy_blocks, self.broadcast]))
        manners = st.fixed_dictionaries(
            {"priority": st.sampled_from(pl.Priority), "strategy": self.strategies}
        )
        return request(draw, after=after, **draw(st.just({}) | manners))


@given(st.data(), st.sampled_from([4, 700, 30_000]), st.integers(1, 25))
def test_unawaited_transfers_equal_sequential_numpy(fabric, device, data, columns, steps):
    world, gates = World(fabric, device, columns), [Future(), Future()]
    for _ in range(steps):
        _, apply = world.any_transfer(data.draw, data.draw(st.sampled_from([(), (), *gates])))
        apply()
    for gate in reversed(gates):
        gate.set_result(None)
    for index in range(ARRAYS):
        for name in ("tail", "whole"):
            buffer, expected = world.look((index, name))
            assert same(buffer.wait(LIMIT), expected)


@given(st.data(), st.sampled_from([4, 700]), st.integers(1, 20))
def test_only_the_transfers_that_succeed_leave_a_trace(fabric, device, data, columns, steps):
    world, gate, scheduled = World(fabric, device, columns), Future(), []
    for _ in range(steps):
        scheduled.append(world.any_transfer(data.draw, gate))
        if data.draw(st.booleans()):
            data.draw(st.sampled_from(scheduled))[0].cancel()
    gate.set_result(None)
    for transfer, apply in scheduled:
        with suppress(pl.TransferError):
            transfer.result(LIMIT)
            apply()
    assert all(map(same, world.contents(), world.model))
