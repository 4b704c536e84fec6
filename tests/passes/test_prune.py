from one_pass import around, nodes
from support.graphs import graph

from ortkv_passes.partition.prune import prune


def test_only_the_columns_that_are_read_are_computed():
    model = graph("h = MatMul(q, w0)  y = Slice(h, i2, i5, m1)")
    widths = [nodes(p, op="MatMul")[0].outputs[0].shape[-1] for p in around(prune, model)]
    assert widths == [8, 3]
