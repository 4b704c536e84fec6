from dataclasses import replace

from one_pass import around, nodes, ops
from onnx import TensorProto
from support.graphs import graph

from ortkv_passes import TARGETS
from ortkv_passes.lower.workarounds import widen_float16_views
from ortkv_passes.partition.schedule import schedule

MODEL = graph(
    "k = Neg(a)  x = Concat<axis=1>(k, q)  y = Softmax<axis=1>(x)",
    "float16[1,A,8] a, float16[1,Q,8] q",
    "float16[] y",
)


def test_a_concat_onto_the_cache_is_done_in_float32():
    types = [
        nodes(p, "query", "concat")[0].outputs[0].dtype for p in around(widen_float16_views, MODEL)
    ]
    assert types == [TensorProto.FLOAT16, TensorProto.FLOAT]


def test_a_target_that_does_not_list_it_stays_in_float16():
    _, after = around(schedule, MODEL, replace(TARGETS["portable"], workarounds=(), cache_types={}))
    assert "Cast" not in ops(after, "prime") + ops(after, "query")
