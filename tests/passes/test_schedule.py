from one_pass import around, nodes
from support.graphs import graph

from ortkv_passes.partition.schedule import schedule


def test_one_branch_is_finished_before_the_next_begins():
    body = "s = Sin(q)  c = Cos(q)  r = Relu(s)  c2 = Abs(c)  c3 = Neg(c2)  y = Add(r, c3)"
    before, after = around(schedule, graph(body))
    assert [node.op for node in nodes(before, "query")][1:3] == ["Sin", "Cos"]
    order = [node.op for node in after.graphs["query"].order]
    assert order == ["input", "Cos", "Abs", "Neg", "Sin", "Relu", "Add"]
