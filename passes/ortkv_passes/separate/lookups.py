"""Gathers from joined rows whose indices reach only the anchors: sampled or nearest points."""

from ..ir import dims
from ..ir.build import op, remake
from ..ir.constants import integers
from ..ir.dims import Dim
from ..ir.graph import INT64, Node, Tensor
from ..program import Guard
from .sink import OVER_ANCHORS, Sinker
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


OVER_ANCHORS.update(Gather=_among_anchors, GatherElements=_among_anchors)
