import os
import shutil

import numpy as np
import pytest
from helpers import LIMIT, MIB, pattern, same

import peerlane as pl


def test_a_sparse_file_may_exceed_the_device(scheduler, tmp_path):
    size = pl.device("cpu").capabilities.memory_bytes + MIB
    if shutil.disk_usage(tmp_path).free < size + MIB:
        pytest.skip("the disk is smaller than memory")
    with pl.DeviceBufferPool("cpu:0", limit=MIB) as pool:
        buffer = pool.allocate_memory_mapped(size, tmp_path / "large")
        scheduler.schedule(pattern(MIB), buffer, target_offset=size - MIB)
        assert same(buffer[-MIB:], pattern(MIB))
    assert (tmp_path / "large").stat().st_blocks * 512 < 8 * MIB
    (tmp_path / "large").unlink()


def test_nothing_becomes_resident_while_transfers_stream_through(run_program):
    code = """
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
        with pl.Fabric() as fabric:
            first, second = (fabric.pool("cpu:0").allocate_memory_mapped(512 * MIB) for _ in "12")
            before, checked = peak(), pl.TransferStrategy(verify=True)
            ramps = np.broadcast_to(np.arange(256, dtype="u1"), (2 * MIB, 256))
            fabric.scheduler.schedule(ramps, first)
            fabric.scheduler.schedule(first, second, strategy=checked)
            fabric.scheduler.schedule(second, second, 0, 1, second.size - 1).result()
            print(peak() - before < 48 * MIB, second[-2:].numpy())
    """
    assert run_program(code) == "True [253 254]"


def test_without_a_size_it_reopens_a_whole_file_and_makes_none(pool, tmp_path):
    (tmp_path / "old").write_bytes(b"stored")
    assert pool.allocate_memory_mapped(path=tmp_path / "old").numpy().tobytes() == b"stored"
    with pytest.raises(FileNotFoundError):
        pool.allocate_memory_mapped(path=tmp_path / "typo")
    assert not (tmp_path / "typo").exists()


def test_two_buffers_over_one_file_are_ordered(pool, scheduler, gate, tmp_path):
    first, second = (pool.allocate_memory_mapped(MIB, tmp_path / "one") for _ in range(2))
    target = np.zeros(MIB, np.uint8)
    scheduler.schedule(pattern(MIB), first, after=gate)
    read = scheduler.schedule(second, target)
    gate.set_result(None)
    read.result(LIMIT)
    assert same(target, pattern(MIB))
    with pytest.raises(ValueError, match="close them first"):
        pool.allocate_memory_mapped(2 * MIB, tmp_path / "one")


def test_more_than_the_disk_is_refused_and_leaves_no_file(pool, tmp_path):
    size = 2 * shutil.disk_usage(tmp_path).total
    with pytest.raises(pl.OutOfMemoryError, match=rf"{size} bytes.* free"):
        pool.allocate_memory_mapped(size, tmp_path / "huge")
    assert not list(tmp_path.iterdir())


def test_a_disk_that_fills_up_fails_the_transfer(run_program, own_mounts, tmp_path):
    code = f"""
        assert os.system("mount -t tmpfs -o size=8m small {tmp_path}") == 0
        import logging
        logging.disable()
        with pl.Fabric() as fabric:
            buffer = fabric.pool("cpu:0").allocate_memory_mapped(6 * MIB, "{tmp_path}/buffer")
            np.ones(6 * MIB, "u1").tofile("{tmp_path}/rival")
            print(fabric.scheduler.schedule(np.ones(6 * MIB, "u1"), buffer).exception())
    """
    message = run_program(code, launcher=own_mounts)
    assert f"{6 * MIB} bytes" in message
    assert "No space left" in message


def test_a_file_that_is_truncated_fails_the_transfer(pool, scheduler, tmp_path):
    buffer = pool.allocate_memory_mapped(MIB, tmp_path / "file")
    os.truncate(tmp_path / "file", 10)
    with pytest.raises(pl.TransferError, match="truncated"):
        scheduler.schedule(buffer, np.zeros(MIB, np.uint8)).result(LIMIT)


def test_what_is_not_a_file_is_refused(pool, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(ValueError, match="not a regular file"):
            pool.allocate_memory_mapped(1, path)
    with pytest.raises(FileNotFoundError):
        pool.allocate_memory_mapped(1, tmp_path / "no" / "folder")
    assert pool.allocate_memory_mapped(0).numpy().size == 0


def test_the_file_may_change_as_soon_as_create_returns(fabric, pool, tmp_path):
    source = pool.allocate_memory_mapped(64 * MIB, tmp_path / "file")
    assert fabric.buffers.create(source, "cpu:1").transfer.done()


def test_a_closed_buffers_transfer_does_not_keep_a_file_from_growing(pool, scheduler, tmp_path):
    with pool.allocate_memory_mapped(64 * MIB, tmp_path / "file") as shorter:
        scheduler.schedule(np.ones(64 * MIB, np.uint8), shorter)
    longer = pool.allocate_memory_mapped(64 * MIB + 1, tmp_path / "file")
    assert bytes(longer[-2:]) == b"\1\0"
