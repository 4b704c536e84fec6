"""Fused operators that hide an attention, a position or a Concat."""

import math
from collections.abc import Sequence

import ml_dtypes
from onnx import helper

from ..ir import dims, views
from ..ir.build import build, cast, op
from ..ir.constants import iota, scalar
from ..ir.graph import BOOL, DOUBLE, FLOAT, FLOATS, Node, Tensor
from ..ir.stage import Stage
from ..ops.attention.neutral import Blind, attention
from ..rules.linear import has_window
from .respell import Result, pieces, spelling


def with_heads(x: Tensor, heads: int) -> Tensor:
    if x.rank == 3:
        x = views.reshape(x, (*x.shape[:2], heads, dims.floor_divide(x.shape[2], heads)))
        x = views.transpose(x, (0, 2, 1, 3))
    return cast(x, FLOAT)


def without_heads(x: Tensor) -> Tensor:
    batch, heads, rows, width = x.shape
    return views.reshape(views.transpose(x, (0, 2, 1, 3)), (batch, rows, heads * width))


def has_rows(past: Tensor | None) -> bool:
    """An empty past is as good as none."""
    return past is not None and 0 not in past.shape


def hide_unless(visible: Tensor) -> Tensor:
    graph = visible.graph
    return op("Where", visible, scalar(graph, 0, FLOAT), scalar(graph, -math.inf, FLOAT))


def _fused(
    node: Node, qkv: Sequence[Tensor], heads: tuple[int, int], mask: Tensor | None, causal: bool
) -> list[Tensor] | None:
    """The result, and then the keys and the values as the operator presents them."""
    q = with_heads(qkv[0], heads[0])
    k, v = (with_heads(x, heads[1]) for x in qkv[1:])
    if not isinstance(width := q.shape[3], int):
        return None
    rows, columns, bias = q.shape[2], k.shape[2], None
    if mask is not None:
        if node.graph.lengths.broadcast(mask.shape[-1], columns) and mask.shape[-1] != columns:
            return None  # a short mask is padded, not broadcast
        bias = views.with_rank(hide_unless(mask) if mask.dtype == BOOL else cast(mask, FLOAT), 4)
    if causal:
        own = views.reshape(iota(node.graph, 0, rows), (1, 1, rows, 1))
        past = hide_unless(op("LessOrEqual", iota(node.graph, 0, columns), own))
        bias = past if bias is None else op("Add", bias, past)
    zeros = node.op == "Attention" or k.reads(Stage.OLD_ROWS)
    attrs = {"scale": node.attrs.get("scale") or width**-0.5, "cap": node.attrs.get("softcap")}
    attrs["blind"] = (Blind.ZEROS if zeros else Blind.NAN).value
    dtype = node.operand(0).dtype
    result, k, v = (cast(x, dtype) for x in (attention(q, k, v, bias, **attrs), k, v))
    result = result if node.operand(0).rank == 4 else without_heads(result)
    if node.op == "com.microsoft::Attention" and node.output_count > 1:
        pair = [views.with_rank(x, 5) for x in (k, v)]
        return [result, views.concat(pair, 0)] if k.shape == v.shape else None
    return [result, k, v][: node.output_count]


def _has_more(node: Node, pasts: int) -> bool:
    """Whether it has a past at that input or the next, any later input, or gives its scores."""
    given = node.inputs[pasts : pasts + 2]
    return any(map(has_rows, given)) or any(node.inputs[pasts + 2 :]) or node.output_count > 3


@spelling("Attention")
def standard_attention(node: Node) -> Result:
    attrs = node.attrs
    known = {"q_num_heads", "kv_num_heads", "is_causal", "scale", "softmax_precision", "softcap"}
    others = (value for name, value in attrs.items() if name not in known and value != -1)
    special = any(others) or attrs.get("softcap", 0) < 0 or has_window(node)
    if special or _has_more(node, pasts=4) or node.operand(0).dtype == DOUBLE:
        return None
    heads = attrs.get("q_num_heads", 0), attrs.get("kv_num_heads", 0)
    mask = node.optional(3)
    if mask is not None and mask.dtype in FLOATS and not mask.reads(Stage.OLD_ROWS):
        # To ONNX Runtime, a row that holds only the type's minimum sees no key.
        lowest = ml_dtypes.finfo(helper.tensor_dtype_to_np_dtype(mask.dtype)).min
        seen = op("Greater", mask, scalar(node.graph, lowest, mask.dtype))
        mask = op("Where", seen, mask, scalar(node.graph, -math.inf, mask.dtype))
    return _fused(node, node.operands[:3], heads, mask, bool(attrs.get("is_causal")))


def _contrib_attention(node: Node, qkv: Sequence[Tensor]) -> Result:
    """Both of ONNX Runtime's attentions have their padding mask before the bias, input 5."""
    padding = node.optional(3 if node.op == "com.microsoft::Attention" else 4)
    bias = node.optional(5)
    causal, keys = bool(node.attrs.get("unidirectional")), qkv[1].shape[-2]
    if _has_more(node, pasts=6) or (causal and qkv[0].shape[1] != keys):
        return None
    if padding is not None:
        # The kernel overwrites padding by causality, or not. That shows in rows that see no key,
        # which only a growing cache leaves unspecified.
        if padding.rank not in (2, 3) or (causal and not qkv[1].reads(Stage.OLD_ROWS)):
            return None
        node.graph.lengths.equate(padding.shape[-1], keys)
        penalty = scalar(node.graph, node.attrs.get("mask_filter_value", -1e4), FLOAT)
        seen = op("Greater", padding, scalar(node.graph, 0, padding.dtype))
        added = op("Where", seen, scalar(node.graph, 0, FLOAT), penalty)
        added = views.reshape(added, (padding.shape[0], 1, *(1, *padding.shape[1:])[-2:]))
        bias = added if bias is None else op("Add", added, cast(bias, FLOAT))
    return _fused(node, qkv, (node.attrs["num_heads"],) * 2, bias, causal)


@spelling("com.microsoft::MultiHeadAttention")
def multi_head_attention(node: Node) -> Result:
    qkv = [x for x in node.inputs[:3] if x is not None]
    if [x.rank for x in qkv] not in ([3, 3, 3], [3, 4, 4]):
        return None
    widths = [x.shape[-1] * (x.shape[1] if x.rank == 4 else 1) for x in qkv]
    if dims.static(widths) is None:
        return None
    if bias := node.optional(3):
        biases = pieces(bias, bias.rank - 1, widths)
        # Keys and values that come in heads are a cache, which had its bias already.
        qkv = [op("Add", x, b) if x.rank == 3 else x for x, b in zip(qkv, biases, strict=True)]
    return _contrib_attention(node, qkv)


@spelling("com.microsoft::Attention")
def packed_attention(node: Node) -> Result:
    width = node.operand(1).shape[1]
    special = node.attrs.get("do_rotary") or node.attrs.get("past_present_share_buffer")
    if has_rows(node.optional(4)) or special or not isinstance(width, int):
        return None
    packed = op("MatMul", node.operand(0), node.operand(1))
    packed = op("Add", packed, bias) if (bias := node.optional(2)) else packed
    sizes = node.attrs.get("qkv_hidden_sizes", (width // 3,) * 3)
    return _contrib_attention(node, pieces(packed, packed.rank - 1, sizes))


@spelling("com.microsoft::RotaryEmbedding")
def rotary_from_offset(node: Node) -> Result:
    """One position stands for that of the first row. Give every row its own."""
    x, first, *tables = node.operands
    if dims.product(first.shape) != 1:
        if first.rank == 2 and not node.attrs.get("is_packed_batching"):
            for pair in zip(first.shape, (x.shape[0], x.shape[-2]), strict=True):
                node.graph.lengths.equate(*pair)
        return None
    rows = x.shape[-2]
    positions = op("Add", iota(node.graph, 0, rows), views.reshape(first, (1, 1)))
    positions = views.broadcast(positions, (x.shape[0], rows))
    return build(node.graph, node.op, [x, positions, *tables], node.attrs)


@spelling("com.microsoft::QLinearConcat")
def quantized_concat(node: Node) -> Result:
    target, parts = node.operands[:2], []
    for index in range(2, len(node.inputs), 3):
        x, *own = node.operands[index : index + 3]
        parts.append(
            x if own == target else op("QuantizeLinear", op("DequantizeLinear", x, *own), *target)
        )
    return views.concat(parts, node.attrs["axis"] % parts[0].rank)
