import numpy as np
import pytest
from one_pass import CUDA, around, ops
from support.graphs import graph

from ortkv_passes.lower.cuda.rotary import use_rotary_embedding

BODY = """
    low = Slice(q, i0, i4, m1)  high = Slice(q, i4, i8, m1)  minus = Neg(high)
    turned = Concat<axis=-1>(minus, low)
    one = MatMul(q, u)  other = MatMul(q, v)  angles = Concat<axis=-1>(one, {second})
    cos = Cos(angles)  sin = Sin(angles)  c = Mul(q, cos)  s = Mul(turned, sin)  y = Add(c, s)
"""


@pytest.mark.parametrize(("second", "fused"), [("one", 1), ("other", 0)])
def test_only_pairs_that_share_an_angle_are_fused(second, fused):
    u, v = np.random.default_rng(0).normal(size=(2, 8, 4)).astype("f4")
    _, after = around(use_rotary_embedding, graph(BODY.format(second=second), u=u, v=v), CUDA)
    assert ops(after, "query")["RotaryEmbedding"] == fused
