"""What the tests' other processes do."""

import os
import pickle
import signal
import threading

import numpy as np
from helpers import LIMIT, MIB

import peerlane as pl


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def send(queue, *messages):
    for message in messages:
        queue.put(message, timeout=LIMIT)


def send_and_die(queue, *messages):
    send(queue, *messages)
    die()


def take(queue, count=1):
    return [queue.get(timeout=LIMIT) for _ in range(count)]


def take_and_die(queue, count=1):
    die(take(queue, count))


def echo(requests, replies):
    for message in requests:
        replies.put(message)


def count_up(queue, sender, count):
    for number in range(count):
        queue.put((sender, number) if number % 3 else np.array([sender, number]), timeout=LIMIT)


def collect(queue, results):
    results.put([tuple(map(int, message)) for message in queue])


def by_name(name, reader, replies):
    with pl.open_queue(name, reader) as queue:
        replies.put(queue.get(timeout=LIMIT))


def double(buffer):
    buffer.numpy()[:] *= 2


def hold_buffers(handles, replies):
    """Opens each, says what it holds, and keeps it. None makes it look at them all again."""
    held = []
    for handle in handles:
        if handle is not None:
            held.append(pickle.loads(handle))
        replies.put([int(buffer.numpy().max()) for buffer in held])


def offer_and_wait(replies, go):
    buffer = pl.P2PBufferFactory().create(np.full(MIB, 5, "u1"), "cpu:1")
    replies.put(pickle.dumps(buffer))
    go.get(timeout=LIMIT)


def mark_tensor(queue, done):
    queue.get(timeout=LIMIT).fill_(7)
    done.put(None)


def use_connection(queue):
    queue.get(timeout=LIMIT).send("hello")


def receive_on_a_thread(queue, replies):
    threading.Thread(target=lambda: replies.put(list(queue))).start()


def die_with_one_of(readers, number):
    take_and_die(readers[number])


def wait_with(readers, go):
    go.get(timeout=LIMIT)


def churn(queue):
    while True:
        queue.put(np.ones(9)), queue.get()


def add_up_stream(queue, replies):
    replies.put(sum(int(array.sum()) for _, array in queue.get_stream(LIMIT)))


def begin_stream_and_die(queue):
    for _ in queue.get_stream(LIMIT):
        die()


def receive_once_the_process_is_ending(queue, replies):
    def receive():
        threading.main_thread().join()
        replies.put(queue.get(timeout=LIMIT))

    threading.Thread(target=receive).start()
