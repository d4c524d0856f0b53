import subprocess
import sys


def test_a_short_soak_of_everything():
    soak = ["env", "CUDA_VISIBLE_DEVICES=", sys.executable, "-m", "faults.soak", "--seconds=2"]
    ended = subprocess.run(soak, capture_output=True, text=True, timeout=110)
    assert ended.returncode == 0, ended.stderr


def test_a_short_soak_of_ranks_and_workers():
    soak = ["env", "CUDA_VISIBLE_DEVICES=", sys.executable, "-m", "versions.soak", "--mishaps=24"]
    ended = subprocess.run(soak, capture_output=True, text=True, timeout=110)
    assert ended.returncode == 0, ended.stderr
