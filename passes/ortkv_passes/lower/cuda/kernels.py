"""Calls of ONNX Runtime's fused attention kernels, on `[batch, heads, rows, width]`.

The kernels want one batch for queries and keys, and only flash attention reads grouped heads in
place. So the queries that share some keys become further rows of one head.
"""

from typing import Any, NamedTuple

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


class Scoring(NamedTuple):
    """What becomes of a product before its bias. Only the standard Attention has a soft cap."""

    scale: float
    cap: float | None = None

    @property
    def attributes(self) -> dict[str, float]:
        return {"scale": self.scale} | ({"softcap": self.cap} if self.cap else {})


def causal(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, used: Tensor | None) -> Tensor:
    """The last row sees all keys, or for each of the batch the first `used`."""
    return _standard(q, k, v, None, used, is_causal=1, **scoring.attributes)


def masked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Scoring,
    bias: Tensor | None,
    used: Tensor | None = None,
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
        result = _multi_head(_MULTI_HEAD, _folded(q, k.shape), k, v, scoring.scale, bias)
    else:
        result = _standard(_folded(q, k.shape), k, v, bias, used, **scoring.attributes)
    return _unfolded(result, q.shape, k.shape)


def unmasked(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, in_step: bool) -> Tensor:
    """MultiHeadAttention needs no transposes, but it has no cap, and no flash for bfloat16.

    A batch of unknown size gets an If, but not in a step, which could then not be replayed.
    """
    if q.dtype == TensorProto.BFLOAT16 or scoring.cap:
        return masked(q, k, v, scoring, None)
    name = _MULTI_HEAD if in_step or fits_a_grid(k.shape[0] * _moved(k.shape)) else ANY_BATCH
    result = _multi_head(name, _folded(q, k.shape), k, v, scoring.scale, None)
    return _unfolded(result, q.shape, k.shape)


def _standard(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, used: Tensor | None, **attrs: Any
) -> Tensor:
    shape, keys = (*q.shape[:3], v.shape[3]), k.shape
    operands = [x and _with_fixed_heads(x, keys) for x in (q, k, v, bias)]
    used = used and views.repeat(used, 0, keys[0], _moved(keys))
    return views.reshape(op("Attention", *operands, None, None, used, **attrs), shape)


def _multi_head(
    name: str, q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None
) -> Tensor:
    shape, keys = (*q.shape[:3], v.shape[3]), k.shape
    q, k, v = (_with_fixed_heads(x, keys) for x in (q, k, v))
    stored = [*map(_by_rows, (k, v))] if k.op == v.op == "transpose" else [k, v]
    attrs: dict[str, Any] = {"num_heads": k.shape[1], "scale": scale}
    if name == _MULTI_HEAD:
        attrs[Note.TYPES] = (Type(q.dtype, (None,) * 3),)
    bias = bias and _with_fixed_heads(bias, keys)
    result = op(name, _by_rows(q), *stored, None, None, bias, **attrs)
    result = views.reshape(result, (q.shape[0], q.shape[2], q.shape[1], shape[3]))
    return views.reshape(views.transpose(result, _SWAP), shape)


def _moved(keys: Shape) -> Dim:
    """The factor of the heads that is unknown, as where a model has folded its batch into them."""
    if isinstance(keys[1], int):
        return 1
    (_, count), *others = dims.terms(keys[1])
    return keys[1] if others else dims.exact(keys[1], count)


def _with_fixed_heads(x: Tensor, keys: Shape) -> Tensor:
    """With that factor in the batch. The kernels take at most 1024 heads."""
    moved = _moved(keys)
    if moved == 1 or x.shape[:2] == (1, 1):
        return x
    x = views.broadcast(x, (keys[0], moved, *x.shape[2:]))
    return views.reshape(x, (keys[0] * moved, dims.floor_divide(x.shape[1], moved), *x.shape[2:]))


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
