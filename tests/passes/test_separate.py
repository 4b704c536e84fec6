from collections import Counter

from one_pass import around, nodes
from support.graphs import joined

from ortkv_passes.ir.stage import Stage
from ortkv_passes.separate.separate import separate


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
