"""Fused attention over a growing cache, into which this step's keys and values are written."""

import math

from ...ir import views
from ...ir.build import cast, op, reduce
from ...ir.constants import integers, iota, scalar
from ...ir.dims import Dim
from ...ir.graph import FLOAT, HALVES, INT64, Tensor
from ...ir.marks import with_length
from ...ops.attention.columns import mask_columns
from ...ops.attention.masks import HIDDEN
from . import kernels
from .call import Call, above, row_maximum
from .write import for_each_in_batch, write


def attend_to_written(call: Call, old: Dim, total: Dim) -> Tensor:
    """Of the buffers' rows, `old` were there before and `total` are now in use.

    Flash attention takes no mask. Most masks are merely causal most of the time, and only the
    device knows when. So both kernels are launched, and the one that is not needed gets no keys.
    """
    q, k, v, bias, values = call.q, call.k, call.v, call.bias, call.values
    graph, used = q.graph, for_each_in_batch(q, total)
    if bias is None:
        return call.checked(kernels.masked(q, k, v, call.scoring, None, used))
    if call.takes_causal_flag and values.is_causal(bias, q.shape[2], total):
        return call.checked(kernels.causal(q, k, v, call.scoring, used))
    columns = views.reshape(iota(graph, 0, k.shape[2]), (1, 1, 1, k.shape[2]))
    never, only_hides = scalar(graph, -math.inf, FLOAT), values.only_hides(bias)
    kept = op("Less", columns, integers(graph, total))
    bias = _over_buffer(bias, old, total, k.shape[2])
    if only_hides or call.shown:
        kept = op("And", kept, above(bias, HIDDEN))
    if only_hides:
        bias = op("Where", kept, scalar(graph, 0, q.dtype), scalar(graph, -math.inf, q.dtype))
    else:
        bias = op("Where", kept, bias, never)
        if q.dtype in HALVES:  # such as ALiBi's, which is large and must not lose its last digits
            lowest = scalar(graph, HIDDEN, FLOAT)
            bias = cast(op("Sub", bias, op("Max", row_maximum(bias), lowest)), q.dtype)
    if only_hides and call.takes_causal_flag and q.dtype in HALVES:
        rows = views.reshape(iota(graph, total - q.shape[2], q.shape[2]), (1, 1, q.shape[2], 1))
        differs = cast(op("Xor", kept, op("LessOrEqual", columns, rows)), FLOAT)
        needs_mask = above(reduce("ReduceSum", differs, [1, 2, 3], keepdims=0), 0)
        for_mask = op("Mul", used, cast(needs_mask, INT64))
        flash = kernels.causal(q, k, v, call.scoring, op("Sub", used, for_mask))
        result = op("Add", flash, kernels.masked(q, k, v, call.scoring, bias, for_mask))
    else:
        result = kernels.masked(q, k, v, call.scoring, bias, used)
    return call.checked(result, hidden_scores=bool(call.shown))


def _over_buffer(bias: Tensor, old: Dim, total: Dim, capacity: Dim) -> Tensor:
    """With a column for each row of the buffer. `free_of_length` knows this Pad."""
    bias = views.broadcast(bias, with_length(bias.shape, 3, total))
    before, after = mask_columns(bias, 0, old), mask_columns(bias, old, total)
    padded = op("Pad", before, integers(bias.graph, [0] * 7 + [capacity - old]))
    return write(padded, after, 3, old)
