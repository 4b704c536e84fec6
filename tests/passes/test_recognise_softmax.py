from one_pass import around, ops
from support.graphs import joined

from ortkv_passes.canonical.softmax import recognise_softmax


def test_a_softmax_written_out_becomes_the_operator():
    body = """
        top = ReduceMax(h, m1)  shifted = Sub(h, top)  e = Exp(shifted)
        total = ReduceSum(e, m1)  m = Div(e, total)
    """
    before, after = around(recognise_softmax, joined(body))
    assert set(ops(before)) - set(ops(after)) == {"ReduceMax", "Sub", "Exp", "ReduceSum", "Div"}
    assert ops(after)["Softmax"] == 1
