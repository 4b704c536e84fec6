"""Slices and concats in disguise: Slice, and gathers and scatters of contiguous ranges."""

from itertools import pairwise

import numpy as np

from ..ir import dims, views
from ..ir.build import op
from ..ir.constants import as_list, as_static, integers
from ..ir.dims import Dim
from ..ir.graph import BOOL, Node, Tensor
from ..ir.lengths import END
from ..ir.marks import Mark, window
from ..ir.stage import Stage
from ..ir.topology import Topology
from ..limits import MAX_LENGTH_TEXT
from .respell import Result, spelling

_TO_THE_END = 2**63 - 1


@spelling("Slice")
def slice_(node: Node) -> Result:
    x, lengths = node.operand(0), node.graph.lengths
    starts, stops = as_list(node.operand(1)), as_list(node.operand(2))
    if starts is None or stops is None:
        return None
    axes = as_static(node.optional(3)) if node.optional(3) else range(len(starts))
    steps = as_static(node.optional(4)) if node.optional(4) else ()
    if axes is None or steps is None or any(step < 1 for step in steps):
        return None
    for axis, *ends in zip(axes, starts, stops, strict=True):
        _presume_within_table(node, ends[0])
        if lengths.of_stream and (reach := _reach(*ends)):
            lengths.require_rows(x.shape[axis] - reach + 1)
        start, stop = (lengths.clamped(end, x.shape[axis]) for end in ends)
        if start is None or stop is None or len(repr((start, stop))) > MAX_LENGTH_TEXT:
            return None
        x = views.slice_(x, window(axis % x.rank, start, lengths.maximum(start, stop)))
    if all(step == 1 for step in steps):
        return x
    # A stride stays a Slice, but of the window only, which may hold no query.
    bounds = [0] * len(axes), [_TO_THE_END] * len(axes), list(axes), list(steps)
    return op("Slice", x, *(integers(node.graph, values) for values in bounds))


def _reach(start: Dim, stop: Dim) -> int:
    """How many rows a window at one end needs to be whole, as a stream presumes that it is."""
    if not isinstance(start, int) or not isinstance(stop, int):
        return 0
    if 0 <= start < stop < END:
        return stop
    return -start if -END < start < 0 and (stop >= END or start < stop < 0) else 0


def _presume_within_table(node: Node, start: Dim) -> None:
    """In `table[size - rows:]`, assume, and guard, that the joined rows stay within the size."""
    lengths = node.graph.lengths
    size = dims.substitute(start, dict.fromkeys(dims.leaves(start), 0))
    counts_back = isinstance(size, int) and size > 0 and dims.nonnegative(size - start)
    stages, stored = {cause.stage for cause in lengths.causes(start)}, node.operand(0).is_constant
    joined = Stage.OLD_ROWS in stages or (stored and stages >= {Stage.ANCHORS, Stage.QUERIES})
    if counts_back and joined and not lengths.nonnegative(start):
        lengths.equate(dims.maximum(start, 0), start)


def _first_of_range(indices: Tensor) -> Dim | None:
    """The first index, if they count up by one when read in order."""
    while indices.op in ("reshape", "Cast") and indices.source.bounds and indices.value is None:
        indices = indices.source
    if indices.op == "iota":
        return indices.node.attrs["start"]
    if indices.op == "Add" and indices.value is None:
        for counted, offset in (indices.node.operands, indices.node.operands[::-1]):
            shift = as_list(offset) or []
            if counted.op == "iota" and len(shift) == 1:
                return counted.node.attrs["start"] + shift[0]
    if indices.value is not None and indices.value.size:
        flat = indices.value.reshape(-1)
        return int(flat[0]) if (np.diff(flat) == 1).all() else None
    entries = as_list(indices)
    return entries[0] if entries and all(b - a == 1 for a, b in pairwise(entries)) else None


def _range_within(indices: Tensor, axis: int, length: Dim) -> Mark | None:
    lengths, start = indices.graph.lengths, _first_of_range(indices)
    count = dims.product(indices.shape)
    if isinstance(start, int) and start < 0:
        start = start + length
    if start is None or not (lengths.nonnegative(start) and lengths.ordered(start + count, length)):
        return None
    return window(axis, start, start + count)


def _presume_whole_mask(x: Tensor, axis: int, indices: Tensor) -> None:
    """In `mask[arange(batch), arange(rows)]`, the mask is taken to have no further entries."""
    if x.dtype != BOOL:
        return
    read = (t for node in Topology([indices]).nodes for t in node.operands)
    if all(tensor.op != "input" for tensor in (indices, *read)):
        x.graph.lengths.tie_namesakes(dims.product(indices.shape), x.shape[axis])


@spelling("Gather")
def gather(node: Node) -> Result:
    x, indices = node.operands
    axis = node.attrs.get("axis", 0) % x.rank
    _presume_whole_mask(x, axis, indices)
    rows = _range_within(indices, axis, x.shape[axis])
    if rows is None:
        return None
    return views.reshape(
        views.slice_(x, rows), x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
    )


def _box(x: Tensor, indices: Tensor) -> list[Mark] | None:
    """A window on each leading axis of x, if the index tuples list that box in order."""
    *grid, depth = indices.shape
    if not isinstance(depth, int) or depth > x.rank:
        return None
    box, varying = [], []
    for axis in range(depth):
        component = views.slice_(indices, window(len(grid), axis, axis + 1))
        for other in range(len(grid)):
            component = views.unbroadcast(component, other)
        _presume_whole_mask(x, axis, component)
        if (rows := _range_within(component, axis, x.shape[axis])) is None:
            return None
        box.append(rows)
        varying += [other for other in range(len(grid)) if component.shape[other] != 1]
    return box if varying == [other for other, dim in enumerate(grid) if dim != 1] else None


@spelling("GatherND")
def gather_nd(node: Node) -> Result:
    x, indices = node.operands
    box = None if node.attrs.get("batch_dims") else _box(x, indices)
    if box is None:
        return None
    for rows in box:
        x = views.slice_(x, rows)
    return views.reshape(x, indices.shape[:-1] + x.shape[len(box) :])


@spelling("ScatterND")
def scatter_nd(node: Node) -> Result:
    """Writing a box into a buffer. What it overwrites is no longer read, and is dropped."""
    x, indices, updates = node.operands
    box = _box(x, indices) if node.attrs.get("reduction", b"none") == b"none" else None
    if box is None:
        return None
    shape = (*(rows.size for rows in box), *x.shape[len(box) :])
    expected, found = dims.product(shape), dims.product(updates.shape)
    if node.graph.lengths.equate(expected, found) and expected != found:
        return None
    result, around = views.reshape(updates, shape), [x]
    for rows in box[:-1]:
        around.append(views.slice_(around[-1], rows))
    for rows, old in reversed(list(zip(box, around, strict=True))):
        before = views.slice_(old, rows.between(0, rows.start))
        after = views.slice_(old, rows.between(rows.stop, old.shape[rows.axis]))
        result = views.concat([before, result, after], rows.axis)
    return result
