from one_pass import around, ops
from support.graphs import graph

from ortkv_passes.partition.pooling.plan import plan_row_passes


def test_a_mean_over_rows_becomes_a_sum_a_division_and_a_second_pass():
    model = graph("h = MatMul(q, w0)  m = ReduceMean(h, i1)  y = Sub(h, m)")
    before, after = around(plan_row_passes, model)
    assert before.passes is None and after.graphs["query"] == before.graphs["query"]
    assert [each.group for each in after.passes.order] == [0, None, 0]
    first, once, second = (ops(after, each.graph) for each in after.passes.order)
    assert (first["ReduceSum"], once["Div"], second["Sub"], second["ReduceSum"]) == (1, 1, 1, 0)


def test_independent_rows_need_no_passes():
    assert around(plan_row_passes, graph("y = MatMul(q, w0)"))[1].passes is None
