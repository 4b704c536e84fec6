from one_pass import around
from support.graphs import joined

from ortkv_passes.frontend.convert import inline_functions


def test_a_call_becomes_its_body():
    twice = '<domain: "local", opset_import: ["": 18]> Twice (x) => (y) { y = Add(x, x) }'
    before, after = around(inline_functions, joined("m = local.Twice(h)", functions=twice))
    assert [node.op_type for node in before.source.nodes] == ["Concat", "MatMul", "Twice", "MatMul"]
    assert [node.op_type for node in after.source.nodes] == ["Concat", "MatMul", "Add", "MatMul"]
    assert not after.source.proto.functions
