"""Calls of ONNX Runtime's fused attention kernels, on `[batch, heads, rows, width]`.

The kernels want one batch for queries and keys, and only flash attention reads grouped heads in
place. So the queries that share some keys become further rows of one head.
"""

from typing import Any

from onnx import TensorProto

from ...ir import dims, views
from ...ir.attributes import Note
from ...ir.build import op
from ...ir.dims import Dim, Shape
from ...ir.graph import Tensor, Type
from ...ops.attention.any_batch import ANY_BATCH, fits_a_grid
from .opset import has_standard_attention

_MULTI_HEAD = "com.microsoft::MultiHeadAttention"
_SWAP = (0, 2, 1, 3)
_HEADS_FIRST = (0, 2, 1, 3, 4, 5)


def causal(q: Tensor, k: Tensor, v: Tensor, scale: float, used: Tensor | None) -> Tensor:
    """The last row sees all keys, or for each of the batch the first `used`."""
    return op("Attention", q, k, v, None, None, None, used, is_causal=1, scale=scale)


def masked(
    q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None, used: Tensor | None = None
) -> Tensor:
    """Without `has_standard_attention`, all keys must be in use and their count a multiple of 4."""
    if bias is not None:
        count, groups = _sharing(q.shape, k.shape)
        front = (
            bias.shape[0] if count == 1 else k.shape[0],
            1 if bias.shape[1] == 1 else k.shape[1],
        )
        whole = (front[0] if count == 1 else q.shape[0], front[1] * groups, q.shape[2], k.shape[2])
        bias = _folded(views.broadcast(bias, whole), front)
    if not has_standard_attention(q.graph):
        return _multi_head(_MULTI_HEAD, q, k, v, scale, bias)
    result = op("Attention", _folded(q, k.shape), k, v, bias, None, None, used, scale=scale)
    return _unfolded(result, q.shape, k.shape)


def unmasked(q: Tensor, k: Tensor, v: Tensor, scale: float, in_step: bool) -> Tensor:
    """MultiHeadAttention needs no transposes, but it has no flash kernel for bfloat16.

    A batch of unknown size gets an If, but not in a step, which could then not be replayed.
    """
    if not isinstance(k.shape[1], int) or q.dtype == TensorProto.BFLOAT16:
        return masked(q, k, v, scale, None)
    name = _MULTI_HEAD if in_step or fits_a_grid(k.shape[0]) else ANY_BATCH
    return _multi_head(name, q, k, v, scale, None)


def _multi_head(
    name: str, q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None
) -> Tensor:
    folded, (batch, heads) = _folded(q, k.shape), k.shape[:2]
    stored = [*map(_by_rows, (k, v))] if k.op == v.op == "transpose" else [k, v]
    attrs: dict[str, Any] = {"num_heads": heads, "scale": scale}
    if name == _MULTI_HEAD:
        attrs[Note.TYPES] = (Type(q.dtype, (None,) * 3),)
    result = op(name, _by_rows(folded), *stored, None, None, bias, **attrs)
    result = views.reshape(result, (batch, folded.shape[2], heads, v.shape[3]))
    return _unfolded(views.transpose(result, _SWAP), q.shape, k.shape)


def _by_rows(x: Tensor) -> Tensor:
    batch, heads, rows, width = x.shape
    return views.reshape(views.transpose(x, _SWAP), (batch, rows, heads * width))


def _sharing(queries: Shape, keys: Shape) -> tuple[Dim, Dim]:
    """How many of the batch, and how many heads, read each set of keys."""
    return dims.floor_divide(queries[0], keys[0]), dims.floor_divide(queries[1], keys[1])


def _folded(x: Tensor, keys: Shape) -> Tensor:
    (count, groups), (rows, width) = _sharing(x.shape, keys), x.shape[2:]
    if count != 1:
        x = views.reshape(x, (keys[0], count, keys[1], groups, rows, width))
        x = views.transpose(x, _HEADS_FIRST)
    return views.reshape(x, (*keys[:2], count * groups * rows, width))


def _unfolded(x: Tensor, queries: Shape, keys: Shape) -> Tensor:
    (count, groups), width = _sharing(queries, keys), x.shape[3]
    if count != 1:
        x = views.reshape(x, (*keys[:2], count, groups, queries[2], width))
        x = views.transpose(x, _HEADS_FIRST)
    return views.reshape(x, (*queries[:3], width))
