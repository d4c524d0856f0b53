"""`load` of a sharded model's folder, with `into` and `dtype`."""

import json
import re
from pathlib import Path

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from samples import assert_same

import peerlane as pl
from peerlane.integrations.torch import BadFileError, load

INDEX = "model.safetensors.index.json"


def blank():
    return torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.BatchNorm1d(512))


STATE = {
    key: (torch.randn(each.shape) * 9).to(each.dtype) for key, each in blank().state_dict().items()
}


@pytest.fixture
def folder(tmp_path):
    save_torch_state_dict(STATE, tmp_path, max_shard_size=5000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    return tmp_path


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


@pytest.mark.parametrize("part", ["", INDEX])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float64])
def test_a_folder_or_its_index_gives_all_tensors(folder, part, dtype):
    expected = {k: v.to(dtype) if dtype and v.is_floating_point() else v for k, v in STATE.items()}
    assert_same(sorted(load(folder / part, dtype=dtype).items()), sorted(expected.items()))


def test_a_module_is_filled_in_place(folder):
    model = blank()
    model[0].half()
    with pytest.raises(ValueError, match="pass its type as dtype="):
        load(folder, into=model)
    assert not model[1].bias.any()
    assert load(folder, into=model, dtype=torch.float16) is model
    for key, tensor in model.state_dict().items():
        assert torch.equal(tensor, STATE[key].to(tensor.dtype))


def test_any_box_is_read_into_any_layout(folder):
    spans = st.lists(st.integers(0, 512), min_size=2, max_size=2).map(sorted)

    @given(spans, spans, st.booleans(), st.sampled_from([torch.float32, torch.bfloat16]))
    def check(rows, columns, transposed, dtype):
        expected = STATE["0.weight"][slice(*rows), slice(*columns)].to(dtype)
        own = torch.zeros(expected.shape[:: -1 if transposed else 1], dtype=dtype)
        own = own.T if transposed else own
        into = {"w": pl.Shard(own, (rows[0], columns[0]))}
        load(folder, into=into, dtype=dtype, rename={"0.weight": "w"}.get)
        assert torch.equal(own, expected)

    check()


@pytest.mark.parametrize("shape", [(128, 512), (512, 128)])
def test_only_the_bytes_that_are_needed_are_read(folder, shape):
    into = {"0.weight": pl.Shard(own := torch.zeros(shape), (0, 0))}
    load(folder, into=into, strict=False)  # which imports all that it needs
    before = bytes_read()
    load(folder, into=into, strict=False)
    assert own.nbytes <= bytes_read() - before < 1.1 * own.nbytes


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="an older PyTorch")
def test_four_bit_floats_are_read_into_their_like(tmp_path):
    pairs = torch.arange(12, dtype=torch.uint8).view(3, 4)
    save_file({"w": pairs.view(torch.float4_e2m1fn_x2)}, tmp_path / "any name.safetensors")
    own = torch.zeros_like(pairs)
    load(tmp_path, into={"w": own.view(torch.float4_e2m1fn_x2)}, dtype=torch.bfloat16)
    assert torch.equal(own, pairs)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ("", "is not JSON"),
        ("[]", '"weight_map"'),
        ({}, "must name files"),
        ({"0.bias": "../other.safetensors"}, "in its own folder"),
        ({"0.bias": 7}, '"weight_map"'),
        (None, "several files .* and no model.safetensors.index.json"),
    ],
)
def test_a_bad_index_is_named(folder, index, message):
    (folder / INDEX).unlink()
    if index is not None:
        text = index if isinstance(index, str) else json.dumps({"weight_map": index})
        (folder / INDEX).write_text(text)
    with pytest.raises(BadFileError, match=message):
        load(folder)


def test_a_file_that_is_missing_or_of_another_revision_is_named(folder):
    file = folder / json.loads((folder / INDEX).read_text())["weight_map"]["0.weight"]
    save_file({"other": torch.ones(1)}, file)
    with pytest.raises(BadFileError, match=rf"'0\.weight' is in '{file.name}', which does not"):
        load(folder)
    file.unlink()
    with pytest.raises(FileNotFoundError, match=file.name):
        load(folder)
