import subprocess
import sys
from pathlib import Path


def test_the_rl_loop_matches_its_trainer_after_each_step(tmp_path):
    example = Path(__file__).parents[3] / "examples/vllm/rl_loop.py"
    ended = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "version 4: reward" in ended.stdout
