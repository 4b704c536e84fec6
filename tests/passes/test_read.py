from one_pass import SEQUENCE, around, nodes, ops
from support.graphs import CROSS, graph, joined

from ortkv_passes.frontend.read import read
from ortkv_passes.ir.stage import Stage


def test_shape_arithmetic_folds_and_moves_become_views():
    body = "n = Shape<start=1, end=2>(a)  m = Slice(h, n, end, i1)"
    _, after = around(read, joined(body, end=[2**62]))
    assert ops(after) == {"input": 2, "constant": 2, "concat": 1, "MatMul": 2, "slice": 1}
    assert repr(after.outputs[0].named.shape) == "(1, q[1], 8)"


def test_each_tensor_has_the_stage_of_its_latest_input():
    _, after = around(read, graph(CROSS))
    stages = [node.outputs[0].stage for node in nodes(after, op="MatMul")]
    assert stages == [Stage.ANCHORS, Stage.ANCHORS, Stage.QUERIES, Stage.QUERIES]


def test_a_split_input_is_a_concat_of_two():
    _, after = around(read, graph("y = Relu(x)", SEQUENCE), split={"x": 1})
    (joint,) = nodes(after, op="concat")
    assert [x.stage for x in joint.operands] == [Stage.ANCHORS, Stage.QUERIES]
