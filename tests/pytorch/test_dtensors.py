"""`DTensor`s on four real ranks, held against PyTorch's own `full_tensor`."""

import textwrap

import pytest

pytest.importorskip("torch.distributed.tensor")

SETUP = """
import datetime, logging, multiprocessing, warnings
import torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import *
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)  # PyTorch finds its own gathers slow
name = f"{os.getpid()} dtensors"

def mesh(*shape):
    return dist.init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[: len(shape)])

def rank(number):
    options = dict(rank=number, world_size=4, timeout=datetime.timedelta(seconds=60))
    dist.init_process_group("gloo", f"file://{os.environ['FOLDER']}/store", **options)
    torch.manual_seed(0)
    main()
    dist.barrier()
    dist.destroy_process_group()

def run():
    ranks = [multiprocessing.get_context("fork").Process(target=rank, args=[n]) for n in range(4)]
    [each.start() for each in ranks], [each.join(80) for each in ranks]
    print(*(each.exitcode for each in ranks))
"""

CHECKS = """
def any_placement_reaches_any_other():
    line, square = mesh(4), mesh(2, 2)
    cuts = [(line, [p]) for p in (Shard(0), Shard(1), Shard(-1), Replicate())]
    cuts += [(square, [a, b]) for a in (Shard(0), Replicate()) for b in (Shard(0), Shard(1))]
    wholes = [torch.randn(shape) for shape in ((8, 8), (7, 5), (1, 3), (5, 2, 3))]
    listed = [(whole, a, b) for whole in wholes for a in cuts for b in cuts]
    made = {(id(w), id(c)): distribute_tensor(w, *c) for w in wholes for c in cuts}
    live = [made[id(whole), id(a)] for whole, a, _ in listed]
    expected = [made[id(whole), id(b)].bfloat16() for whole, _, b in listed]
    into = list(map(torch.zeros_like, expected))
    with pl.publish(live, name, dtype=torch.bfloat16) as publisher:
        pl.subscribe(name, into, wait=60).pull(60)
        assert (publisher.rank, publisher.ranks) == (dist.get_rank(), 4)
        assert all(torch.equal(a.to_local(), b.to_local()) for a, b in zip(into, expected))
        dist.barrier()

def fsdp_over_tensor_parallelism_trains_and_is_followed():
    square = mesh(2, 2)
    model = torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Linear(12, 5))
    parallelize_module(model, square["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=square["dp"])
    assert "Strided" in repr(model[0].weight.placements)
    worker = torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Linear(12, 5))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    publisher = pl.publish(model, name + " fsdp")
    subscriber = pl.subscribe(name + " fsdp", worker, wait=60)
    for _ in range(2):
        model(torch.randn(3, 6)).sum().backward()
        optimizer.step()
        subscriber.pull(60, version=publisher.update(timeout=60))
        for own, theirs in zip(worker.parameters(), model.parameters(), strict=True):
            assert torch.equal(own, theirs.full_tensor())
    with torch.no_grad():  # FSDP leaves the outermost module's parameters gathered after this
        model(torch.randn(3, 6))
    subscriber.pull(60, version=publisher.update(timeout=60))
    assert torch.equal(worker[0].weight, model.state_dict()["0.weight"].full_tensor())

def partial_sums_are_refused():
    try:
        pl.publish({"w": DTensor.from_local(torch.ones(2), mesh(4), [Partial()])}, name + " sums")
    except ValueError as error:
        assert "'w'" in str(error) and "redistribute()" in str(error)
    else:
        raise AssertionError

def main():
    any_placement_reaches_any_other()
    fsdp_over_tensor_parallelism_trains_and_is_followed()
    partial_sums_are_refused()

run()
"""


@pytest.mark.timeout(120)
def test_dtensors_arrive_as_pytorch_would_gather_them(run_program, tmp_path):
    environment = {"FOLDER": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    assert run_program(SETUP + textwrap.dedent(CHECKS), **environment).endswith("0 0 0 0")
