import pytest
from project import pages


@pytest.mark.parametrize("page", pages.pages(with_vllm=True))
def test_the_code_on_a_page_runs_beside_vllm(page, tmp_path):
    pages.run(page, tmp_path, with_vllm=True, seconds=800)
