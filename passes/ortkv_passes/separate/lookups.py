"""Gathers that read less than they are given: the anchors' rows, a frame, a table's first rows."""

from ..ir import dims, views
from ..ir.build import op, remake
from ..ir.constants import integers
from ..ir.dims import Dim
from ..ir.graph import INT64, Node, Tensor
from ..ir.marks import Mark
from ..ir.stage import Stage
from ..ops.attention.visible import ROW, interval
from ..program import Guard
from .sink import ONE_WAY, OVER_ANCHORS, Sinker
from .tiles import holds_anchors, seam_along

_SAME_ENTRIES = ("reshape", "transpose", "repeat", "slice", "Slice", "Gather", "GatherElements")
_AXIS_OF_CHOICE = {"TopK": -1, "ArgMax": 0, "ArgMin": 0}  # by default


def _limit(indices: Tensor) -> Dim | None:
    """A length that the indices are proven to lie within, from zero."""
    while indices.bounds is None and indices.op in _SAME_ENTRIES:
        indices = indices.source
    if indices.bounds is not None:
        return indices.bounds[1] + 1 if dims.nonnegative(indices.bounds[0]) else None
    node = indices.node
    if node.op in _AXIS_OF_CHOICE and indices.index == (node.op == "TopK") and node.axes:
        return node.operand(0).shape[node.attrs.get("axis", _AXIS_OF_CHOICE[node.op])]
    return None


def _among_anchors(sinker: Sinker, node: Node) -> Tensor | None:
    x, indices = node.operands
    seam = seam_along(x, node.attrs.get("axis", 0) % x.rank)
    if seam is None or not holds_anchors(anchors := sinker.take(x, seam.windows()[0])):
        return None
    count, limit = seam.offsets[1], _limit(indices)
    if limit is None or not dims.nonnegative(count - limit):
        guess = "among the anchors", node.graph.origin
        # Invented indices are no evidence of where real ones point.
        if sinker.program.sample is None or sinker.refuted(guess) or not holds_anchors(indices):
            return None
        wide = op("Cast", indices, to=INT64)
        holds = op(
            "And",
            op("GreaterOrEqual", wide, integers(node.graph, 0)),
            op("Less", wide, integers(node.graph, count)),
        )
        guard = Guard(holds, node.graph.origin, "its indices count anchors from the first", guess)
        sinker.assumptions.guards.append(guard)
        indices = op("Where", holds, wide, integers(node.graph, 0))  # or prime would fail first
    return sinker.sunk(remake(node, [anchors, indices])[0], [anchors, indices])


def _from_whole_table(sinker: Sinker, node: Node) -> Tensor | None:
    """`table[:rows][positions]` is `table[positions]`, unless some count back from the end."""
    (x, indices), axis = node.operands, node.attrs.get("axis", 0)
    if x.op != "slice" or not x.source.is_constant or not x.reads(Stage.OLD_ROWS):
        return None
    rows, guess = x.node.attrs["window"], ("from the front", node.graph.origin)
    if (rows.axis, rows.outer, rows.start) != (axis % x.rank, 1, 0) or sinker.refuted(guess):
        return None
    if indices.stage is not Stage.OLD_ROWS:  # those were checked when they were new
        holds = op("GreaterOrEqual", indices, integers(node.graph, 0, indices.dtype))
        guard = Guard(holds, node.graph.origin, "its indices are not negative", guess)
        sinker.assumptions.guards.append(guard)
    return sinker.sunk(remake(node, [x.source, indices])[0], [x.source, indices])


def _frames(sinker: Sinker, node: Node) -> Tensor | None:
    """As in `unfold`, row r reads from r + low to r + high. It belongs to the tile of the last."""
    x, indices = node.operands
    seam = seam_along(x, node.attrs.get("axis", 0) % x.rank) if x.joined else None
    if seam is None or indices.known_shape is None:
        return None
    for axis, count in enumerate(indices.shape):
        if (span := interval(indices, {axis: dims.of(ROW)})) is None:
            continue
        low, high = (end - dims.of(ROW) for end in span)
        if not (isinstance(low, int) and isinstance(high, int) and low >= 0):
            continue
        ends = Mark(axis, 1, (0, *(offset - high for offset in seam.offsets[1:-1]), count))
        sizes = [seam.stop - count - high, *(rows.size for rows in ends.windows())]
        if not all(map(dims.nonnegative, sizes)):
            continue
        tiles = []
        for rows in (rows for rows in ends.windows() if rows.size != 0):
            read = seam.between(rows.start + low, rows.stop + high)
            first = integers(node.graph, read.start, indices.dtype)
            places = op("Sub", sinker.take(indices, rows), first)
            tiles.append(remake(node, [sinker.take(x, read), places])[0])
        return views.concat(tiles, seam.axis + axis)
    return None


ONE_WAY.update(Gather=lambda *given: _frames(*given) or _from_whole_table(*given))
OVER_ANCHORS.update(Gather=_among_anchors, GatherElements=_among_anchors)
