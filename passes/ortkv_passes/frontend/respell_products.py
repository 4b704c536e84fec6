"""Products, respelled so that one pattern finds every attention."""

from collections.abc import Hashable
from itertools import dropwhile

from ..ir import views
from ..ir.build import op
from ..ir.constants import scalar
from ..ir.graph import DOUBLE, FLOAT, Node, Tensor
from ..ir.registry import axes_of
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
    if None in left + right or len(summed) != 1 or not rows or not columns:
        return None
    if set(left) != {*batch, *rows, *summed} or set(right) != {*batch, *summed, *columns}:
        return None
    batch += rows[:-1] + columns[:-1]  # the other operand broadcasts along these
    a = _arranged(node.operand(0), left, [*batch, rows[-1], *summed])
    b = _arranged(node.operand(1), right, [*batch, *summed, columns[-1]])
    if a.dtype not in (FLOAT, DOUBLE) or (a.shape[-1] == 1) != (b.shape[-2] == 1):
        return None
    order = [*batch, rows[-1], columns[-1]]
    return views.transpose(op("MatMul", a, b), [order.index(label) for label in result])


def _arranged(x: Tensor, labels: list[Hashable], order: list[Hashable]) -> Tensor:
    """x with its axes in that order, and an axis of length 1 for each inner label that it lacks."""
    order = list(dropwhile(lambda label: label not in labels, order))
    moved = views.transpose(x, [labels.index(label) for label in order if label in labels])
    return views.reshape(moved, [x.shape[labels.index(n)] if n in labels else 1 for n in order])


@spelling("Gemm")
def gemm(node: Node) -> Result:
    """A product of two activations. With a weight it stays, as runtimes prepack that."""
    a, b, added = node.operand(0), node.operand(1), node.optional(2)
    if added is not None and node.attrs.get("beta", 1) != 0:
        return None
    if b.is_constant or a.dtype != FLOAT or node.attrs.get("alpha", 1) != 1:
        return None
    a = views.transpose(a, (1, 0)) if node.attrs.get("transA") else a
    return op("MatMul", a, views.transpose(b, (1, 0)) if node.attrs.get("transB") else b)


@spelling("com.microsoft::FusedMatMul com.microsoft::TransposeMatMul")
def fused_matmul(node: Node) -> Result:
    """ONNX Runtime's optimizer folds an attention's transposes and scale into its products."""
    attrs, operands = node.attrs, []
    moves_batch = attrs.get("transBatchA") or attrs.get("transBatchB")
    if (node.operand(1).is_constant and not moves_batch) or min(x.rank for x in node.operands) < 2:
        return None
    for x, side in zip(node.operands, "AB", strict=True):
        perm = list(range(x.rank))
        if attrs.get(f"transBatch{side}"):
            perm = [*perm[1:-1], 0, perm[-1]]
        if attrs.get(f"trans{side}"):
            perm = [*perm[:-2], perm[-1], perm[-2]]
        operands.append(views.transpose(x, perm))
    product = op("MatMul", *operands)
    return op("Mul", product, scalar(node.graph, attrs.get("alpha", 1), product.dtype))
