"""Operators that mix an axis one way only, so that the earlier tiles stay apart from the later.

Each rule returns the operator's result as tiles, or None to have it computed whole.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from ..core import dims, views
from ..core.build import attention, op, remake
from ..core.graph import Node, Tensor
from ..core.lengths import OLD_ROWS, RANDOM
from ..core.marks import Mark, window, with_length
from .masks import mask_in
from .take import scans_forwards
from .tiles import cut_along, cuts

if TYPE_CHECKING:
    from .sink import Sinker


def _guess(sinker: Sinker, rows: int, columns: int) -> Hashable | None:
    """Names the guess that a mask hides one side's columns from another's rows, if that saves work."""
    program = sinker.program
    worthwhile = columns > (rows if program.mode == "grow" else OLD_ROWS)
    return (program.graph.origin, min(rows, RANDOM), min(columns, RANDOM)) if worthwhile else None


def _masked_attention(sinker: Sinker, node: Node) -> Tensor | None:
    """Leave out the tiles of keys that the mask hides."""
    (q, k, v), bias, take = node.operands[:3], node.optional(3), sinker.take
    cut = cut_along(k, 2) or cut_along(v, 2) or window(2, 0, k.shape[2])
    kept = cut.windows()
    if bias is not None and bias.shape[3] != 1:
        for keys in kept[::-1]:
            guess = _guess(sinker, views.side(q), max(views.side(take(x, keys)) for x in (k, v)))
            if len(kept) > 1 and sinker.assumptions.hidden(take(bias, keys.on(3)), guess):
                kept.remove(keys)
        if len(kept) < len(cut.windows()):
            bias = views.concat([take(bias, keys.on(3)) for keys in kept], 3)
    k, v = (views.concat([take(x, keys) for keys in kept], 2) for x in (k, v))
    if bias is not None and bias.on_queries and not any(x.on_queries for x in (q, k, v)):
        bias = sinker.assumptions.settle_bias(bias, q) or bias
    result = attention(q, k, v, bias, node.attrs["scale"])
    return sinker.whole(result.node)[0] if result.op == "attention" else result


def _masked_softmax(sinker: Sinker, node: Node) -> Tensor | None:
    """Attention that was not recognised: a hidden block of scores becomes zeros."""
    x = node.operand(0)
    if not x.joined or (cut := cut_along(x, node.attrs.get("axis", -1) % x.rank)) is None:
        return None
    parts = [views.slice_(x, columns) for columns in cut.windows()]
    rows, count = min(map(views.side, parts)), len(parts)
    while count > 1 and (mask := mask_in(parts[count - 1])):
        if not sinker.assumptions.hidden(mask, _guess(sinker, rows, views.side(parts[count - 1]))):
            break
        count -= 1
    if count == len(parts):
        return None
    visible = views.concat(parts[:count], cut.axis)
    zeros = [views.full(node.graph, 0, x.dtype, part.shape) for part in parts[count:]]
    return views.concat([sinker.sunk(remake(node, [visible])[0], [visible]), *zeros], cut.axis)


def _product_without_zeros(sinker: Sinker, node: Node) -> Tensor | None:
    """And the values that those zeros would multiply are not read."""
    a, b = node.operands
    if a.op != "concat" or node.axes is None or views.concat_mark(a)[:2] != (a.rank - 1, 1):
        return None
    last, summed = a.node.operands[-1], max(b.rank - 2, 0)
    if last.fill != 0 or a.shape[-1] != b.shape[summed]:
        return None
    kept = window(a.rank - 1, 0, a.shape[-1] - last.shape[-1])
    operands = [views.slice_(a, kept), sinker.take(b, kept.on(summed))]
    return sinker.sunk(op("MatMul", *operands), operands)


def _running_sum(sinker: Sinker, node: Node) -> Tensor | None:
    result = node.outputs[0]
    cut = next((cut for cut in cuts(node.operand(0)) if scans_forwards(result, cut)), None)
    return cut and views.concat([sinker.take(result, rows) for rows in cut.windows()], cut.axis)


def _sliding_convolution(sinker: Sinker, node: Node) -> Tensor | None:
    """A row of the result belongs to the last tile that its window reaches."""
    x, attrs = node.operand(0), node.attrs
    if node.axes is None or x.rank != 3 or (cut := cut_along(x, 2)) is None:
        return None
    width = node.operand(1).shape[2]
    plain = attrs.get("strides", (1,)) == (1,) and attrs.get("auto_pad", b"NOTSET") == b"NOTSET"
    if not plain or not isinstance(width, int):
        return None
    reach, (before, after) = (
        attrs.get("dilations", (1,))[0] * (width - 1),
        attrs.get("pads", (0, 0)),
    )
    ends = [offset + before - reach for offset in cut.offsets[1:-1]]
    ends = [0, *ends, cut.stop + before + after - reach]
    if not all(dims.nonnegative(end) for end in ends):
        return None
    front, back = (
        views.full(node.graph, 0, x.dtype, with_length(x.shape, 2, n)) for n in (before, after)
    )
    padded, tiles = views.concat([front, x, back], 2), []
    for rows in Mark(2, 1, tuple(ends)).windows():
        if rows.size != 0:
            read = sinker.take(padded, rows.between(rows.start, rows.stop + reach))
            tiles.append(op("Conv", read, *node.inputs[1:], **{**attrs, "pads": (0, 0)}))
    return views.concat(tiles, 2)


ONE_WAY: dict[str, Callable[[Sinker, Node], Tensor | None]] = {
    "attention": _masked_attention,
    "Softmax": _masked_softmax,
    "MatMul": _product_without_zeros,
    "CumSum": _running_sum,
    "CumProd": _running_sum,
    "Conv": _sliding_convolution,
}
