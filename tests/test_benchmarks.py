"""That the benchmarks cover every op and notice a wrong peer. Nothing here depends on speed."""

import numpy as np
import pytest

import arrayops as ao
from benchmarks import cases, measure, peers, report


@pytest.fixture
def bench():
    return measure.Bench(np, copy_bytes=4096, burst_seconds=0)


def test_every_op_reaches_the_table_and_the_chart(bench, tmp_path):
    by_op = {case.op: case for case in cases.main_cases(shrink=4096)}
    assert sorted(by_op) == sorted(ao.__all__)
    rivals = [peers.hand_written(np, bench.wait)]
    measurements = [bench.measure(case, rivals) for case in by_op.values()]
    page = report.main_page("Title", "Setting", measurements, first_calls={})
    report.draw_chart(tmp_path / "chart.svg", "Setting", measurements)
    chart = (tmp_path / "chart.svg").read_text(encoding="utf-8")
    for op in by_op:
        assert f"| `{op}` |" in page
        assert f"{op}: " in chart


@pytest.mark.parametrize("form", [lambda x, dout: x * dout, lambda x, dout: x * np.nan])
def test_a_peer_that_computes_something_else_is_caught(bench, form):
    wrong = peers.Peer("Wrong", "", {"abs_grad": [form]}, bench.wait)
    with pytest.raises(AssertionError, match="Wrong disagrees on abs_grad"):
        bench.measure(cases.on_vectors("abs_grad", (100,)), [wrong])
