"""Products, respelled so that one pattern finds every attention."""

from __future__ import annotations

from ..core import views
from ..core.build import op
from ..core.graph import DOUBLE, FLOAT, Node
from ..rules import axes_of
from .respell import Result, spelling


@spelling("Einsum")
def einsum(node: Node) -> Result:
    """A batched matrix product, under any order of axes."""
    axes = axes_of(node)
    if axes is None or len(node.inputs) != 2:
        return None
    left, right, result = map(list, (*axes.inputs, *axes.outputs))
    batch = [label for label in result if label in left and label in right]
    rows = [label for label in result if label not in right]
    columns = [label for label in result if label not in left]
    summed = [label for label in left if label not in result]
    if None in left + right or not len(rows) == len(columns) == len(summed) == 1:
        return None
    orders = batch + rows + summed, batch + summed + columns
    if set(left) != set(orders[0]) or set(right) != set(orders[1]):
        return None
    a = views.transpose(node.operand(0), [left.index(label) for label in orders[0]])
    b = views.transpose(node.operand(1), [right.index(label) for label in orders[1]])
    if a.dtype not in (FLOAT, DOUBLE) or (a.shape[-1] == 1) != (b.shape[-2] == 1):
        return None
    return views.transpose(op("MatMul", a, b), [(batch + rows + columns).index(x) for x in result])


@spelling("Gemm")
def gemm(node: Node) -> Result:
    """A product of two activations. With a weight it stays, as runtimes prepack that."""
    a, b, added = node.operand(0), node.operand(1), node.optional(2)
    if added is not None and node.attrs.get("beta", 1) != 0:
        return None
    if not b.varies or a.dtype != FLOAT or node.attrs.get("alpha", 1) != 1:
        return None
    a = views.transpose(a, (1, 0)) if node.attrs.get("transA") else a
    return op("MatMul", a, views.transpose(b, (1, 0)) if node.attrs.get("transB") else b)
