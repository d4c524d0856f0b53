"""Every policy, with its bounds, behaves as a `deque` does."""

import queue
from collections import deque

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import peerlane as pl

sizes = st.sampled_from([0, 1, 7, 64, 3000, 8192, 20_000])


class AgainstADeque(RuleBasedStateMachine):
    factory = None

    @initialize(
        policy=st.sampled_from(pl.Backpressure),
        capacity=st.sampled_from([1, 3, 40]),
        max_bytes=st.sampled_from([1, 10_000, 1 << 30]),
        readers=st.sampled_from([None, 1, 3]),
        dtype=st.sampled_from([None, None, "V3000"]),
        verify=st.booleans(),
    )
    def make(self, policy, capacity, max_bytes, readers, dtype, verify):
        self.policy, self.capacity, self.max_bytes, self.dtype = policy, capacity, max_bytes, dtype
        options = pl.P2PMessageQueueOptions(
            capacity=capacity, max_bytes=max_bytes, backpressure=policy, dtype=dtype, verify=verify
        )
        if readers is None:
            self.sender = self.factory.create_queue("cpu:0", "cpu:1", options)
            self.readers = [self.sender]
        else:
            self.sender = self.factory.create_broadcast("cpu:0", ["cpu:1"] * readers, options)
            self.readers = [self.sender.reader(number) for number in range(readers)]
        self.models = [deque() for _ in self.readers]
        self.serial = self.sent = self.received = self.dropped = 0
        self.is_shut = False

    def teardown(self):
        for handle in getattr(self, "readers", ()):
            handle.close(), self.sender.close()

    def new_message(self, size):
        self.serial += 1
        size = 3000 if self.dtype else size
        return (self.serial.to_bytes(4, "little") * size)[:size]

    def admit(self, message):
        """What a `put` that does not block should do. False if it should raise `Full`."""

        def fits(model):
            within = sum(map(len, model)) + len(message) <= self.max_bytes
            return not model or (len(model) < self.capacity and within)

        if self.policy == "drop_oldest":
            for model in self.models:
                while not fits(model):
                    model.popleft()
                    self.dropped += 1
        if self.policy != "grow" and not all(map(fits, self.models)):
            self.dropped += self.policy == "drop_new"
            return self.policy == "drop_new"
        for model in self.models:
            model.append(message)
        self.sent += 1
        return True

    @rule(size=sizes)
    def put(self, size):
        message = self.new_message(size)
        sent = np.void(message) if self.dtype else message
        if self.is_shut or not self.admit(message):
            with pytest.raises(pl.ShutDown if self.is_shut else queue.Full):
                self.sender.put_nowait(sent)
        else:
            self.sender.put_nowait(sent)

    @precondition(lambda self: not self.is_shut)
    @rule(batch=st.lists(sizes, max_size=30))
    def put_many(self, batch):
        messages = list(map(self.new_message, batch))
        sent = np.array(messages, self.dtype) if self.dtype else messages
        refused = next((n for n, message in enumerate(messages) if not self.admit(message)), None)
        if refused is None:
            self.sender.put_many(sent, block=False)
        else:
            with pytest.raises(queue.Full) as raised:
                self.sender.put_many(sent, block=False)
            assert raised.value.sent == refused

    @rule(number=st.integers(0, 2), call=st.sampled_from(["get", "peek", 1, 2, 50]))
    def take(self, number, call):
        reader, model = (each[number % len(self.readers)] for each in (self.readers, self.models))

        def take():
            if isinstance(call, int):
                return list(map(bytes, reader.get_many(call, timeout=0)))
            return [bytes(getattr(reader, call)(block=False))]

        if not model:
            with pytest.raises(pl.ShutDown if self.is_shut else queue.Empty):
                take()
        elif call == "peek":
            assert take() == [model[0]]
        else:
            count = min(len(model), 1 if call == "get" else call)
            assert take() == [model.popleft() for _ in range(count)]
            self.received += count

    @rule(number=st.integers(0, 2))
    def clear(self, number):
        reader, model = (each[number % len(self.readers)] for each in (self.readers, self.models))
        assert reader.clear() == len(model)
        self.dropped += len(model)
        model.clear()

    @precondition(lambda self: self.serial > 60)
    @rule(immediate=st.booleans())
    def shutdown(self, immediate):
        self.readers[0].shutdown(immediate)
        self.is_shut = True
        for model in self.models if immediate else ():
            self.dropped += len(model)
            model.clear()

    @invariant()
    def the_counts_agree(self):
        counts, longest = self.sender.statistics(), max(self.models, key=len)
        assert [reader.qsize() for reader in self.readers] == list(map(len, self.models))
        assert (counts.sent, counts.received) == (self.sent, self.received)
        assert (counts.dropped, self.sender.empty()) == (self.dropped, not longest)
        assert len(longest) <= self.sender.capacity
        reached = len(longest) >= self.capacity or sum(map(len, longest)) >= self.max_bytes
        assert self.sender.full() == (reached and self.policy != "grow")


def test_every_policy_behaves_as_a_deque(fabric):
    machine = type("Machine", (AgainstADeque,), {"factory": fabric.queues})
    machine.TestCase.settings = settings(max_examples=2 * settings.default.max_examples)
    machine.TestCase().runTest()


def test_a_queue_that_grows_keeps_a_great_backlog_in_order(make):
    channel = make(capacity=2, max_bytes=10, backpressure="GROW")
    for number in range(100_000):
        channel.put_nowait(b"%d" % number)
        if number % 3 == 0:
            assert channel.get() == b"%d" % (number // 3)
    assert channel.capacity >= channel.qsize() == 66_666
    assert channel.get_many(10**6) == [b"%d" % number for number in range(33_334, 100_000)]


def test_arrays_count_toward_the_bytes_and_dropped_ones_are_freed(make):
    channel = make(max_bytes=3_500_000, backpressure="drop_oldest")
    for value in range(20):
        channel.put(np.full(1_000_000, value, np.uint8))
    assert [array[0] for array in channel.get_many(9)] == [17, 18, 19]
    assert channel.cleanup() < 5_000_000
