import pytest
import stand_in
from project import pages


@pytest.mark.parametrize("page", pages.pages())
def test_the_code_on_a_page_runs(page, tmp_path):
    gpus = {"launcher": [stand_in.RUN], "CUDA_VISIBLE_DEVICES": "0,1"}
    machine = gpus if page == "docs/gpus.md" else {"CUDA_VISIBLE_DEVICES": ""}
    assert "Warning" not in pages.run(page, tmp_path, **machine)
