from dataclasses import replace

import pytest
from one_pass import around, ops
from onnx import TensorProto
from support.graphs import CROSS, graph

from ortkv_passes import TARGETS
from ortkv_passes.ir.graph import FLOAT, INT64
from ortkv_passes.ops.attention.neutral import ATTENTION
from ortkv_passes.partition.cut import cut

FLOAT16 = TensorProto.FLOAT16


def test_what_needs_only_anchors_moves_to_prime():
    before, after = around(cut, graph(CROSS))
    assert (ops(before)["MatMul"], ops(after, "prime")["MatMul"]) == (2, 2)
    assert set(ops(after, "query")) == {"input", "reshape", ATTENTION}
    assert [x.dtype for x in after.cache] == [FLOAT, FLOAT, INT64]


@pytest.mark.parametrize(("held_as", "stored"), [({FLOAT16: FLOAT}, FLOAT), ({}, FLOAT16)])
def test_the_target_chooses_the_element_type(held_as, stored):
    model = graph("k = Neg(a)  y = Add(q, k)", "float16[1,1,8] a, float16[1,Q,8] q", "float16[] y")
    _, after = around(cut, model, replace(TARGETS["portable"], cache_types=held_as))
    assert [x.dtype for x in after.cache] == [stored]
