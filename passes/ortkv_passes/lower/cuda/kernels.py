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

KERNEL_OPSET = 24  # the CUDA provider has no kernel for later versions of Attention
_MULTI_HEAD = "com.microsoft::MultiHeadAttention"
_SWAP = (0, 2, 1, 3)
_HEADS_FIRST = (0, 2, 1, 3, 4, 5)


def causal(q: Tensor, k: Tensor, v: Tensor, scale: float, used: Tensor | None) -> Tensor:
    """The last row sees all keys, or for each of the batch the first `used`."""
    return op("Attention", q, k, v, None, None, None, used, is_causal=1, scale=scale)


def masked(
    q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None, used: Tensor | None = None
) -> Tensor:
    """A row that sees no key gives zeros."""
    if bias is not None:
        batch = bias.shape[0] if q.shape[0] == k.shape[0] else q.shape[0]
        groups = dims.floor_divide(q.shape[1], k.shape[1])
        heads = groups if bias.shape[1] == 1 else q.shape[1]
        shared = (
            batch if q.shape[0] == k.shape[0] else k.shape[0],
            dims.floor_divide(heads, groups),
        )
        bias = _folded(views.broadcast(bias, (batch, heads, q.shape[2], k.shape[2])), shared)
    result = op("Attention", _folded(q, k.shape), k, v, bias, None, None, used, scale=scale)
    return _unfolded(result, q.shape, k.shape)


def unmasked(q: Tensor, k: Tensor, v: Tensor, scale: float, in_step: bool) -> Tensor:
    """MultiHeadAttention needs no transposes, but it has no flash kernel for bfloat16.

    A batch of unknown size gets an If, but not in a step, which could then not be replayed.
    """
    batch, heads = k.shape[:2]
    if not isinstance(heads, int) or q.dtype == TensorProto.BFLOAT16:
        return masked(q, k, v, scale, None)
    folded = _folded(q, k.shape)
    stored = [*map(_by_rows, (k, v))] if k.op == v.op == "transpose" else [k, v]
    name, attrs = ANY_BATCH, dict[str, Any](num_heads=heads, scale=scale)
    if in_step or fits_a_grid(batch):
        name, attrs[Note.TYPES] = _MULTI_HEAD, (Type(q.dtype, (None,) * 3),)
    result = op(name, _by_rows(folded), *stored, **attrs)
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
