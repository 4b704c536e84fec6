"""Products and fused attention, respelled so that one pattern finds every attention."""

from __future__ import annotations

import math

from ..core import dims, views
from ..core.build import attention, cast, op
from ..core.constants import iota, scalar
from ..core.graph import BOOL, DOUBLE, FLOAT, Node, Tensor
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


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if x.rank == 3:
        x = views.reshape(x, (*x.shape[:2], heads, dims.floor_divide(x.shape[2], heads)))
        x = views.transpose(x, (0, 2, 1, 3))
    return cast(x, FLOAT)


def _hide_unless(visible: Tensor) -> Tensor:
    graph = visible.graph
    return op("Where", visible, scalar(graph, 0, FLOAT), scalar(graph, -math.inf, FLOAT))


def _fused(node: Node, heads: tuple[int, int], mask: Tensor | None, causal: bool) -> Result:
    q = _with_heads(node.operand(0), heads[0])
    k, v = (_with_heads(node.operand(index), heads[1]) for index in (1, 2))
    if not isinstance(width := q.shape[3], int):
        return None
    rows, columns, bias = q.shape[2], k.shape[2], None
    if mask is not None:
        if node.graph.lengths.broadcast(mask.shape[-1], columns) and mask.shape[-1] != columns:
            return None  # a short mask is padded, not broadcast
        bias = views.with_rank(_hide_unless(mask) if mask.dtype == BOOL else cast(mask, FLOAT), 4)
    if causal:
        own = views.reshape(iota(node.graph, 0, rows), (1, 1, rows, 1))
        past = _hide_unless(op("LessOrEqual", iota(node.graph, 0, columns), own))
        bias = past if bias is None else op("Add", bias, past)
    result = cast(
        attention(q, k, v, bias, node.attrs.get("scale") or width**-0.5), node.operand(0).dtype
    )
    if node.operand(0).rank == 4:
        return result
    batch, count, _, width_out = result.shape
    return views.reshape(views.transpose(result, (0, 2, 1, 3)), (batch, rows, count * width_out))


@spelling("Attention")
def standard_attention(node: Node) -> Result:
    attrs = node.attrs
    known = {"q_num_heads", "kv_num_heads", "is_causal", "scale", "softmax_precision"}
    special = any(value for name, value in attrs.items() if name not in known and value != -1)
    if special or node.output_count > 1 or any(node.inputs[4:]) or node.operand(0).dtype == DOUBLE:
        return None
    heads = attrs.get("q_num_heads", 0), attrs.get("kv_num_heads", 0)
    return _fused(node, heads, node.optional(3), bool(attrs.get("is_causal")))


@spelling("com.microsoft::MultiHeadAttention")
def multi_head_attention(node: Node) -> Result:
    plain = all((tensor := node.optional(index)) and tensor.rank == 3 for index in range(3))
    if not plain or node.output_count > 1 or any(node.inputs[3:5]) or any(node.inputs[6:]):
        return None
    causal = bool(node.attrs.get("unidirectional"))
    if causal and node.operand(0).shape[1] != node.operand(1).shape[1]:
        return None
    return _fused(node, (node.attrs["num_heads"],) * 2, node.optional(5), causal)
