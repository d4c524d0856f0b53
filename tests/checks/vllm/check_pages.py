from pathlib import Path

import pytest
from project import pages

# If an engine fails, this ends the trainer in the background, which would wait for it for ever.
OWN_PROCESSES = "unshare", "--pid", "--kill-child", "--mount-proc"


@pytest.mark.parametrize("page", pages.pages(with_vllm=True))
def test_the_code_on_a_page_runs_beside_vllm(page, tmp_path):
    environment = {"PYTHONPATH": str(Path(__file__).with_name("small"))}
    pages.run(page, tmp_path, with_vllm=True, launcher=OWN_PROCESSES, seconds=800, **environment)
