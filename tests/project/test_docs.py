import re
from pathlib import Path

import pytest
import stand_in

ROOT = Path(__file__).parents[2]
PAGES = [
    str(page.relative_to(ROOT))
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run_in_order(page, run_program, tmp_path, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert examples
    monkeypatch.chdir(tmp_path)
    on_gpus = {"launcher": [stand_in.RUN], "CUDA_VISIBLE_DEVICES": "0,1"} if "gpus" in page else {}
    assert run_program("\n".join([*examples, "print('ran')"]), **on_gpus).endswith("ran")
