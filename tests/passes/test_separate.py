from collections import Counter

import numpy as np
from one_pass import SEQUENCE, around, nodes
from support.graphs import Compiled, graph, joined

from ortkv_passes.ir.stage import Stage
from ortkv_passes.separate.separate import separate
from tools.graphs.oracle import random_feeds


def stages(program):
    return Counter(node.outputs[0].stage for node in nodes(program, op="MatMul"))


def test_row_wise_operators_run_once_on_each_side():
    before, after = around(separate, joined("m = Relu(h)"))
    assert stages(before) == {Stage.QUERIES: 2}
    assert stages(after) == {Stage.ANCHORS: 2, Stage.QUERIES: 2}
    assert not after.stops


def test_an_operator_that_mixes_rows_stops_it():
    _, after = around(separate, joined("m = Softmax<axis=1>(h)"))
    assert stages(after) == {Stage.ANCHORS: 1, Stage.QUERIES: 2}
    assert [stop.origin.op for stop in after.stops] == ["Softmax"]


def test_the_top_values_of_masked_scores_keep_old_rows_apart():
    """Sparse attention: a row sees its three best keys so far."""
    body = """
        k = MatMul(x, w0)  kt = Transpose<perm=[0,2,1]>(k)  s = MatMul(x, kt)
        n = Shape<start=1, end=2>(x)  length = Squeeze(n)  columns = Range(s0, length, s1)
        rows = Unsqueeze(columns, i1)  seen = LessOrEqual(columns, rows)
        masked = Where(seen, s, low)  shape = Shape<end=2>(s)  three = Concat<axis=0>(shape, i3)
        spare = Expand(low, three)  enough = Concat<axis=2>(masked, spare)
        top, places = TopK(enough, i3)  third = Slice(top, i2, i3, i2)
        good = GreaterOrEqual(masked, third)  chosen = And(seen, good)
        sparse = Where(chosen, s, low)  p = Softmax(sparse)  o = MatMul(p, x)  y = MatMul(o, w1)
    """
    model = graph(body, SEQUENCE, low=np.float32(-np.inf))
    compiled = Compiled(model, grow={"x": 1}).check_steps(random_feeds(model, T=12), [2, 1, 6, 3])
    assert not compiled.report["notes"]
