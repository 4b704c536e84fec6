import numpy as np
from one_pass import DECODER, SEQUENCE, around, ops
from support.graphs import Compiled, graph, joined

from ortkv_passes.canonical.softmax import recognise_softmax
from tools.graphs.oracle import random_feeds


def test_a_softmax_written_out_becomes_the_operator():
    body = """
        top = ReduceMax(h, m1)  shifted = Sub(h, top)  e = Exp(shifted)
        total = ReduceSum(e, m1)  m = Div(e, total)
    """
    before, after = around(recognise_softmax, joined(body))
    assert set(ops(before)) - set(ops(after)) == {"ReduceMax", "Sub", "Exp", "ReduceSum", "Div"}
    assert ops(after)["Softmax"] == 1


SINKS = DECODER.replace("y = ", "o = ") + (
    "total = ReduceLogSumExp<keepdims=0>(masked, m1)  lead = Sub(total, sink)"
    " share = Sigmoid(lead)  column = Unsqueeze(share, {axis})  y = Mul(o, column)"
)


def test_a_sink_that_scales_the_result_becomes_a_logit():
    model = graph(SINKS.replace("{axis}", "i2"), SEQUENCE, sink=np.float32([0.7]))
    _, after = around(recognise_softmax, model, grow={"x": 1})
    assert not {"ReduceLogSumExp", "Sigmoid"} & set(ops(after))
    compiled = Compiled(model, grow={"x": 1}).check_steps(random_feeds(model, T=9), [4, 1, 4])
    assert "CachedAttention" in compiled.operators("query")


def test_a_share_that_scales_the_columns_is_no_sink():
    model = graph(SINKS.replace("{axis}", "i1"), "float[1,8,8] x", sink=np.float32([0.7]))
    _, after = around(recognise_softmax, model, query={"x": None})
    assert "ReduceLogSumExp" in ops(after)
