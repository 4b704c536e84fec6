import numpy as np
from one_pass import SEQUENCE, around, ops
from support.graphs import graph

from ortkv_passes.canonical.masks import simplify_masks


def test_a_stored_triangle_becomes_a_comparison_of_positions():
    body = """
        n = Shape<start=1, end=2>(x)  square = Concat<axis=0>(n, n)
        mask = Slice(triangle, corner, square)  y = MatMul(mask, x)
    """
    model = graph(body, SEQUENCE, triangle=np.tri(16, dtype="f4"), corner=[0, 0])
    before, after = around(simplify_masks, model, split={"x": 1})
    assert (ops(before)["slice"], ops(before)["LessOrEqual"]) == (2, 0)
    assert (ops(after)["slice"], ops(after)["LessOrEqual"]) == (0, 1)
