"""Makes an environment in which PyTorch's CUDA build runs on the stand-in driver.

    .venv/bin/python set_up.py FOLDER

It holds that PyTorch, without NVIDIA's libraries, and takes every other package from `.venv`. Its
`nvidia/` has the stand-in runtime, and an empty shell of each other library that PyTorch links to.
"""

import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

TORCH = "torch==2.11.0"
HEADERS = "nvidia-cuda-runtime==13.0.96", "nvidia-cuda-crt==13.0.88"
RUNTIME = "libcudart.so.13"
HERE = Path(__file__).resolve().parent

# The libraries that `import torch` loads.
LOADED = "c10_cuda", "torch_cpu", "torch_cuda", "torch_global_deps", "torch_nvshmem", "torch_python"
# A symbol's version is its library's name, except with these prefixes.
LIBRARY_BY_PREFIX = {
    "cuFile": "libcufile.so.0",
    "cusparseLt": "libcusparseLt.so.0",
    "nccl": "libnccl.so.2",
    "nvshmem": "libnvshmem_host.so.3",
}


def output_of(*command, given=None):
    return subprocess.run(
        command, input=given, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def install(folder, *requirements):
    pip = sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--no-compile"
    output_of(*pip, "--quiet", "--no-deps", "--upgrade", "--target", folder, *requirements)


def make_environment(folder):
    """Returns its site-packages."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    ours = sysconfig.get_path("purelib")
    (site / "checkout.pth").write_text(f"import site; site.addsitedir({ours!r})\n")
    for name in "peerlane", "pytest":
        script = folder / "bin" / name
        script.write_text(f'#!/bin/sh\nexec "$(dirname "$0")/python" -P -m {name} "$@"\n')
        script.chmod(0o755)
    if not (site / f"{TORCH.replace('==', '-')}.dist-info").exists():
        install(site, TORCH)
    return site


def nvidia_imports(site):
    """For each of NVIDIA's libraries, the symbols that PyTorch needs of it, with their version."""
    imports = {}
    for name in LOADED:
        path = site / "torch" / "lib" / f"lib{name}.so"
        for library in re.findall(
            r"NEEDED.*\[(lib(?:cu|nccl|nv).*)]", output_of("readelf", "-d", path)
        ):
            imports.setdefault(library, {})
        for line in output_of("nm", "--dynamic", "--undefined-only", path).splitlines():
            symbol, _, version = line.split()[-1].partition("@")
            by_prefix = (
                lib for start, lib in LIBRARY_BY_PREFIX.items() if symbol.startswith(start)
            )
            if library := version if version.startswith("libcu") else next(by_prefix, None):
                imports.setdefault(library, {})[symbol] = version
    return imports


def link(library, symbols, *more):
    """Each symbol that `more` does not define becomes a function that says so, and fails."""
    script = library.with_name("version-script")
    script.write_text(f"{max(symbols.values(), default='')} {{ global: *; }};")
    source = 'extern "C" int stand_in_lacks(const char*);\n' + "".join(
        f'extern "C" [[gnu::weak]] int {name}() {{ return stand_in_lacks("{name}"); }}\n'
        for name in symbols
    )
    options = "-shared", "-fPIC", f"-Wl,-soname,{library.name},--version-script,{script}"
    output_of("c++", *options, "-x", "c++", "-", "-x", "none", *more, "-o", library, given=source)


def main(folder):
    site = make_environment(folder)
    # Not into `site`, where PyTorch would find the real runtime beside them.
    install(folder / "headers", *HEADERS)
    libraries, imports = folder / "nvidia", nvidia_imports(site)
    libraries.mkdir(exist_ok=True)
    options = "-std=c++20", "-O2", "-Wall", "-isystem", folder / "headers/nvidia/cu13/include"
    link(libraries / RUNTIME, imports.pop(RUNTIME), *options, *HERE.glob("*.cpp"))
    for name, symbols in imports.items():
        link(libraries / name, symbols, libraries / RUNTIME)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
