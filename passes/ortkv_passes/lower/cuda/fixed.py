"""Fused attention over keys that are all in use: a fixed cache, or ones that this call computed."""

import math
from dataclasses import replace

import ml_dtypes
from onnx import helper

from ...ir import dims, views
from ...ir.build import cast, op
from ...ir.constants import scalar
from ...ir.graph import FLOAT, Tensor
from ...ir.marks import window, with_length
from ...ops.attention.masks import HIDDEN
from ...ops.attention.neutral import Blind
from . import kernels
from .call import Call, above, extended, row_maximum
from .heads import WIDTH_MULTIPLE
from .opset import has_standard_attention
from .write import for_each_in_batch

_ABSORBING = -(2.0**28)  # added to a score in float32, such a bias leaves nothing of it
_LOWEST = -1e30  # the kernels scale their scores, and must not overflow
# Of a mask's columns, or Attention builds the score matrix and MultiHeadAttention fails.
_KEY_MULTIPLE = 4


def attend_to_all(call: Call) -> Tensor:
    """A step has few rows, so there a bias for each of them costs less than a copy of the keys."""
    q, k, v, bias, values = call.q, call.k, call.v, call.bias, call.values
    if bias is None:
        return call.checked(kernels.unmasked(q, k, v, call.scoring, call.in_step))
    rows, keys = q.shape[2], k.shape[2]
    if call.takes_causal_flag and values.is_causal(bias, rows, keys):
        used = None if rows == keys else for_each_in_batch(q, keys)
        return call.checked(kernels.causal(q, k, v, call.scoring, used))
    by_key = bias.shape[2] == 1 and (call.shown is None or call.shown.shape[2] == 1)
    if by_key and call.shown:
        shown = views.transpose(call.shown, (0, 1, 3, 2))
        k, v = (_spread(x, shown) for x in (k, v))
        call = replace(call, k=op("Where", shown, k, scalar(k.graph, 0, k.dtype)), v=v)
    peak = row_maximum(bias)
    q, relative = _relative(call, bias, peak, replaces=bool(call.shown) and not by_key)
    call = replace(call, q=q)
    rides = by_key and not call.in_step and not call.scoring.cap  # a cap would bend it too
    result = (_in_columns if rides else _in_full)(call, relative)
    result = call.checked(result, hidden_scores=bool(call.shown) and not by_key)
    if not values.may_reach(bias, -math.inf, -math.inf):
        return result
    blind = scalar(q.graph, math.nan if call.blind is Blind.NAN else 0, q.dtype)
    return op("Where", above(peak, -math.inf), result, blind)


def _relative(call: Call, bias: Tensor, peak: Tensor, replaces: bool) -> tuple[Tensor, Tensor]:
    """The queries, and the bias less each row's largest, which 16 bits hold without loss.

    A row whose bias swamps its scores weighs its keys by the bias alone, so its query becomes 0.
    """
    q, graph = call.q, call.q.graph
    zero, never = scalar(graph, 0, FLOAT), scalar(graph, -math.inf, FLOAT)
    relative = op("Where", above(peak, -math.inf), op("Sub", bias, peak), zero)
    if call.shown and replaces:
        sees, any_shown = above(peak, HIDDEN), above(row_maximum(cast(call.shown, FLOAT)), 0)
        relative = op("Where", op("And", sees, op("Not", call.shown)), never, relative)
        call.conditions.append(
            op("Or", op("Or", sees, op("Not", any_shown)), op("Not", above(peak, _ABSORBING)))
        )
        return op("Where", sees, q, scalar(graph, 0, q.dtype)), relative
    if call.values.may_reach(bias, float(ml_dtypes.finfo("float32").min), _ABSORBING):
        q = op("Mul", q, cast(above(peak, _ABSORBING), q.dtype))
    return q, relative


def _in_full(call: Call, bias: Tensor) -> Tensor:
    """The bias has an entry for each row and key. Keys that are a copy anyway are made to fit."""
    k, v, keys = call.k, call.v, call.k.shape[2]
    bias = views.broadcast(bias, with_length(bias.shape, 3, keys))
    is_cached = (k.source if k.op == "reshape" else k).op == "input"
    if not (is_cached and has_standard_attention(k.graph)):
        extra = dims.floor_divide(keys + _KEY_MULTIPLE - 1, _KEY_MULTIPLE) * _KEY_MULTIPLE - keys
        k, v, bias = (
            extended(k, 2, extra, 0),
            extended(v, 2, extra, 0),
            extended(bias, 3, extra, -math.inf),
        )
    return kernels.masked(call.q, k, v, call.scoring, cast(bias, k.dtype))


def _in_columns(call: Call, bias: Tensor) -> Tensor:
    """A bias for each key rides in more columns of K, against ones in Q, so flash takes it."""
    graph, dtype, width = bias.graph, call.q.dtype, call.v.shape[3]
    column = views.transpose(bias, (0, 1, 3, 2))
    grouped = views.unrepeat(column, 1)
    column = (
        grouped[0] if grouped and grouped[1] == grouped[0].shape[1] == call.k.shape[1] else column
    )
    k, v = (_spread(x, column) for x in (call.k, call.v))
    lowest = max(_LOWEST, float(ml_dtypes.finfo(helper.tensor_dtype_to_np_dtype(dtype)).min))
    column = op("Div", column, scalar(graph, WIDTH_MULTIPLE * call.scoring.scale, FLOAT))
    column = cast(op("Max", column, scalar(graph, lowest, FLOAT)), dtype)
    k = views.concat([k, views.broadcast(column, with_length(k.shape, 3, WIDTH_MULTIPLE))], 3)
    q, v = extended(call.q, 3, WIDTH_MULTIPLE, 1), extended(v, 3, WIDTH_MULTIPLE, 0)
    return views.slice_(kernels.unmasked(q, k, v, call.scoring, call.in_step), window(3, 0, width))


def _spread(x: Tensor, mask: Tensor) -> Tensor:
    """Keys or values, repeated for each of the batch and each head that the mask tells apart."""
    for axis in (0, 1):
        if mask.shape[axis] != 1:
            whole = dims.broadcast(x.shape[0], mask.shape[0]) if axis == 0 else mask.shape[1]
            x = views.repeat(x, axis, x.shape[axis], dims.floor_divide(whole, x.shape[axis]))
    return x
