from one_pass import around
from support.graphs import joined

from ortkv_passes.frontend.ask_runtime import ask_runtime
from ortkv_passes.ir.graph import FLOAT, Type


def test_an_operator_unknown_to_onnx_gets_its_type():
    before, after = around(ask_runtime, joined("m = com.microsoft.Gelu(h)"))
    assert before.source.foreign_types == {}
    assert after.source.foreign_types == {"m": Type(FLOAT, (1, None, 8))}
