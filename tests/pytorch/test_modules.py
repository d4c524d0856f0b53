"""Modules as sources and targets of versions."""

import weakref

import pytest
import torch
from helpers import LIMIT
from samples import assert_same
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import peerlane as pl


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def place(request):
    if request.param != "cpu" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return request.param


def model(place="cpu"):
    layers = torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9, bias=False)
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers).to(place)


def state(module):
    return [(key, tensor.cpu()) for key, tensor in module.state_dict().items()]


def give_new_memory(module):
    """Does what an offload and the way back do, and changes each value."""
    for each in module.parameters():
        each.data = (each.data.cpu() + 1).to(each.device)


def test_both_modules_are_followed_to_new_memory_and_their_old_is_freed(fabric, place):
    trainer, worker = model(place), model(place)
    publisher = pl.publish(trainer, fabric=fabric)
    subscriber = pl.subscribe(publisher.handle, worker, fabric=fabric)
    subscriber.pull(LIMIT)
    old = [weakref.ref(each[0].weight.untyped_storage()) for each in (trainer, worker)]
    give_new_memory(trainer), give_new_memory(worker), give_new_memory(worker)
    assert [each() for each in old] == [None, None]
    publisher.update()
    subscriber.pull(LIMIT)
    assert_same(state(worker), state(trainer))
    assert subscriber.arrays is worker


def test_new_memory_in_into_gets_all_of_a_partial_version(fabric):
    trainer, worker = model(), model()
    publisher = pl.publish(trainer, fabric=fabric)
    subscriber = pl.subscribe(publisher.handle, worker, fabric=fabric)
    subscriber.pull(LIMIT)
    give_new_memory(worker)
    publisher.update(["1.bias"])
    subscriber.pull(LIMIT)
    assert_same(state(worker), state(trainer))


@pytest.mark.parametrize("side", ["publisher", "subscriber"])
def test_a_state_dict_that_its_model_has_left_gets_a_warning(fabric, side):
    trainer, worker = model(), model()
    publisher = pl.publish(trainer.state_dict(), fabric=fabric)
    subscriber = pl.subscribe(publisher.handle, worker.state_dict(), fabric=fabric)
    give_new_memory(trainer if side == "publisher" else worker)
    with pytest.warns(UserWarning, match="the memory of '0.weight'.* pass the module"):
        subscriber.pull(LIMIT, version=publisher.update())


def test_the_prefixes_of_wrappers_are_left_out(fabric):
    inner = torch.nn.ModuleDict({"module": checkpoint_wrapper(torch.nn.Linear(2, 2))})
    wrapped = torch.compile(torch.nn.DataParallel(inner), backend="eager")
    with pl.publish(wrapped, fabric=fabric) as publisher:
        publisher.update([name for name, _ in wrapped.named_parameters()])
        (subscriber := pl.subscribe(publisher.handle, fabric=fabric)).pull(LIMIT)
    assert list(subscriber.arrays) == ["module.weight", "module.bias"]


def test_a_cast_gives_pytorchs_bits_and_leaves_buffers_alone(fabric, place):
    trainer = model(place)
    publisher = pl.publish(trainer, dtype=torch.bfloat16, fabric=fabric)
    subscriber = pl.subscribe(publisher.handle, fabric=fabric)
    give_new_memory(trainer)
    subscriber.pull(LIMIT, version=publisher.update())
    cast = [(k, t.bfloat16() if k.endswith(("weight", "bias")) else t) for k, t in state(trainer)]
    assert_same(list(subscriber.arrays.items()), cast)
    assert publisher.statistics().bytes == 2 * (36 + 4 + 4) + 4 * (4 + 4) + 8


def test_a_key_that_is_tied_to_a_shared_one_is_not_missing(fabric):
    trainer, worker = model(), model()
    without_head = {key: each for key, each in trainer.state_dict().items() if key != "2.weight"}
    with pl.publish(without_head, fabric=fabric) as publisher:
        pl.subscribe(publisher.handle, worker, fabric=fabric).pull(LIMIT)
    assert_same(state(worker), state(trainer))


def test_a_module_whose_state_dict_has_copies_is_no_target(fabric):
    worker = model()
    worker.register_state_dict_post_hook(
        lambda _, state, *__: state.update({"1.bias": state["1.bias"].clone()})
    )
    with pl.publish(model(), fabric=fabric) as publisher, pytest.raises(ValueError, match="a copy"):
        pl.subscribe(publisher.handle, worker, fabric=fabric)


class WithExtraState(torch.nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra


def test_extra_state_that_is_no_tensor_is_left_out(fabric):
    trainer, worker = WithExtraState({"scale": 2}), WithExtraState(None)
    with pytest.warns(UserWarning, match="'_extra_state' is left out"):
        publisher = pl.publish(trainer, fabric=fabric)
    pl.subscribe(publisher.handle, worker, fabric=fabric).pull(LIMIT)
    assert torch.equal(worker.weight, trainer.weight)


def test_a_copy_in_a_state_dict_does_no_harm_where_it_is_skipped(fabric):
    trainer, worker = torch.nn.Linear(2, 2), WithExtraState(torch.ones(1))
    with pl.publish(trainer, fabric=fabric) as publisher:
        (subscriber := pl.subscribe(publisher.handle, worker, strict=False, fabric=fabric)).pull(0)
    assert torch.equal(worker.weight, trainer.weight)
    assert subscriber.skipped == ["_extra_state"]


def test_a_weight_without_memory_is_named_with_the_remedy(fabric):
    with pytest.raises(pl.UnknownDeviceError, match=r"'weight': .* meta device.* to_empty"):
        pl.publish(torch.nn.Linear(2, 2, device="meta"), fabric=fabric)
    publisher = pl.publish(trainer := torch.nn.Linear(2, 2), fabric=fabric)
    trainer.bias.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match=r"'bias': .* an offload has freed"):
        publisher.update()
