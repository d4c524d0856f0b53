"""Fuzzes Peerlane's own parsers with atheris. Each must refuse its input clearly, or be right.

fuzz.py [--seconds N] [TARGET...]     an input that fails is left in build/fuzz
fuzz.py TARGET --replay FILE
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import json
import os
import subprocess
import sys
from pathlib import Path
from types import FunctionType

import atheris
import numpy as np

import peerlane as pl
from peerlane import _native

ROOT = Path(__file__).resolve().parents[2]
SCRATCH = Path(f"/proc/self/fd/{os.memfd_create('input')}")
ODD_NUMBERS = [-1, 1 << 31, 1 << 32, 1 << 61, (1 << 63) - 1, 1 << 63, -1 << 63, 1 << 64]
ODD_WORDS = ["e300", "e-300", "e9", "e-9", "NaN", "inf", "null", "\\xc2\\xb2", "9" * 60]


def number(source):
    if source.ConsumeIntInRange(0, 3) == 3:
        return source.PickValueInList(ODD_NUMBERS)
    return source.ConsumeInt(1)


def topology(data):
    try:
        machine = pl.Topology.parse(data)
    except pl.TopologyError:
        return
    assert all(machine.rate(*pair) > 0 for pair in machine.hops)
    machine.save(SCRATCH)
    assert vars(pl.Topology.load(SCRATCH)) == vars(machine)
    if 1 < len(machine.devices) <= 4:
        assert pl.plan_transfer(machine, 0, 1, 1 << 30).routes


def reports():
    sys.path.append(str(ROOT / "tests/topology"))
    import test_readers as samples

    texts = [text for name, text in vars(samples).items() if name.isupper() and type(text) is str]
    real = [path for path in samples.MACHINES.glob("*--*") if path.stat().st_size < 8000]
    return [text.encode() for text in texts] + [path.read_bytes() for path in real]


def saved_topologies():
    documents = [json.loads(path.read_text()) for path in ROOT.glob("tests/topology/saved-*.json")]
    return [json.dumps(each, separators=(",", ":")).encode() for each in documents]


@functools.cache
def shared():
    fabric = pl.Fabric(["cpu:0"])
    buffer = fabric.buffers.create(np.full(4096, 7, np.uint8), "cpu:0")
    return fabric, buffer, fabric.share(buffer)


def handle(data):
    """A handle is a pickle, which is not ours to parse. What its fields claim is."""
    fabric, buffer, whole = shared()
    source = atheris.FuzzedDataProvider(data)
    axes = range(source.ConsumeIntInRange(0, 3))
    fields = {
        "dtype": np.dtype(source.PickValueInList(["u1", "f4", "c16", "V4097"])),
        "shape": tuple(number(source) for _ in axes),
        "strides": tuple(number(source) for _ in axes),
        "offset": number(source) * source.PickValueInList([1, 64]),
    }
    if source.ConsumeBool():
        field = source.PickValueInList(["key", "claim"])
        text = source.ConsumeUnicodeNoSurrogates(9)
        fields["ticket"] = dataclasses.replace(whole.ticket, **{field: text})
    try:
        opened = fabric.open(dataclasses.replace(whole, **fields))
    except pl.StaleHandleError:
        return
    array = opened.numpy()
    assert (array.shape, array.nbytes) == (fields["shape"], opened.nbytes)
    if array.size:
        (low, high), (first, last) = map(np.lib.array_utils.byte_bounds, (buffer.numpy(), array))
        assert low <= first < last <= high


@atheris.instrument_func
def patched(array, code, width):
    """The code as native/copy/delta.hpp describes it. None if it does not fit."""
    array, code, element = bytearray(array), list(code), 0
    while code:
        for shift in range(0, 56, 7):
            if not code:
                return None
            element += (code[0] & 0x7F) << shift
            if code.pop(0) < 0x80:
                break
        else:
            return None
        if len(code) < width or (element + 1) * width > len(array):
            return None
        array[element * width : (element + 1) * width], code = code[:width], code[width:]
        element += 1
    return bytes(array)


def applied(array, code, width):
    margin = b"\xa5" * 64
    memory, code = (
        np.frombuffer(each, np.uint8).copy() for each in (margin + array + margin, code)
    )
    row = [code.ctypes.data, memory.ctypes.data + len(margin), len(array), width, len(code)]
    fits = _native.apply_deltas(np.array([row]))
    assert memory[:64].tobytes() == memory[-64:].tobytes() == margin
    return memory[64:-64].tobytes() if fits else None


def delta(data):
    source = atheris.FuzzedDataProvider(data)
    width, room = 1 << source.ConsumeIntInRange(0, 3), source.ConsumeIntInRange(0, 600)
    before, code = bytes(source.ConsumeIntInRange(0, 300) * width), source.ConsumeBytes(len(data))
    assert applied(before, code, width) == patched(before, code, width)

    after = patched(before, code, width) or code[: len(before)].ljust(len(before), b"\0")
    old, new = (np.frombuffer(each, np.uint8).copy() for each in (before, after))
    codes = np.full(room + 64, 0xA5, np.uint8)
    rows = np.array([[old.ctypes.data, new.ctypes.data, len(before), width, room]])
    _native.encode_deltas(rows, codes.ctypes.data)
    assert (codes[room:] == 0xA5).all()
    if (length := rows[0, 4]) >= 0:
        assert applied(before, codes[:length].tobytes(), width) == after


def safetensors(data):
    """The input is a header and, after a zero byte, the data; with a leading one, a whole file."""
    import torch
    from safetensors import safe_open

    from peerlane.integrations.torch import BadFileError, load

    header, _, body = data.partition(b"\0")
    SCRATCH.write_bytes(len(header).to_bytes(8, "little") + header + body if header else body)
    with contextlib.suppress(BadFileError):
        loaded = load(SCRATCH)
        with safe_open(SCRATCH, "pt") as reference:
            assert sorted(loaded) == sorted(reference.keys())
            for name, tensor in loaded.items():
                if tensor.numel():
                    pair = (each.reshape(-1) for each in (tensor, reference.get_tensor(name)))
                    assert torch.equal(*(each.view(torch.uint8) for each in pair))


def safetensors_files():
    def file(dtype, shape, size):
        first = {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}
        empty = {"dtype": "I64", "shape": [0, 9], "data_offsets": [size, size]}
        header = json.dumps({"a": first, "b": empty, "__metadata__": {"k": "v"}})
        return header.encode() + bytes(range(size + 1))

    return [file("F32", [2, 1], 8), file("BF16", [], 2), file("F4", [2], 1), file("BOOL", [1], 1)]


TARGETS = {
    "reports": (topology, reports),
    "saved": (topology, saved_topologies),
    "handles": (handle, list),
    "deltas": (delta, list),
    "safetensors": (safetensors, safetensors_files),
}


def fuzz(name, seconds):
    """Ends the process."""
    target, seeds = TARGETS[name]
    corpus = ROOT / "build/fuzz" / name
    corpus.mkdir(parents=True, exist_ok=True)
    for count, seed in enumerate(seeds()):
        (corpus / f"seed-{count}").write_bytes(seed)
    # atheris's import hook misses an editable install, and most modules load only on first use.
    target(next(iter(seeds()), b""))
    for function in [each for each in gc.get_objects() if type(each) is FunctionType]:
        if "/peerlane/" in function.__code__.co_filename and "<" not in function.__qualname__:
            atheris.instrument_func(function)
    words = corpus.with_suffix(".words")
    words.write_text("".join(f'"{word}"\n' for word in [*ODD_NUMBERS, *ODD_WORDS]))
    flags = [f"-max_total_time={seconds}", "-timeout=20", f"-artifact_prefix={corpus}-"]
    flags += [f"-dict={words}", "-verbosity=0", "-print_final_stats=1"]
    atheris.Setup([name, *flags, str(corpus)], target)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("targets", nargs="*", default=TARGETS, help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=180, help="for each target")
    parser.add_argument("--replay", type=Path)
    options = parser.parse_args()
    first, *others = options.targets
    if options.replay:
        TARGETS[first][0](options.replay.read_bytes())
    elif others:
        command = [sys.executable, __file__, f"--seconds={options.seconds}"]
        failed = [name for name in options.targets if subprocess.call([*command, name])]
        sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
    else:
        fuzz(first, options.seconds)


if __name__ == "__main__":
    main()
