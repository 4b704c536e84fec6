import pytest
from one_pass import around
from support.graphs import Compiled, joined

from ortkv_passes.frontend.convert import inline_functions


def test_a_call_becomes_its_body():
    twice = '<domain: "local", opset_import: ["": 18]> Twice (x) => (y) { y = Add(x, x) }'
    before, after = around(inline_functions, joined("m = local.Twice(h)", functions=twice))
    assert [node.op_type for node in before.source.nodes] == ["Concat", "MatMul", "Twice", "MatMul"]
    assert [node.op_type for node in after.source.nodes] == ["Concat", "MatMul", "Add", "MatMul"]
    assert not after.source.proto.functions


@pytest.mark.parametrize("given", ["", "<outer=2>"])
def test_a_default_applies_where_the_calling_function_has_nothing_to_pass_on(given):
    head = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    functions = f"""{head} Inner <axis: int = 1> (x) => (y) {{ y = Softmax<axis: int = @axis>(x) }}
        {head} Outer <outer> (x) => (y) {{ y = local.Inner<axis: int = @outer>(x) }}"""
    model = joined(f"m = local.Outer{given}(h)", functions=functions)
    Compiled(model).check_lengths([(5, 3)])


@pytest.mark.parametrize(("domain", "name"), [("", "Relu"), ("com.microsoft", "Gelu")])
def test_an_operator_of_onnx_runtime_wins_over_a_function_of_its_name(domain, name):
    function = f'<domain: "{domain}", opset_import: ["": 18]> {name} (x) => (y) {{ y = Neg(x) }}'
    call = f"{domain}.{name}".lstrip(".")
    Compiled(joined(f"m = {call}(h)", functions=function)).check_lengths([(5, 3)])
