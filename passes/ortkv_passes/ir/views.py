"""The five operators that only move entries: reshape, transpose, slice, concat and repeat.

They simplify as they are built, towards one order: a repeat outermost, then a transpose, then
the rest. So repeated entries are computed once, and transposes meet and cancel.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from ..limits import MAX_FOLDED, MAX_TILES, MAX_TRACKED_INTEGERS
from . import dims
from .constants import as_integers, integers, iota, scalar, set_value, stored
from .dims import Dim, Shape
from .graph import Graph, Tensor
from .marks import Mark, refold, with_length
from .weights import Weight

Rearrange = Callable[[np.ndarray], np.ndarray]


def constant(graph: Graph, source: np.ndarray | Weight) -> Tensor:
    """A constant, as a repeat along any axis where it does not vary."""
    value = source.value if isinstance(source, Weight) else source
    if value is not None and value.ndim > 1 and (compact := _compact(value)).size < value.size:
        return broadcast(stored(graph, Weight.of(compact)), value.shape)
    return stored(graph, source if isinstance(source, Weight) else Weight.of(source))


def _compact(value: np.ndarray) -> np.ndarray:
    for axis in range(value.ndim if value.size else 0):
        moved = np.moveaxis(value, axis, 0)
        corner = (slice(0, 4),) * value.ndim  # rules out most weights without reading them
        if len(moved) > 1 and _is_uniform(moved[corner]) and _is_uniform(moved):
            value = np.moveaxis(moved[:1], 0, axis)
    return value


def _is_uniform(rows: np.ndarray) -> bool:
    bits = rows.view(f"u{rows.itemsize}") if rows.itemsize <= 8 else rows
    return bool((bits == bits[:1]).all())


def full(graph: Graph, value: object, dtype: int, shape: Shape) -> Tensor:
    return broadcast(scalar(graph, value, dtype), shape)


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    """Repeat x along its axes of length 1, and along new leading ones."""
    x = with_rank(x, len(shape))
    for axis, length in enumerate(shape):
        if x.shape[axis] == 1:
            x = repeat(x, axis, 1, length)
    return x


def with_rank(x: Tensor, rank: int) -> Tensor:
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def _finish(op: str, x: Tensor, shape: Shape, apply: Rearrange | None, **attrs: object) -> Tensor:
    """Fold a view of a small constant; a view of a large one is left for the runtime to fold."""
    graph, value = x.graph, None
    if apply is not None and x.value is not None:
        value = apply(x.value)
        if op == "slice" and (compact := _compact(value)).size < value.size:
            return broadcast(stored(graph, Weight.of(compact)), shape)
        if op != "repeat" and value.size <= MAX_FOLDED:
            return constant(graph, value)
    elif apply is not None and op != "repeat" and (entries := as_integers(x)) is not None:
        return integers(graph, apply(entries), x.dtype)
    result = graph.view(op, [x], x.dtype, shape, **attrs)
    result.fill, result.bounds = x.fill, x.bounds
    set_value(result, value)
    return result


def _empty(like: Tensor, shape: Shape) -> Tensor:
    return full(like.graph, 0, like.dtype, shape)


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    shape = tuple(shape)
    if x.known_shape is None:
        return x.graph.view("reshape", [x], x.dtype, shape, dims=shape)
    if shape == x.shape:
        return x
    if 0 in shape and x.op != "constant":
        return _empty(x, shape)
    if x.op == "reshape":
        return reshape(x.source, shape)
    if x.op == "repeat" and (moved := refold(repeat_mark(x), x.shape, shape)):
        inner = reshape(x.source, with_length(shape, moved.axis, moved.outer * moved.start))
        return repeat(inner, moved.axis, moved.outer, x.node.attrs["count"])
    if x.op == "transpose" and (swapped := _reshape_before_transpose(x, shape)):
        return swapped
    known = dims.static(shape)
    would_copy = x.value is not None and x.value.size > MAX_FOLDED and not x.value.flags.contiguous
    apply = None if known is None or would_copy else lambda array: array.reshape(known)
    return _finish("reshape", x, shape, apply, dims=shape)


def _reshape_before_transpose(x: Tensor, shape: Shape) -> Tensor | None:
    """Possible where the reshape only splits axes, or merges ones that were neighbours."""
    kept = [axis for axis, length in enumerate(x.source.shape) if length != 1]
    runs: list[list[int]] = []
    for axis in (kept.index(axis) for axis in x.node.attrs["perm"] if axis in kept):
        if runs and runs[-1][-1] + 1 == axis:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    if len(runs) <= 1:
        return reshape(x.source, shape)
    owners: list[int] = []
    for run in runs:
        rest: Dim | None = dims.product(x.source.shape[kept[axis]] for axis in run)
        while rest != 1:
            if rest is None or len(owners) == len(shape):
                return None
            rest = dims.divide(rest, shape[len(owners)])
            owners.append(run[0])
    if any(length != 1 for length in shape[len(owners) :]):
        return None
    owners += [len(kept)] * (len(shape) - len(owners))
    for axis in range(len(shape)):  # leading axes of length 1 stay in front
        if shape[axis] != 1:
            break
        owners[axis] = -1
    order = sorted(range(len(shape)), key=lambda axis: owners[axis])
    inner = reshape(x.source, [shape[axis] for axis in order])
    return transpose(inner, [order.index(axis) for axis in range(len(shape))])


def transpose(x: Tensor, perm: Sequence[int]) -> Tensor:
    perm = tuple(perm)
    shape = tuple(x.shape[axis] for axis in perm)
    moving = [axis for axis in perm if x.shape[axis] != 1]
    if perm == tuple(range(x.rank)):
        return x
    if x.op == "transpose":
        return transpose(x.source, [x.node.attrs["perm"][axis] for axis in perm])
    if x.op == "repeat":
        axis, outer, count = (x.node.attrs[name] for name in ("axis", "outer", "count"))
        return repeat(transpose(x.source, perm), perm.index(axis), outer, count)
    if moving == sorted(moving) and (x.value is not None or len(moving) <= 1):
        return reshape(x, shape)
    return _finish("transpose", x, shape, lambda array: array.transpose(perm), perm=perm)


def repeat(x: Tensor, axis: int, outer: Dim, count: Dim) -> Tensor:
    """Repeat each of the `outer` periods of an axis `count` times."""
    if count == 1 or x.shape[axis] == 0:
        return x
    if x.op == "repeat" and (found := unrepeat(x, axis)) and found[0].shape[axis] == 1:
        return repeat(found[0], axis, 1, x.shape[axis] * count)
    shape = with_length(x.shape, axis, x.shape[axis] * count)
    known = dims.static(shape) if x.shape[axis] == 1 else None
    apply = None if known is None else lambda array: np.broadcast_to(array, known)
    result = _finish("repeat", x, shape, apply, axis=axis, outer=outer, count=count)
    result.tiles = x.tiles + 1 if x.op == "repeat" else 1
    if result.tiles > MAX_TILES // 4:  # end the chain: everything above walks it
        return x.graph.view("barrier", [result], x.dtype, shape)
    return result


def repeat_mark(x: Tensor) -> Mark:
    """For a repeat: one copy's length, and that of all the copies."""
    axis, outer, count = (x.node.attrs[name] for name in ("axis", "outer", "count"))
    inner = dims.exact(x.source.shape[axis], outer)
    return Mark(axis, outer, (inner, inner * count))


def unrepeat(x: Tensor, axis: int) -> tuple[Tensor, Dim, Dim] | None:
    """x without its repeat along an axis, with that repeat's `outer` and `count`."""
    if x.op != "repeat":
        return None
    attrs = x.node.attrs
    if attrs["axis"] == axis:
        return x.source, attrs["outer"], attrs["count"]
    if found := unrepeat(x.source, axis):
        return repeat(found[0], attrs["axis"], attrs["outer"], attrs["count"]), *found[1:]
    return None


def unbroadcast(x: Tensor, axis: int) -> Tensor:
    """x with length 1 along an axis where it only repeats one entry; otherwise x."""
    found = unrepeat(x, axis)
    return found[0] if found and found[0].shape[axis] == 1 else x


def concat(parts: Sequence[Tensor], axis: int, outer: Dim = 1) -> Tensor:
    """Interleave: the first period of every part, then the second of every part, and so on."""
    first, graph = parts[0], parts[0].graph
    parts = [part for part in parts if part.shape[axis] != 0] or [first]
    if len(parts) == 1:
        return parts[0]
    if sum(part.tiles for part in parts) <= MAX_TILES:
        parts = [piece for part in parts for piece in _pieces(part, axis, outer)]
    lengths = list(with_length(parts[0].shape, axis, dims.total(p.shape[axis] for p in parts)))
    for other in (other for other in range(first.rank) if other != axis):
        for part in parts:
            lengths[other] = graph.lengths.equate(lengths[other], part.shape[other])
    if folded := _fold_concat(parts, axis, outer, tuple(lengths)):
        return folded
    result = graph.view("concat", parts, first.dtype, tuple(lengths), axis=axis, outer=outer)
    result.tiles = min(sum(part.tiles for part in parts), MAX_TILES + 1)
    result.joined = joins_sides(parts) and result.tiles <= MAX_TILES
    return result


def joins_sides(parts: Sequence[Tensor]) -> bool:
    """Padding is on no side, unless it stands in for the queries beside rows of anchors."""
    sides = {part.side for part in parts if part.fill is None}
    if any(not (part.is_constant or part.on_queries) for part in parts if part.fill is None):
        sides |= {part.side for part in parts if part.on_queries}
    return len(sides) > 1 or any(part.joined for part in parts)


def _pieces(x: Tensor, axis: int, outer: Dim) -> list[Tensor]:
    same = x.op == "concat" and (x.node.attrs["axis"], x.node.attrs["outer"]) == (axis, outer)
    return x.node.operands if same else [x]


def _fold_concat(parts: Sequence[Tensor], axis: int, outer: Dim, shape: Shape) -> Tensor | None:
    graph, fills = parts[0].graph, [part.fill for part in parts]
    size = dims.product(shape)
    if outer == 1 and isinstance(size, int) and size <= MAX_FOLDED:
        values = [part.value for part in parts if part.value is not None]
        if len(values) == len(parts):
            return constant(graph, np.concatenate(values, axis))
        entries = [e for part in parts if (e := as_integers(part)) is not None]
        if len(entries) == len(parts) and size <= MAX_TRACKED_INTEGERS:
            return integers(graph, np.concatenate(entries, axis), parts[0].dtype)
    if all(fill is not None and fill == fills[0] for fill in fills):
        return full(graph, fills[0], parts[0].dtype, shape)
    for other in range(len(shape) if parts[0].op == "repeat" and not joins_sides(parts) else 0):
        found = [f for part in parts if (f := unrepeat(part, other))]
        if other != axis and len(found) == len(parts) and len({f[1:] for f in found}) == 1:
            return repeat(concat([f[0] for f in found], axis, outer), other, *found[0][1:])
    return None


def concat_mark(x: Tensor) -> Mark:
    """For a concat: where its parts begin and end."""
    axis, outer = x.node.attrs["axis"], x.node.attrs["outer"]
    sizes = [dims.exact(part.shape[axis], outer) for part in x.node.operands]
    return Mark(axis, outer, tuple(accumulate([0, *sizes], lambda a, b: a + b)))


def overlaps(x: Tensor, window: Mark) -> list[tuple[Tensor, Mark]] | None:
    """The parts of a concat that a window on its axis covers, each with its own window."""
    ordered, found = x.graph.lengths.ordered, []
    spans = concat_mark(x).windows()
    for part, span in zip(x.node.operands, spans, strict=True):
        if ordered(span.stop, window.start) or ordered(window.stop, span.start):
            continue
        starts_before = span is spans[0] or ordered(span.start, window.start)
        ends_after = span is spans[-1] or ordered(window.stop, span.stop)
        if not (starts_before or ordered(window.start, span.start)):
            return None
        if not (ends_after or ordered(span.stop, window.stop)):
            return None
        start = window.start if starts_before else span.start
        stop = window.stop if ends_after else span.stop
        if not ((starts_before and ends_after) or ordered(start, stop)):
            return None
        if starts_before and ends_after:
            return [(part, window.between(start - span.start, stop - span.start))]
        found.append((part, window.between(start - span.start, stop - span.start)))
    return found or None


def slice_(x: Tensor, window: Mark) -> Tensor:
    """The rows in a window, which must lie inside the axis."""
    axis, outer, attrs = window.axis, window.outer, x.node.attrs
    shape = with_length(x.shape, axis, outer * window.size)
    if shape == x.shape:
        return x
    if 0 in shape:
        return _empty(x, shape)
    if x.op == "iota" and outer == 1:
        return iota(x.graph, attrs["start"] + window.start, window.size)
    if x.op == "transpose":
        return transpose(slice_(x.source, window.on(attrs["perm"][axis])), attrs["perm"])
    if x.op == "slice" and (inner := attrs["window"])[:2] == window[:2]:
        return slice_(
            x.source, window.between(inner.start + window.start, inner.start + window.stop)
        )
    if x.op == "repeat" and attrs["axis"] != axis:
        return repeat(slice_(x.source, window), attrs["axis"], attrs["outer"], attrs["count"])
    if x.op == "repeat" and x.source.shape[axis] == 1:
        return repeat(x.source, axis, 1, shape[axis])
    if x.op == "concat" and x.tiles <= MAX_TILES and (picked := _slice_concat(x, window)):
        return picked
    known = dims.static(window.offsets) if outer == 1 else None
    apply = None if known is None else lambda a: a[(slice(None),) * axis + (slice(*known),)]
    return _finish("slice", x, shape, apply, window=window)


def _slice_concat(x: Tensor, window: Mark) -> Tensor | None:
    axis, outer, parts = x.node.attrs["axis"], x.node.attrs["outer"], x.node.operands
    if axis != window.axis:
        if not x.joined or any(part.shape[window.axis] != x.shape[window.axis] for part in parts):
            return None
        return concat([slice_(part, window) for part in parts], axis, outer)
    if outer == window.outer:
        if found := overlaps(x, window):
            return concat([slice_(*pair) for pair in found], axis, outer)
        # Where the window ends is unclear, but it may still be clear which parts it cannot reach.
        spans = concat_mark(x).windows()
        reached = [
            p
            for p, s in zip(parts, spans, strict=True)
            if not dims.nonnegative(s.start - window.stop)
        ]
        return (
            slice_(concat(reached, axis, outer), window) if 0 < len(reached) < len(parts) else None
        )
    # Two factors of one folded axis: the window is either inside each part, or across them all.
    period = dims.exact(x.shape[axis], window.outer)
    counts = [dims.divide(span.size, period) for span in concat_mark(x).windows()]
    if None not in counts:
        inside = [window._replace(outer=dims.exact(part.shape[axis], period)) for part in parts]
        return concat([slice_(*pair) for pair in zip(parts, inside, strict=True)], axis, outer)
    start, stop = (dims.divide(offset, concat_mark(x).stop) for offset in window.offsets)
    if start is None or stop is None or dims.divide(outer, window.outer) is None:
        return None
    across = [window.between(start * s.size, stop * s.size) for s in concat_mark(x).windows()]
    sliced = [slice_(*pair) for pair in zip(parts, across, strict=True)]
    return concat(sliced, axis, window.outer * (stop - start))
