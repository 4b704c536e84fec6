"""Neighbour searches as exporters write them: centres `c` against points `p`."""

import numpy as np
import onnx
from numpy.typing import ArrayLike

from tools.graphs.build import parse, value_info

DIFFERENCES = "c4 = Unsqueeze(c, two)  p4 = Unsqueeze(p, one)  gap = Sub(c4, p4)\n"
SQUARED = DIFFERENCES + "squares = Pow(gap, power)  d = ReduceSum<keepdims=0>(squares, last)\n"
# What `torch.cdist` computes. No index can reproduce its rounding.
EXPANDED = """
    cc = ReduceSumSquare(c, last)  pt = Transpose<perm=[0,2,1]>(p)  pp = ReduceSumSquare(pt, one)
    cp = MatMul(c, pt)  twice = Mul(cp, power)  both = Add(cc, pp)  d = Sub(both, twice)
"""
NEAREST = "y, i = TopK<largest=0>(d, k)"
POSITIONS = """
    shape = Shape(p)  n = Gather(shape, unit)  positions = Range(origin, n, unit)
"""
FIRST_WITHIN = f"""{POSITIONS}
    inside = LessOrEqual(d, radius)  marked = Where(inside, positions, n)
    y, i = TopK<largest=0>(marked, k)
"""
_STOCK: dict[str, ArrayLike] = {"one": [1], "two": [2], "last": [-1], "origin": 0, "unit": 1}


def search_model(
    body: str = SQUARED + NEAREST,
    *,
    centres: str = "B,Q,3",
    points: str = "B,N,3",
    outputs: str | None = None,
    k: int = 4,
    radius: float = 0.5,
    opset: int = 18,
    **weights: ArrayLike,
) -> onnx.ModelProto:
    """`body` may name `k`, `radius`, `power` and a few small integers, and gives `y` and `i`."""
    outputs = outputs or f"{'int64' if 'marked' in body else 'float'}[] y, int64[] i"
    text = f"g (float[{centres}] c, float[{points}] p) => ({outputs}) {{ {body} }}"
    stock = _STOCK | {"k": np.array([k]), "radius": radius, "power": 2.0}
    return parse(text, weights, stock=stock, opset=opset)


def with_unused_query(model: onnx.ModelProto) -> onnx.ModelProto:
    """With an input `q` that is only returned, so that the whole search can lie in `prime`."""
    model.graph.input.append(value_info("q", np.float32, [1, "R"]))
    model.graph.node.append(onnx.helper.make_node("Neg", ["q"], ["z"]))
    model.graph.output.append(value_info("z", np.float32))
    return model
