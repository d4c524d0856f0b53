from defusedxml import ElementTree

from benchmarks import chart
from benchmarks.timing import HEADER, Row


def test_the_chart_and_the_readme_show_the_benchmarks_present_figures():
    page, remedy = chart.PAGE.read_text(), "run python -m benchmarks.chart"
    assert chart.CHART.read_text() == chart.chart(page), remedy
    for job in chart.FIGURES:
        assert chart.figure(job) in chart.README.read_text(), remedy


def test_a_loss_is_shown_against_the_first_peer_listed():
    work = chart.CHARTED[0]
    rows = Row(work, "1 GB/s", "`a<b>`", "4 GB/s", 0.25), Row(work, "1 GB/s", "c", "0.5 GB/s", 2)
    page = "\n".join(["Measured on a toy: Linux.", *HEADER, *map(str, rows), ""])
    texts = set(ElementTree.fromstring(chart.chart(page)).itertext())
    assert {"against a<b>", "0.25\N{MULTIPLICATION SIGN}"} <= texts
