"""Each example checks its own result, so ending well is the test."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/*.py"))


@pytest.mark.slow
@pytest.mark.timeout(600)  # the first run downloads a model
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs_anywhere_and_leaves_nothing(example, tmp_path):
    if "transformers" in example.read_text() and not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    # PyTorch's idle threads spin, which takes the cores from an example's other processes.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    ended = subprocess.run(
        [sys.executable, example],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=590,
    )
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout
    assert "Traceback" not in ended.stderr
    assert not list(tmp_path.iterdir())
