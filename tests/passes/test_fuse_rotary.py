from one_pass import around, ops
from support.graphs import graph

from ortkv_passes.ops.rotary import ROTARY, fuse_rotary


def test_halves_that_are_swapped_and_scaled_become_one_node():
    body = """
        low = Slice(q, i0, i4, m1)  high = Slice(q, i4, i8, m1)  minus = Neg(high)
        turned = Concat<axis=-1>(minus, low)  c = Mul(q, b0)  s = Mul(turned, b1)  y = Add(c, s)
    """
    before, after = around(fuse_rotary, graph(body))
    assert (ops(before, "query")["Mul"], ops(after, "query")["Mul"]) == (2, 0)
    assert ops(after, "query")[ROTARY] == 1
