"""Checks the kernels' PTX against their source, and assembles it. With `--renew`, it writes it.

It needs no GPU. NVRTC is that of CUDA 12.0, so that the oldest supported driver can load the PTX.
"""

import ctypes
import importlib.metadata
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[3]
SOURCE = ROOT / "native/kernels/copies.cu"
PTX = ROOT / "src/peerlane/_devices/cuda/kernels.ptx"
OPTIONS = [
    "--gpu-architecture=compute_60",
    "--std=c++17",
    "--device-as-default-execution-space",
    f"--include-path={ROOT / 'native'}",
]
ARCHITECTURES = [60, 75, 80, 89, 90, 100, 120]


def installed(package, pattern):
    return next(path.locate() for path in importlib.metadata.files(package) if path.match(pattern))


def compile_source():
    ctypes.CDLL(installed("nvidia-cuda-nvrtc-cu12", "libnvrtc-builtins.so.*"))
    nvrtc = ctypes.CDLL(installed("nvidia-cuda-nvrtc-cu12", "libnvrtc.so.12"))
    program, source = ctypes.c_void_p(), SOURCE.read_bytes()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, SOURCE.name.encode(), 0, None, None)

    def output(name):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{name}")(program, text)
        return text.value.decode()

    options = (ctypes.c_char_p * len(OPTIONS))(*map(str.encode, OPTIONS))
    if nvrtc.nvrtcCompileProgram(program, len(options), options) or output("ProgramLog"):
        sys.exit(f"NVRTC does not accept {SOURCE.name}:\n{output('ProgramLog')}")
    return output("PTX")


def assemble(architecture):
    """Returns what is wrong for one architecture, if anything."""
    ptxas = installed("nvidia-cuda-nvcc-cu12", "bin/ptxas")
    command = [ptxas, f"--gpu-name=sm_{architecture}", "--verbose", "-o", os.devnull, PTX]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    # A stack frame means that an array has not stayed in registers, which is slow.
    if ended.returncode or set(re.findall(r"(\d+) bytes stack frame", ended.stderr)) != {"0"}:
        return f"sm_{architecture} fails, or needs local memory:\n{ended.stderr}"
    return None


def main():
    compiled = compile_source()
    if sys.argv[1:] == ["--renew"]:
        PTX.write_text(compiled)
    if PTX.read_text() != compiled:
        sys.exit(f"{PTX.name} is not what {SOURCE.name} compiles to; run make ptx")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        if faults := list(filter(None, pool.map(assemble, ARCHITECTURES))):
            sys.exit("\n".join(faults))
    print("The PTX is up to date, and assembles for", *(f"sm_{each}" for each in ARCHITECTURES))


if __name__ == "__main__":
    main()
