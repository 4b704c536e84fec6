"""Operators that mix an axis one way only, so that the earlier tiles stay apart from the later.

Each rule returns the operator's result as tiles, or None to have it computed whole.
"""

import math
from collections.abc import Hashable, Sequence

from ..ir import dims, views
from ..ir.build import op, remake
from ..ir.constants import as_static, scalar
from ..ir.flow import forward, restricted
from ..ir.graph import FLOAT, Node, Tensor
from ..ir.marks import Mark, window, with_length
from ..ir.stage import Stage, stage_of
from ..ops import quantisers
from ..ops.attention.masks import mask_in
from ..ops.attention.neutral import ATTENTION, attention
from .sink import ONE_WAY, Sinker
from .take import scans_forwards
from .tiles import holds_anchors, seam_along, seams


def _guess(scored: Tensor, rows: Stage, columns: Stage) -> Hashable | None:
    """Names the guess that a mask hides these columns from these rows, if that saves work.

    To hide queries from each other lets them be chunked, which a growing cache has no use for.
    """
    chunks = columns is Stage.QUERIES and not scored.reads(Stage.OLD_ROWS)
    return (scored.graph.origin, rows, columns) if columns > rows or chunks else None


def _masked_attention(sinker: Sinker, node: Node) -> Tensor | None:
    """Leave out the tiles of keys that the mask hides."""
    (q, k, v), take, assumptions = node.operands[:3], sinker.take, sinker.assumptions
    bias, shown = node.optional(3), node.optional(4)
    seam = seam_along(k, 2) or seam_along(v, 2) or window(2, 0, k.shape[2])
    kept = spans = seam.windows()
    if bias is not None and bias.shape[3] != 1 and len(spans) > 1:
        sides = [max(stage_of(take(x, keys).side) for x in (k, v)) for keys in spans]
        guesses = [_guess(node.outputs[0], stage_of(q.side), side) for side in sides]
        blocks = [take(bias, keys.on(3)) for keys in spans]
        kept = [spans[index] for index in assumptions.visible(blocks, guesses, axis=3)]
    if len(kept) < len(spans):
        bias, shown = (
            views.concat([take(x, keys.on(3)) for keys in kept], 3) if x and x.shape[3] != 1 else x
            for x in (bias, shown)
        )
    k, v = (views.concat([take(x, keys) for keys in kept], 2) for x in (k, v))
    if bias is not None and bias.on_queries and not any(x.on_queries for x in (q, k, v)):
        bias, shown = assumptions.settle_masks(bias, shown, q)
    result = attention(q, k, v, bias, shown, **node.attrs)
    return sinker.whole(result.node)[0] if result.op == ATTENTION else result


def _masked_softmax(sinker: Sinker, node: Node) -> Tensor | None:
    """Attention that was not recognised: a hidden block of scores becomes zeros."""
    x = node.operand(0)
    if x.op != "concat":
        return None
    axis, (*scores, last) = node.attrs.get("axis", -1) % x.rank, x.node.operands
    seam = seam_along(x, axis)
    if seam is None and last.fill is not None and all(map(holds_anchors, scores)):
        seam = views.concat_mark(x)  # the mask's own value, where it was proven to hide
    if seam is None or seam[:2] != (axis, 1):
        return None
    parts = [views.slice_(x, columns) for columns in seam.windows()]
    rows = min(stage_of(part.side) for part in parts)
    guesses = [_guess(x, rows, stage_of(part.side)) for part in parts]
    kept = sinker.assumptions.visible([*map(_mask_of, parts)], guesses, axis, parts)
    if len(kept) == len(parts):
        return None
    visible = views.concat([parts[index] for index in kept], axis)
    weights, start = sinker.sunk(remake(node, [visible])[0], [visible]), dims.total([])
    tiles = [views.full(node.graph, 0, x.dtype, part.shape) for part in parts]
    for index in kept:
        tiles[index] = views.slice_(weights, window(axis, start, start + parts[index].shape[axis]))
        start = start + parts[index].shape[axis]
    return views.concat(tiles, axis)


def _mask_of(scores: Tensor) -> Tensor:
    return views.broadcast(mask_in(scores) or scalar(scores.graph, 0, FLOAT), scores.shape)


def _times_zero(sinker: Sinker, node: Node) -> Tensor | None:
    """A mask may also be a factor. Finite values times a block of zeros need not be computed."""
    result = node.outputs[0]
    if not result.on_queries or result.known_shape is None:
        return None
    masked = any(x.fill is not None and x.fill == 0 for x in node.operands)
    old_rows = dims.mentions(dims.product(result.shape), sinker.program.rows.old)
    return views.full(node.graph, 0, result.dtype, result.shape) if masked and old_rows else None


def _product_without_zeros(sinker: Sinker, node: Node) -> Tensor | None:
    """And the values that those zeros would multiply are not read."""
    a, b = node.operands
    if a.op == "Softmax":
        return _product_with_masked_scores(sinker, a, b)
    if a.op != "concat" or node.axes is None or views.concat_mark(a)[:2] != (a.rank - 1, 1):
        return None
    spans, summed = views.concat_mark(a).windows(), max(b.rank - 2, 0)
    kept = [(x, w) for x, w in zip(a.node.operands, spans, strict=True) if x.fill != 0]
    if len(kept) in (0, len(spans)) or a.shape[-1] != b.shape[summed]:
        return None
    operands = [
        views.concat([x for x, _ in kept], a.rank - 1),
        views.concat([sinker.take(b, span.on(summed)) for _, span in kept], summed),
    ]
    return sinker.sunk(op("MatMul", *operands), operands)


def _product_with_masked_scores(sinker: Sinker, weights: Tensor, values: Tensor) -> Tensor | None:
    """A query's scores are all on one side, so only the values show where the columns divide."""
    if not values.joined or values.rank < 2 or not weights.known_shape:
        return None
    axis, seam = weights.rank - 1, seam_along(values, values.rank - 2)
    if seam is None or weights.node.attrs.get("axis", -1) % weights.rank != axis:
        return None
    last = seam.windows()[-1].on(axis)
    kept = last.between(0, last.start)
    if weights.shape[axis] != seam.stop or last.start == 0:
        return None
    parts = [sinker.take(weights.source, columns) for columns in (kept, last)]
    if sinker.assumptions.visible([*map(_mask_of, parts)], [None, None], axis, parts) != [0]:
        return None
    visible = remake(weights.node, [sinker.take(weights.source, kept)])[0]
    operands = [visible, sinker.take(values, kept.on(seam.axis))]
    return sinker.sunk(op("MatMul", *operands), operands)


def _top_of_masked(sinker: Sinker, node: Node) -> Sequence[Tensor] | None:
    """Of the entries that a mask made -inf, no more than k can be among the top k values."""
    x, count = node.operand(0), as_static(node.operand(1))
    descending = node.attrs.get("largest", 1) and node.attrs.get("sorted", 1)
    if x.op != "concat" or count is None or not descending:
        return None
    axis = node.attrs.get("axis", -1) % x.rank
    kept = [part for part in x.node.operands if part.fill is None or part.fill != -math.inf]
    spare = x.shape[axis] - dims.total(part.shape[axis] for part in kept) - count[0]
    if views.concat_mark(x)[:2] != (axis, 1) or spare == 0 or not dims.nonnegative(spare):
        return None
    lowest = views.full(node.graph, -math.inf, x.dtype, with_length(x.shape, axis, count[0]))
    inputs = [views.concat([*kept, lowest], axis), node.operand(1)]
    return sinker.sunk(remake(node, inputs)[0], inputs), sinker.whole(node)[1]


def _running_sum(sinker: Sinker, node: Node) -> Tensor | None:
    result = node.outputs[0]
    seam = next((seam for seam in seams(node.operand(0)) if scans_forwards(result, seam)), None)
    return seam and views.concat([sinker.take(result, rows) for rows in seam.windows()], seam.axis)


def _sliding_convolution(sinker: Sinker, node: Node) -> Tensor | None:
    """A row of the result belongs to the last tile that its window reaches."""
    x, attrs = node.operand(0), node.attrs
    if node.axes is None or x.rank != 3 or (seam := seam_along(x, 2)) is None:
        return None
    width = node.operand(1).shape[2]
    plain = attrs.get("strides", (1,)) == (1,) and attrs.get("auto_pad", b"NOTSET") == b"NOTSET"
    if not plain or not isinstance(width, int):
        return None
    reach, (before, after) = (
        attrs.get("dilations", (1,))[0] * (width - 1),
        attrs.get("pads", (0, 0)),
    )
    ends = [offset + before - reach for offset in seam.offsets[1:-1]]
    ends = [0, *ends, seam.stop + before + after - reach]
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


def _shifted_rows(sinker: Sinker, node: Node) -> Tensor | None:
    """Padding, and then all but the last rows: each row is an earlier one of the source."""
    (*front, rest), axis, result = node.operands, node.attrs["axis"], node.outputs[0]
    perm = rest.node.attrs["perm"] if rest.op == "transpose" else range(rest.rank)
    rest = rest.source if rest.op == "transpose" else rest
    if rest.op != "slice" or node.attrs["outer"] != 1 or any(x.fill is None for x in front):
        return None
    read, seam = rest.node.attrs["window"], seam_along(rest.source, perm[axis])
    if seam is None or read[:2] != seam[:2] or read.start != 0:
        return None
    gain = result.shape[axis] - seam.stop
    if not isinstance(gain, int) or gain < 0:
        return None
    source = sinker.sunk(views.transpose(rest.source, perm), [rest.source])
    padded = views.concat([*front, source], axis)
    ends = Mark(axis, 1, (0, *(offset + gain for offset in seam.offsets[1:])))
    return views.concat([sinker.take(padded, rows) for rows in ends.windows()], axis)


def _unfolded_in_stages(sinker: Sinker, node: Node) -> Tensor | None:
    """Folded into one axis, the boundaries of columns and of rows can be neighbours.

    No one axis of the result has them all, so cut at one, and leave the others to its two sides.
    """
    x = node.operand(0)
    for seam in seams(x):
        for offset in seam.offsets[1:-1]:
            coarse = seam._replace(offsets=(0, offset, seam.stop))
            if coarse != seam and (marks := forward(node, 0, coarse)):
                tiles = []
                for before, after in zip(coarse.windows(), marks[0].windows(), strict=True):
                    part = views.slice_(x, before)
                    tiles.append(sinker.sunk(restricted(node, [part], after)[0], [part]))
                return views.concat(tiles, marks[0].axis, marks[0].outer)
    return None


def _one_scale(sinker: Sinker, node: Node) -> Sequence[Tensor]:
    """Nothing keeps its rows apart, but the reason is known."""
    outputs = sinker.whole(node)
    if stop := sinker.stops.get(outputs[0].node):
        sinker.stops[outputs[0].node] = stop._replace(reason=quantisers.REASON)
    return outputs


ONE_WAY.update(dict.fromkeys(quantisers.QUANTISERS, _one_scale))
ONE_WAY.update(
    {
        ATTENTION: _masked_attention,
        "Softmax": _masked_softmax,
        "MatMul": _product_without_zeros,
        "Mul": _times_zero,
        "concat": _shifted_rows,
        "reshape": _unfolded_in_stages,
        "TopK": _top_of_masked,
        "CumSum": _running_sum,
        "CumProd": _running_sum,
        "Conv": _sliding_convolution,
    }
)
