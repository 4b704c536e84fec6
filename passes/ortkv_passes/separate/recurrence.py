"""A forward recurrent layer over joined rows: the queries go on from the anchors' last state."""

from collections.abc import Sequence

from ..ir import views
from ..ir.attributes import Note
from ..ir.build import build
from ..ir.graph import Node, Tensor
from .sink import OVER_ANCHORS, Sinker
from .tiles import holds_anchors, seam_along

_STATES = {"RNN": 1, "GRU": 1, "LSTM": 2}
_LENGTHS, _FIRST_STATE = 4, 5  # positions among the inputs


def _resumed(sinker: Sinker, node: Node) -> Sequence[Tensor] | None:
    x, states = node.operand(0), _STATES[node.op]
    forwards = node.attrs.get("direction", b"forward") == b"forward"
    if not forwards or node.optional(_LENGTHS) or (seam := seam_along(x, 0)) is None:
        return None
    ends = seam._replace(offsets=(0, seam.offsets[1], seam.stop))
    parts = [sinker.take(x, rows) for rows in ends.windows()]
    ordered = node.graph.lengths.ordered
    if not holds_anchors(parts[0]) or not all(ordered(1, part.shape[0]) for part in parts):
        return None
    attrs = {name: value for name, value in node.attrs.items() if name != Note.UNUSED}
    inputs = [node.optional(index) for index in range(max(len(node.inputs), _FIRST_STATE + states))]
    tiles = []
    for part in parts:
        rows, *last = build(node.graph, node.op, [part, *inputs[1:]], attrs, 1 + states)
        inputs[_FIRST_STATE : _FIRST_STATE + states] = last
        tiles.append(rows)
    return [views.concat(tiles, 0), *last][: node.output_count]


OVER_ANCHORS.update(dict.fromkeys(_STATES, _resumed))
