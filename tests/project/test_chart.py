from defusedxml import ElementTree

from benchmarks import chart
from benchmarks.timing import HEADER, Row


def test_the_chart_and_the_readme_show_the_benchmarks_present_figures():
    page, remedy = chart.PAGE.read_text(), "run python -m benchmarks.chart"
    assert chart.CHART.read_text() == chart.chart(page), remedy
    assert chart.README.read_text().split(chart.MARKER)[1] == chart.headlines(page), remedy


def test_a_loss_is_shown_against_the_first_peer_listed():
    work = chart.HEADLINES[0]
    rows = Row(work, "1 GB/s", "`a<b>`", "4 GB/s", 0.25), Row(work, "1 GB/s", "c", "0.5 GB/s", 2)
    page = "\n".join(["Measured on a toy: Linux.", *HEADER, *map(str, rows), ""])
    assert f"| {work} | 1 GB/s | `a<b>` | 0.25" in chart.headlines(page)
    assert "against a<b>" in ElementTree.fromstring(chart.chart(page)).itertext()
