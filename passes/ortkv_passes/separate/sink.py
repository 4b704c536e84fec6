"""Moves a concat of anchors and queries past each operator that treats its rows apart.

    MatMul(concat(a, q), w)  ->  concat(MatMul(a, w), MatMul(q, w))

An operator that mixes the axis reads the Concat whole, which is always right. The Concats that
nothing reads any more are never emitted.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise

from ..ir import dims, views
from ..ir.build import remake
from ..ir.flow import backward, forward, restricted
from ..ir.graph import PRIMITIVES, Node, Tensor
from ..ir.marks import Mark
from ..ir.rewrite import Rewrite
from ..ir.stage import Stage
from ..ir.topology import Topology
from ..ops.attention.neutral import ATTENTION
from ..program import Carried, Program, Stop
from .assume import Assumptions
from .take import Taker
from .tiles import has_anchor_tile, holds_anchors, seams

SinkRule = Callable[["Sinker", Node], Tensor | Sequence[Tensor] | None]
# For operators that mix the joined axis, but not wholly. Other files add to these.
ONE_WAY: dict[str, SinkRule] = {}
OVER_ANCHORS: dict[str, SinkRule] = {}  # they read the anchors' rows alone, so there must be some


class Sinker:
    def __init__(self, program: Program, refuted: Callable[[Hashable], bool]) -> None:
        self.program, self.refuted = program, refuted
        self.take = Taker().take
        self.assumptions = Assumptions(program, refuted)
        self.stops: dict[Node, Stop] = {}
        self.grown: dict[Tensor, tuple[Tensor, int]] = {}
        self.carried: dict[Tensor, Carried] = {}  # by its value after the old rows
        self._done: dict[Node, Sequence[Tensor]] = {}
        self._anchor_tiles = 0  # how many enclosing tiles hold anchor rows

    def run(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        rewrite = Rewrite()
        for node in Topology(outputs).nodes:
            inputs = rewrite.inputs(node)
            rewrite.record(node, [self.sunk(tensor, inputs) for tensor in rewrite.remake(node)])
            for tensor in node.outputs:
                if tensor.reads(Stage.OLD_ROWS):
                    self._note_growth(rewrite[tensor])
        return [rewrite[tensor] for tensor in outputs]

    def sunk(self, x: Tensor, given: Sequence[Tensor | None], depth: int = 0) -> Tensor:
        """x, just built on operands that are already sunk."""
        # In a fixed-length export, the anchors' scores keep constant columns for the queries.
        masked = x.op == "Softmax" and self._anchor_tiles
        if x in given or not x.node.inputs or not (masked or x.stage > Stage.ANCHORS):
            return x
        if x.op in ("repeat", "reshape") and depth < 8:  # these may wrap the operator itself
            source = self.sunk(x.source, given, depth + 1)
            if source is not x.source:
                return self.sunk(remake(x.node, [source])[0], [source], depth + 1)
        if x.node not in self._done:
            self._done[x.node] = (
                self._by_tiles(x.node) or self._by_rule(x.node) or self.whole(x.node)
            )
        return self._done[x.node][x.index]

    def _by_tiles(self, node: Node) -> Sequence[Tensor] | None:
        if node.op == "concat" and len({p.side for p in node.operands if p.fill is None}) > 1:
            return node.outputs
        for index, operand in enumerate(node.inputs):
            for seam in seams(operand) if operand else ():
                marks = forward(node, index, seam)
                if operand and marks and backward(node.outputs[0], marks[0]):
                    return self._split(
                        node, [views.slice_(operand, w) for w in seam.windows()], marks
                    )
        return None

    def _split(self, node: Node, parts: list[Tensor], marks: list[Mark]) -> list[Tensor]:
        windows, tiles = marks[0].windows(), {}
        # Anchors first: what is assumed for them then holds for the queries as well.
        for index in sorted(range(len(parts)), key=lambda index: parts[index].on_queries):
            sources = backward(node.outputs[0], windows[index]) or ()
            inputs = [
                self.take(operand, mark) if operand and mark else operand
                for operand, mark in zip(node.inputs, sources, strict=True)
            ]
            self._anchor_tiles += holds_anchors(parts[index])
            tiles[index] = [self.sunk(x, inputs) for x in restricted(node, inputs, windows[index])]
            self._anchor_tiles -= holds_anchors(parts[index])
        return [
            views.concat([tiles[index][output] for index in sorted(tiles)], mark.axis, mark.outer)
            for output, mark in enumerate(marks)
        ]

    def _by_rule(self, node: Node) -> Sequence[Tensor] | None:
        has_anchors = node.axes is not None and not node.outputs[0].reads(Stage.OLD_ROWS)
        for rules in (ONE_WAY, OVER_ANCHORS if has_anchors else {}):
            if node.op in rules and (result := rules[node.op](self, node)):
                return [result] if isinstance(result, Tensor) else result
        return None

    def whole(self, node: Node) -> Sequence[Tensor]:
        """The node on whole operands. Where it has anchor rows, try to keep queries out of it."""
        if not node.outputs[0].on_queries or node.op == "concat":
            return node.outputs
        settled = self.assumptions.settled
        inputs = [tensor and settled.get(tensor, tensor) for tensor in node.inputs]
        for_anchors = any(map(holds_anchors, node.operands))
        if for_anchors and (varying := [t for t in inputs if t and t.on_queries]):
            found = self.assumptions.settle(varying, node.outputs[0])
            replaced = dict(zip(varying, found or varying, strict=True))
            inputs = [tensor and replaced.get(tensor, tensor) for tensor in inputs]
        outputs = remake(node, inputs)
        if outputs[0].on_queries and (reason := self._why_stopped(outputs[0].node)):
            self.stops[outputs[0].node] = Stop(node.graph.origin, reason)
        return outputs

    def _why_stopped(self, node: Node) -> str | None:
        if node.op == ATTENTION:
            anchors_ask = holds_anchors(node.operand(0))
            if anchors_ask and (node.operand(1).on_queries or node.operand(2).on_queries):
                return "anchor rows attend to query rows, and no mask is seen to prevent it"
            return "the anchors' mask or bias depends on the queries" if anchors_ask else None
        if node.op == "MatMul" and node.operand(0).on_queries and not node.operand(0).joined:
            return None  # query rows that read keys or values, as in attention
        if any(map(has_anchor_tile, node.operands)):
            if any(tensor.known_shape is None for tensor in node.operands):
                return "an operand has an unknown rank, so it is taken to mix rows"
            if node.axes is None and node.op not in PRIMITIVES:
                return "nothing is known of this operator's rows, so it is taken to mix them"
            return "it mixes anchor rows with query rows"
        if self._anchor_tiles and any(map(holds_anchors, node.operands)):
            drawn = any(tensor.is_random for tensor in node.operands)
            return "anchor rows meet a " + (
                "random value" if drawn else "value that queries change"
            )
        return None

    def _note_growth(self, x: Tensor) -> None:
        """An original tensor's old rows, with its new rows appended, are the next step's old rows.

        That follows from letting a step have no rows: the old tile is then the whole tensor.
        """
        for seam in seams(x):
            windows = seam.windows() if seam.outer == 1 else []
            for old, new in pairwise(windows):
                if (old.size, new.size) == self.program.rows and not self._counts_rows(old.start):
                    rows = views.slice_(x, old)
                    others = dims.product(d for axis, d in enumerate(x.shape) if axis != seam.axis)
                    if not rows.on_queries and not self._counts_rows(others):
                        self.grown.setdefault(rows, (views.slice_(x, new), seam.axis))

    def _counts_rows(self, dim: dims.Dim) -> bool:
        return dims.mentions(dim, dims.total(self.program.rows))
