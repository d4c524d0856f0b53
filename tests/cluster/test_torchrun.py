import signal
import subprocess
import sys

import pytest
from hosts import TESTS, Network

import peerlane as pl

EXAMPLE = TESTS.parent / "examples/cluster/with_torchrun.py"
GLOO = {"GLOO_SOCKET_IFNAME": "eth0"}


@pytest.fixture(scope="module")
def ranks():
    """The first two share a host."""
    with Network() as network:
        a, b = network.add_host(), network.add_host()
        ranks = [host.python(**GLOO) for host in (a, a, b)]
        code = """
            import torch.distributed as dist
            from peerlane.integrations.torch import aexchange, exchange

            dist.init_process_group("gloo", f"tcp://{master}:29500", world_size=3, rank=rank)
            fabric = pl.Fabric(network="eth0")
        """
        for number, rank in enumerate(ranks):
            rank.begin(code, master=a.address, rank=number)
        outcomes(ranks)
        yield ranks


def outcomes(ranks):
    return [rank.result() for rank in ranks]


def begin(ranks, code):
    for rank in ranks:
        rank.begin(code)


def everywhere(ranks, code):
    begin(ranks, code)
    return outcomes(ranks)


def test_every_rank_opens_every_others_buffer_though_none_keeps_its_own(ranks):
    code = """
        buffers = exchange(fabric.buffers.create(pattern(MIB, seed=rank), "cpu"))
        copies = np.zeros((3, MIB), np.uint8)
        for buffer, copy in zip(buffers, copies, strict=True):
            fabric.scheduler.schedule(buffer, copy).result(LIMIT)
        dist.barrier()
        [same(copy, pattern(MIB, seed=owner)) for owner, copy in enumerate(copies)]
    """
    assert everywhere(ranks, code) == [[True] * 3] * 3


def test_a_subgroup_trades_among_its_members(ranks):
    everywhere(ranks, "group = dist.new_group([0, 2])")
    assert everywhere(ranks[::2], "asyncio.run(aexchange(rank, group))") == [[0, 2]] * 2
    with pytest.raises(ValueError, match="rank 1 is not in this group"):
        ranks[1].run("exchange(rank, group)")


def test_what_one_rank_cannot_pickle_fails_on_all(ranks):
    begin(ranks, "exchange(pl.wrap(np.zeros(4)) if rank == 1 else None)")
    with pytest.raises(TypeError, match="only a pool's memory"):
        ranks[1].result()
    for rank in ranks[::2]:
        with pytest.raises(pl.PeerlaneError, match=r"rank 1 could not pickle.*a pool's memory"):
            rank.result()
    assert everywhere(ranks, "exchange(rank)") == [[0, 1, 2]] * 3


def test_what_one_rank_cannot_open_fails_on_all(ranks):
    code = """
        class Fussy:
            def __reduce__(self):
                return eval, ("1 / (__import__('torch').distributed.get_rank() - 2)",)

        exchange(Fussy() if rank == 0 else None)
    """
    begin(ranks, code)
    with pytest.raises(ZeroDivisionError):
        ranks[2].result()
    for rank in ranks[:2]:
        with pytest.raises(pl.PeerlaneError, match=r"rank 2 could not open.*ZeroDivisionError"):
            rank.result()
    assert everywhere(ranks, "exchange(rank)") == [[0, 1, 2]] * 3


def test_exchanging_needs_a_group():
    from peerlane.integrations.torch import exchange

    with pytest.raises(ValueError, match="init_process_group"):
        exchange(None)


def test_the_example_trains_on_two_hosts(a, b):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nnodes=2"
    nodes = [
        host.start(
            *(*torchrun, f"--master-addr={a.address}", f"--node-rank={number}"),
            *(f"--nproc-per-node={processes}", EXAMPLE, "--network=eth0"),
            env=GLOO,
            stdout=subprocess.PIPE,
            text=True,
        )
        for number, (host, processes) in enumerate([(a, 2), (b, 1)])
    ]
    output, _ = nodes[0].communicate(timeout=90)
    assert [node.wait(30) for node in nodes] == [0, 0]
    assert output.count("2 workers agree") == 5


@pytest.mark.timeout(400)
def test_the_fsdp2_example_on_four_hosts_through_a_restart(network, tmp_path):
    hosts = [network.add_host() for _ in range(4)]
    example = TESTS.parent / "examples/sharded_sync.py", "--folder", tmp_path, "--network=eth0"
    workers = [
        host.start(sys.executable, *example, f"--worker={rank}", stdout=subprocess.PIPE, text=True)
        for rank, host in enumerate(hosts[2:])
    ]
    # What torchrun would set. Its two agents would double the time that the imports take.
    launch = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
    launch |= {"TORCHELASTIC_RUN_ID": "none", "GLOO_SOCKET_IFNAME": "eth0"}
    for status in -signal.SIGKILL, 0:
        ranks = [
            host.start(sys.executable, *example, env=launch | {"RANK": str(rank)})
            for rank, host in enumerate(hosts[:2])
        ]
        assert ranks[1].wait(90) == status
        assert (ranks[0].wait(60) == 0) == (status == 0)
    for worker in workers:
        assert "[1, 2, 3, 4, 2, 3, 4, 5], each bit for bit" in worker.communicate(timeout=60)[0]
