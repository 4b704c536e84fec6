"""Its effect in a browser is tested in tests/deploy."""

import pytest
from onnx import numpy_helper
from runtime.test_streams import WEIGHTS, signal
from support.graphs import Compiled, graph


@pytest.mark.parametrize(
    ("opset", "reduction"), [(18, "ReduceMax(c, m2)"), (17, "ReduceMax<axes=[-2]>(c)")]
)
def test_a_negative_axis_is_counted_from_the_front(opset, reduction):
    body = f"c = Conv<pads=[3,3]>(x, k7)  y = {reduction}"
    compiled = Compiled(graph(body, "float[B,2,T] x", opset=opset, k7=WEIGHTS["k7"]), grow={"x": 2})
    query = compiled.check({"x": signal(9)}).graph("query").graph
    (node,) = (node for node in query.node if node.op_type == "ReduceMax")
    axes = [numpy_helper.to_array(x) for x in query.initializer if x.name in node.input]
    axes += [attribute.ints for attribute in node.attribute if attribute.name == "axes"]
    assert [list(found) for found in axes] == [[1]]
