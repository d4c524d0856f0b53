"""A newcomer's mistakes get errors that name the remedy."""

import numpy as np
import pytest

import peerlane as pl

MISTAKES = {
    "'capcity'; the options are .*capacity": lambda f: f.queues.create_queue(
        "cpu", "cpu", capcity=8
    ),
    "'pined'; the options are .*pinned": lambda f: f.buffers.create(b"", "cpu", pined=True),
    "not 'cpu'; see the arguments' order": lambda f: f.buffers.create_empty((8, 4), "cpu"),
    "use schedule_blocks": lambda f: f.buffers.create_empty("cpu", 8)[[1, 2]],
    "the arrays first": lambda f: pl.publish("name", {"w": np.ones(1)}, fabric=f),
    r"pass step \+ 1": lambda f: pl.publish(np.ones(1), version=0, fabric=f),
    "subscribe with a longer wait=": lambda f: pl.subscribe("nobody's", fabric=f),
}


@pytest.mark.parametrize("remedy", MISTAKES)
def test_the_error_names_the_remedy(fabric, remedy):
    with pytest.raises((TypeError, ValueError, pl.StaleHandleError), match=remedy):
        MISTAKES[remedy](fabric)
