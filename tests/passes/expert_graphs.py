"""A mixture of experts as the exporter writes it."""

import numpy as np
from support.graphs import graph

# Each row of `h` meets one of three matrices.
EXPERTS = """
    rows = Reshape(h, flat)  gates = MatMul(rows, router)
    chosen = ArgMax<axis=1, keepdims=0>(gates)  count = Shape(chosen)
    hits = Equal(chosen, numbers)  ones = Cast<to=7>(hits)  sizes = ReduceSum<keepdims=0>(ones, i1)
    keys, order = TopK<largest=0>(chosen, count)  ranks, places = TopK<largest=0>(order, count)
    sorted = Gather(rows, order)  part0, part1, part2 = Split(sorted, sizes)
    e0 = MatMul(part0, w3)  e1 = MatMul(part1, w4)  e2 = MatMul(part2, w5)
    all = Concat<axis=0>(e0, e1, e2)  back = Gather(all, places)
    shape = Shape(h)  m = Reshape(back, shape)
"""
STORED = {
    "flat": [-1, 8],
    "router": np.random.default_rng(0).normal(size=(8, 3)).astype("f4"),
    "numbers": np.arange(3)[:, None],
}


def over_joined_rows(experts=EXPERTS, **stored):
    body = f"h = Concat<axis=1>(a, q) {experts} y = Relu(m)"
    return graph(body, "float[B,A,8] a, float[B,Q,8] q", **STORED | stored)
