"""Runs the code on a page of the manual, as a reader would.

- A `python` block whose first line is a comment with a file's name is saved under that name.
- The other `python` blocks run in order, as one program.
- Then the lines of `console` blocks that begin with `$ ` run in a shell.
- A block right after `<!-- needs vLLM -->` is left to `make test-vllm`.
- `py` and `sh` blocks are not run.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_BLOCK = re.compile(r"^(<!-- needs vLLM -->\n+)?```(python|console)\n(.*?)^```", re.M | re.S)


def _blocks(page, with_vllm):
    found = _BLOCK.findall((ROOT / page).read_text())
    return [(language, code) for mark, language, code in found if with_vllm == bool(mark)]


def pages(with_vllm=False):
    every = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    return [str(page.relative_to(ROOT)) for page in every if _blocks(page, with_vllm)]


def run(page, folder, *, with_vllm=False, launcher=(), seconds=100, **environment):
    """Returns what the page's code has written to standard error. It has to end well."""
    program, commands = [], []
    for language, code in _blocks(page, with_vllm):
        if language == "console":
            commands += re.findall(r"^\$ (.*)", code, re.M)
        elif name := re.match(r"# ([\w.]+\.(?:py|txt))\b", code):
            (folder / name[1]).write_text(code)
        else:
            program.append(code)
    if program:
        (folder / "page.py").write_text("\n".join(program))
        commands.insert(0, "python page.py")
    assert commands, "nothing on the page runs its files"
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    shell = ["timeout", "--kill-after=5", str(seconds), "bash", "-ec", "\n".join(commands)]
    ended = subprocess.run(
        [*launcher, *shell],
        cwd=folder,
        env=os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"} | environment,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "Traceback" not in ended.stderr, ended.stderr  # of a command in the background
    return ended.stderr
