"""`load`, on whole and on damaged safetensors files."""

import asyncio
import gzip
import io
import json
import os
import re
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import MIB, pattern, same
from hypothesis import given
from hypothesis import strategies as st
from samples import assert_same

import peerlane as pl
from peerlane.integrations.torch import BadFileError, aload, load

TYPES = """uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
    complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    float4_e2m1fn_x2""".split()  # noqa: SIM905


def can_be_saved(name):
    """Older releases of either library lack some types."""
    try:
        return bool(safetensors.torch.save({"a": torch.empty(2, dtype=getattr(torch, name))}))
    except (AttributeError, KeyError, safetensors.SafetensorError):
        return False


TENSORS = {
    **{
        f"types.{name}": torch.from_numpy(pattern((3, 16), seed=seed)).view(getattr(torch, name))
        for seed, name in enumerate(filter(can_be_saved, TYPES))
    },
    "h.1.mask": torch.eye(3).bool(),
    "h.10.weight": torch.from_numpy(pattern(MIB + 1)),
    "température": torch.tensor(0.5),
    "empty": torch.empty(0, 3),
}
WHOLE = safetensors.torch.save(TENSORS, {"format": "pt"})


@pytest.fixture
def model(tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(WHOLE)
    return path


def assert_whole(state):
    assert_same(sorted(state.items()), sorted(TENSORS.items()))


def handmade(data=b"", **header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def buffers_on(fabric, device):
    return fabric.pool(device).statistics().active_buffers


def test_every_type_arrives_bit_for_bit_and_owes_the_file_nothing(model):
    descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    with pl.Fabric(["cpu:0"]) as fabric:
        state = load(str(model), fabric=fabric)
    model.write_bytes(b"")
    assert_whole(state)
    assert str(model) not in Path("/proc/self/maps").read_text()
    del state, fabric
    assert len(os.listdir("/proc/self/fd")) <= descriptors  # noqa: PTH208


def test_a_list_of_devices_gives_a_copy_on_each(model, fabric):
    first, second = load(model, ["cpu:0", "cpu:1"], fabric=fabric)
    assert_whole(first)
    first["h.10.weight"].zero_()
    assert_whole(second)
    assert buffers_on(fabric, "cpu:0") == buffers_on(fabric, "cpu:1") == len(TENSORS)


def test_a_tensor_goes_where_its_innermost_module_does(model, fabric):
    places = {"": "cpu:0", "h": "cpu:1", "h.1": "cpu:2", "types.int8": "cpu:2"}
    assert_whole(state := load(model, places, fabric=fabric))
    assert [buffers_on(fabric, f"cpu:{i}") for i in range(3)] == [len(state) - 3, 1, 2]


@pytest.mark.parametrize(
    ("device", "error", "message"),
    [
        ({"types": "cpu", "h": "cpu"}, ValueError, "no device is given for"),
        ([], ValueError, "at least one device"),
        ("disk", ValueError, "unknown device 'disk'"),
        (None, TypeError, "a device is"),
    ],
)
def test_a_wrong_device_is_refused_before_anything_is_allocated(
    model, fabric, device, error, message
):
    with pytest.raises(error, match=message):
        load(model, device, fabric=fabric)
    assert fabric.pool("cpu:0").statistics().allocations == 0


def test_aload_gives_the_same(model):
    for state in asyncio.run(aload(model, ["cpu:1", "cpu:0"])):
        assert_whole(state)


def test_what_other_writers_may_make_is_read(model):
    """No padding, entries out of order, and no tensors at all."""
    late = {"dtype": "I32", "shape": [], "data_offsets": [1, 5]}
    early = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}
    model.write_bytes(handmade(b"\7\1\1\0\0", late=late, early=early))
    assert {name: int(each) for name, each in load(model).items()} == {"early": 7, "late": 257}
    model.write_bytes(handmade())
    assert load(model) == {}


def checkpoint():
    torch.save({"weight": torch.ones(1)}, file := io.BytesIO())
    return file.getvalue()


DAMAGE = {
    "is empty": b"",
    "ends inside its header": WHOLE[:40],
    f"truncated: it has {len(WHOLE) - 1:,} bytes, and its header says {len(WHOLE):,}": WHOLE[:-1],
    "is too long": WHOLE + b"\n",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "a web page": b"\n<!DOCTYPE html>",
    "a sharded model is loaded by its folder": b'{"weight_map": {}}',
    "torch.load": checkpoint(),
    "gzip": gzip.compress(WHOLE[:5000], mtime=0),
    "its start is damaged": pattern(1000).tobytes(),
    "list indices": handmade(b"1", a=["U8", [1], [0, 1]]),
    "malformed header": handmade(b"1234", a={"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}),
    f"the type F7, which safetensors {safetensors.__version__} does not know; upgrade": handmade(
        b"1", a={"dtype": "F7", "shape": [1], "data_offsets": [0, 1]}
    ),
    "F99": handmade(b"1", a={"dtype": "F99\n\x1b[2J", "shape": [1], "data_offsets": [0, 1]}),
    "'a' as F6_E2M3": handmade(
        b"123", a={"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}
    ),
    "'vast'": handmade(vast={"dtype": "U8", "shape": [0, 2**63], "data_offsets": [0, 0]}),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_gets_one_line_that_names_it_and_the_cause(model, cause):
    model.write_bytes(DAMAGE[cause])
    with pytest.raises(BadFileError, match=re.escape(cause)) as caught:
        load(model)
    assert str(caught.value).startswith(str(model))
    assert str(caught.value).isprintable()


@pytest.mark.parametrize(
    ("code", "name", "length"), [("F8_E8M0", "float8_e8m0fnu", 1), ("F4", "float4_e2m1fn_x2", 2)]
)
def test_a_type_that_pytorch_lacks_is_refused_at_once(
    model, fabric, monkeypatch, code, name, length
):
    monkeypatch.delattr(torch, name, raising=False)
    model.write_bytes(handmade(b"1", a={"dtype": code, "shape": [length], "data_offsets": [0, 1]}))
    with pytest.raises(BadFileError, match=f"'a' as {code}, .* upgrade PyTorch"):
        load(model, fabric=fabric)
    assert fabric.pool("cpu:0").statistics().allocations == 0


def test_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, cause in (tmp_path, "a folder without"), (tmp_path / "pipe", "not a regular file"):
        with pytest.raises(BadFileError, match=cause):
            load(path)
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "missing")


SMALL = safetensors.torch.save({"a": torch.arange(6.0).view(2, 3), "b": torch.ones(2).short()})


@given(
    st.integers(0, len(SMALL) - 1), st.sampled_from([b"", b"\0", b"1", b"2", b'"', b"-", b"\xff"])
)
def test_any_changed_byte_gives_what_safetensors_gives(position, byte):
    damaged = SMALL[:position] + byte + SMALL[position + 1 :]
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(damaged)
        try:
            expected = safetensors.torch.load(damaged)
        except safetensors.SafetensorError:
            with pytest.raises(BadFileError):
                load(file.name)
        else:
            assert_same(sorted(load(file.name).items()), sorted(expected.items()))


def test_a_file_that_shrinks_meanwhile_is_an_error_and_no_crash(model, fabric):
    class Truncating(dict):
        def items(self):  # it is read after the header, and before the data
            os.truncate(model, len(WHOLE) // 2)
            return super().items()

    with pytest.raises(BadFileError, match="truncated while it was being read"):
        load(model, Truncating({"": "cpu:0"}), fabric=fabric)
    assert buffers_on(fabric, "cpu:0") == 0


def test_a_model_that_does_not_fit_leaves_nothing_allocated(model):
    with pl.Fabric(["cpu:0"], memory_limit=MIB) as small:
        with pytest.raises(pl.OutOfMemoryError):
            load(model, fabric=small)
        assert buffers_on(small, "cpu:0") == 0


@pytest.mark.gpu
def test_gpus_are_filled_without_the_file_being_held_on_the_host(tmp_path, fabric):
    gpus = [device for device in pl.devices() if device.kind == "cuda"][:2]
    weight, path = torch.from_numpy(pattern((48, MIB))), tmp_path / "model.safetensors"
    safetensors.torch.save_file({"weight": weight, "bias": weight[0, :3].clone()}, path)
    for gpu, state in zip(gpus, load(path, gpus, fabric=fabric), strict=True):
        assert pl.wrap(state["weight"]).device == gpu
        assert same(pl.wrap(state["weight"]), weight)
        assert same(pl.wrap(state["bias"]), weight[0, :3])
    assert fabric.pool("cpu:0").statistics().peak_bytes == 0
