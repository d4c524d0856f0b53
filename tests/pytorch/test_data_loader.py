"""A `DataLoader` on Peerlane's context, with PyTorch's collate and with Peerlane's."""

import gc
import multiprocessing

import pytest
import samples
import torch
from faults.footprint import memory_files
from helpers import LIMIT, MIB
from samples import Numbered, Varied, assert_same
from torch.utils.data import DataLoader

import peerlane as pl
from peerlane.integrations.torch import collate

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork.*:DeprecationWarning", "ignore:This DataLoader will create"
)
either_collate = pytest.mark.parametrize("collate_fn", [None, collate], ids=["theirs", "ours"])


def loader(data, batch_size=4, *, method="fork", **options):
    ours = {"num_workers": 2, "multiprocessing_context": pl.get_context(method), "timeout": LIMIT}
    return DataLoader(data, batch_size, **ours | options)


def queue_files():
    """The bytes of memory in each queue that this process has open."""
    return memory_files("peerlane-queue")


@pytest.fixture
def new_queue_files():
    gc.collect()
    before = queue_files()
    return lambda: [size for inode, size in queue_files().items() if inode not in before]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_persistent_workers_give_the_same_batches_in_each_epoch(method):
    ours = loader(
        Varied(), method=method, num_workers=1, collate_fn=collate, persistent_workers=True
    )
    expected = list(DataLoader(Varied(), 4))
    assert_same(next(iter(ours)), expected[0])  # an epoch that is left early
    assert_same([list(ours), list(ours)], [expected, expected])


@pytest.mark.parametrize("batch_size", [4, None])
def test_the_context_alone_changes_no_batch(batch_size):
    assert_same(list(loader(Varied(), batch_size)), list(DataLoader(Varied(), batch_size)))


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}], ids=["alone", "theirs"]
)
def test_collate_needs_neither_workers_nor_the_context(options):
    ours = DataLoader(Varied(), 4, collate_fn=collate, **options)
    assert_same(list(ours), list(DataLoader(Varied(), 4)))


def test_a_batch_arrives_where_it_was_stacked_and_its_memory_is_reused():
    places = []
    for batch, stacked_at in loader(Numbered(80), 2, collate_fn=samples.collate_and_locate):
        assert stacked_at is not None
        assert samples.place_in_queue(batch) == stacked_at
        places.append(stacked_at)
    assert len(set(places)) <= 8 < len(places)


def test_batches_that_are_kept_stay_whole_and_share_one_descriptor(new_queue_files):
    kept = list(loader(Numbered(40), 2, collate_fn=collate))
    assert torch.cat(kept).aminmax(dim=1)[0].tolist() == list(range(40))
    assert torch.cat(kept).aminmax(dim=1)[1].tolist() == list(range(40))
    assert len(new_queue_files()) == 1


def test_a_small_tensor_that_is_kept_does_not_keep_the_epochs_memory(new_queue_files):
    data = torch.utils.data.StackDataset(Numbered(64), range(64))
    labels = [labels for _, labels in loader(data, 8, collate_fn=collate)]
    assert torch.cat(labels).tolist() == list(range(64))
    assert sum(new_queue_files()) < 10 * MIB  # at most the last batch


def test_a_collate_of_ones_own_may_change_and_repeat_what_collate_gave():
    def augment(items):
        batch = collate(items).reshape(-1, 512, 512).add_(1)
        return batch[:1], batch.transpose(1, 2), torch.ones(3), batch, batch.flatten(), batch * 2

    ours, theirs = (make(Numbered(8), 4, collate_fn=augment) for make in (loader, DataLoader))
    assert_same(list(ours), list(theirs))


@either_collate
@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (samples.refuse, KeyError, "no such sample"),
        (lambda: torch.ones(3), RuntimeError, "equal size|not resizable"),
    ],
)
def test_a_workers_error_costs_its_batch_alone(collate_fn, action, error, message):
    batches = iter(loader(Numbered(12, 5, action), collate_fn=collate_fn))
    assert next(batches)[0, 0] == 0
    with pytest.raises(error, match=message):
        next(batches)
    assert [batch[0, 0] for batch in batches] == [8]


def test_a_killed_worker_is_reported():
    """PyTorch raises from a signal handler, so it happens in a process without pytest's code."""

    def train(report):
        try:
            list(loader(Numbered(40, 21, samples.die), num_workers=1, collate_fn=collate))
        except RuntimeError as error:
            report.put(str(error))

    context = pl.get_context("fork")
    with context.Queue() as report:
        (trainer := context.Process(target=train, args=[report])).start()
        assert report.get(timeout=LIMIT).startswith("DataLoader worker (pid")
        trainer.join(LIMIT)
    assert trainer.exitcode == 0


@pytest.mark.parametrize(("collate_fn", "in_a_cycle"), [(None, False), (collate, True)])
def test_leaving_early_ends_the_workers_and_frees_the_queues(
    collate_fn, in_a_cycle, new_queue_files
):
    others = {*multiprocessing.active_children()}
    batches = iter(loader(Numbered(100), collate_fn=collate_fn))
    workers = {*multiprocessing.active_children()} - others
    next(batches)
    batches.cycle = batches if in_a_cycle else None  # as a traceback makes one
    del batches
    if in_a_cycle:
        gc.collect()
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert new_queue_files() == []


def test_an_iterable_data_set_ends_when_each_worker_has():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info().id
            return iter(torch.full((4 + 4 * worker, 2), worker))

    sums = [int(batch.sum()) for batch in loader(Stream(), collate_fn=collate)]
    assert sums == [0, 8, 8]
