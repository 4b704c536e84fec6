"""Sink Concat: emit each operator once per tile, wherever it treats the joined axis row by row.

A tensor with tiles is a Concat whose parts depend on different queries. Its parts may be such
Concats again, on other axes. An operator that mixes the axis reads the Concat whole, which is
always right. The Concats that nothing reads any more are never emitted.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence

from ..core import dims, views
from ..core.build import attention, op, remake
from ..core.flow import backward, forward, restricted
from ..core.graph import Node, Tensor
from ..core.lengths import ANCHORS, OLD_ROWS, RANDOM
from ..core.marks import Mark
from ..core.rewrite import Rewrite
from ..core.topology import Topology
from ..program import Program, Stop
from .assume import Assumptions
from .masks import as_bias
from .take import Taker, scans_forwards


def cuts(x: Tensor) -> Iterator[Mark]:
    """The boundaries between tiles, outermost first."""
    if not x.joined:
        return
    own, parts = views.concat_mark(x), x.node.operands
    inner = [
        offset
        for offset, before, after in zip(own.offsets[1:], parts, parts[1:], strict=False)
        if before.joined or after.joined or views.side(before) != views.side(after)
    ]
    yield own._replace(offsets=(0, *inner, own.stop))
    for part in parts:
        yield from (cut for cut in cuts(part) if cut.axis != own.axis)


def cut_along(x: Tensor, axis: int) -> Mark | None:
    return next((cut for cut in cuts(x) if cut.axis == axis and cut.outer == 1), None)


def _holds_anchors(x: Tensor) -> bool:
    return bool(x.varies & (ANCHORS | OLD_ROWS)) and not x.on_queries


def _has_anchor_tile(x: Tensor) -> bool:
    return x.joined and any(_holds_anchors(p) or _has_anchor_tile(p) for p in x.node.operands)


class Sinker:
    def __init__(self, program: Program, refuted: Callable[[Hashable], bool]) -> None:
        self._program = program
        self.take = Taker().take
        self.assumptions = Assumptions(program, refuted)
        self.stops: dict[Node, Stop] = {}
        self.grown: dict[Tensor, tuple[Tensor, int]] = {}
        self._done: dict[Node, Sequence[Tensor]] = {}
        self._anchor_tiles = 0  # how many enclosing tiles hold anchor rows

    def run(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        rewrite = Rewrite()
        for node in Topology(outputs).nodes:
            inputs = rewrite.inputs(node)
            rewrite.record(node, [self._sunk(tensor, inputs) for tensor in rewrite.remake(node)])
            if self._program.mode == "grow":
                for tensor in node.outputs:
                    self._note_growth(rewrite[tensor])
        return [rewrite[tensor] for tensor in outputs]

    def _sunk(self, x: Tensor, given: Sequence[Tensor | None], depth: int = 0) -> Tensor:
        """x, just built on operands that are already sunk."""
        if x in given or not x.node.inputs or not x.varies & ~ANCHORS:
            return x
        if x.op in ("repeat", "reshape") and depth < 8:  # these may wrap the operator itself
            source = self._sunk(x.source, given, depth + 1)
            if source is not x.source:
                return self._sunk(remake(x.node, [source])[0], [source], depth + 1)
        if x.node not in self._done:
            self._done[x.node] = (
                self._by_tiles(x.node) or self._special(x.node) or self._whole(x.node)
            )
        return self._done[x.node][x.index]

    def _by_tiles(self, node: Node) -> Sequence[Tensor] | None:
        if (
            node.op == "concat"
            and len({views.side(p) for p in node.operands if p.fill is None}) > 1
        ):
            return node.outputs
        for index, operand in enumerate(node.inputs):
            for cut in cuts(operand) if operand else ():
                marks = forward(node, index, cut)
                if operand and marks and backward(node.outputs[0], marks[0]):
                    return self._split(
                        node, [views.slice_(operand, w) for w in cut.windows()], marks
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
            self._anchor_tiles += _holds_anchors(parts[index])
            tiles[index] = [self._sunk(x, inputs) for x in restricted(node, inputs, windows[index])]
            self._anchor_tiles -= _holds_anchors(parts[index])
        return [
            views.concat([tiles[index][output] for index in sorted(tiles)], mark.axis, mark.outer)
            for output, mark in enumerate(marks)
        ]

    def _special(self, node: Node) -> Sequence[Tensor] | None:
        """Operators that mix an axis, but not so that every row reads every other."""
        x, result = node.operands[0], None
        if node.op == "attention":
            result = self._masked_attention(node)
        elif node.op == "Softmax" and x.joined:
            result = self._masked_softmax(node)
        elif node.op == "MatMul" and x.op == "concat" and node.axes:
            result = self._product_without_zeros(node)
        elif node.op in ("CumSum", "CumProd"):
            scanned = node.outputs[0]
            if cut := next((cut for cut in cuts(x) if scans_forwards(scanned, cut)), None):
                result = views.concat([self.take(scanned, w) for w in cut.windows()], cut.axis)
        return None if result is None else [result]

    def _guess(self, rows: int, columns: int) -> Hashable | None:
        """Names the guess that a mask hides these columns, where that would save something."""
        growing = self._program.mode == "grow"
        later = columns > rows if growing else columns > OLD_ROWS
        return (
            (self._program.graph.origin, min(rows, RANDOM), min(columns, RANDOM)) if later else None
        )

    def _masked_attention(self, node: Node) -> Tensor | None:
        q, k, v = node.operands[:3]
        bias, cut = node.optional(3), cut_along(k, 2) or cut_along(v, 2)
        cut = cut or Mark(2, 1, (0, k.shape[2]))
        kept = cut.windows()
        if bias is not None and bias.shape[3] != 1:
            for window in kept[::-1]:
                columns = max(views.side(self.take(x, window)) for x in (k, v))
                guess = self._guess(views.side(q), columns)
                if len(kept) > 1 and self.assumptions.hidden(self.take(bias, window.on(3)), guess):
                    kept.remove(window)
            if len(kept) < len(cut.windows()):
                bias = views.concat([self.take(bias, window.on(3)) for window in kept], 3)
        k, v = (views.concat([self.take(x, window) for window in kept], 2) for x in (k, v))
        if bias is not None and bias.on_queries and not any(x.on_queries for x in (q, k, v)):
            bias = self.assumptions.settle_bias(bias, self._has_old_rows(q)) or bias
        result = attention(q, k, v, bias, node.attrs["scale"])
        if result.op != "attention":
            return result
        return self._whole(result.node)[0]

    def _masked_softmax(self, node: Node) -> Tensor | None:
        """Attention that was not recognised: a hidden block of scores becomes zeros."""
        x = node.operand(0)
        axis = node.attrs.get("axis", -1) % x.rank
        if (cut := cut_along(x, axis)) is None:
            return None
        parts = [views.slice_(x, window) for window in cut.windows()]
        rows, count = min(map(views.side, parts)), len(parts)
        while count > 1 and (mask := _mask_in(parts[count - 1])):
            if not self.assumptions.hidden(mask, self._guess(rows, views.side(parts[count - 1]))):
                break
            count -= 1
        if count == len(parts):
            return None
        visible = views.concat(parts[:count], axis)
        zeros = [views.full(node.graph, 0, x.dtype, part.shape) for part in parts[count:]]
        return views.concat([self._sunk(remake(node, [visible])[0], [visible]), *zeros], axis)

    def _product_without_zeros(self, node: Node) -> Tensor | None:
        a, b = node.operands
        last = a.node.operands[-1]
        if (
            last.fill != 0
            or views.concat_mark(a)[:2] != (a.rank - 1, 1)
            or a.shape[-1] != b.shape[-2:][0]
        ):
            return None
        kept = Mark(a.rank - 1, 1, (0, a.shape[-1] - last.shape[-1]))
        operands = [views.slice_(a, kept), self.take(b, kept.on(max(b.rank - 2, 0)))]
        return self._sunk(op("MatMul", *operands), operands)

    def _whole(self, node: Node) -> Sequence[Tensor]:
        if not node.outputs[0].on_queries or node.op == "concat":
            return node.outputs
        settled = self.assumptions.settled
        inputs = [tensor and settled.get(tensor, tensor) for tensor in node.inputs]
        for_anchors = any(map(_holds_anchors, node.operands))
        if for_anchors and (varying := [t for t in inputs if t and t.on_queries]):
            found = self.assumptions.settle(varying, self._has_old_rows(node.outputs[0]))
            replaced = dict(zip(varying, found or varying, strict=True))
            inputs = [tensor and replaced.get(tensor, tensor) for tensor in inputs]
        outputs = remake(node, inputs)
        if outputs[0].on_queries and (reason := self._why_stopped(outputs[0].node)):
            self.stops[outputs[0].node] = Stop(node.graph.origin, reason)
        return outputs

    def _has_old_rows(self, x: Tensor) -> bool:
        old, growing = self._program.rows[0], self._program.mode == "grow"
        return growing and dims.divide(dims.product(x.known_shape or ()), old) is not None

    def _why_stopped(self, node: Node) -> str | None:
        if node.op == "attention":
            anchors_ask = _holds_anchors(node.operand(0))
            if anchors_ask and (node.operand(1).on_queries or node.operand(2).on_queries):
                return "anchor rows attend to query rows, and no mask is seen to prevent it"
            return "the anchors' mask or bias depends on the queries" if anchors_ask else None
        if node.op == "MatMul" and node.operand(0).on_queries and not node.operand(0).joined:
            return None  # query rows that read keys or values, as in attention
        if any(map(_has_anchor_tile, node.operands)):
            if node.axes is None and not node.op.islower():
                return "nothing is known of this operator's rows, so it is taken to mix them"
            return "it mixes anchor rows with query rows"
        if self._anchor_tiles and any(map(_holds_anchors, node.operands)):
            drawn = any(tensor.varies & RANDOM for tensor in node.operands)
            return f"anchor rows meet a value that {'is random' if drawn else 'depends on the queries'}"
        return None

    def _note_growth(self, x: Tensor) -> None:
        """An original tensor's old rows, with its new rows appended, are the next step's old rows.

        That follows from letting a step have no rows: the old tile is then the whole tensor.
        """
        for cut in cuts(x):
            windows = cut.windows() if cut.outer == 1 else []
            for old, new in zip(windows, windows[1:], strict=False):
                if (old.size, new.size) == self._program.rows and not self._counts_rows(old.start):
                    rows = views.slice_(x, old)
                    others = dims.product(d for axis, d in enumerate(x.shape) if axis != cut.axis)
                    if not rows.on_queries and not self._counts_rows(others):
                        self.grown.setdefault(rows, (views.slice_(x, new), cut.axis))

    def _counts_rows(self, dim: dims.Dim) -> bool:
        return bool(set(dims.leaves(dim)) & set(dims.leaves(dims.total(self._program.rows))))


def _mask_in(scores: Tensor) -> Tensor | None:
    """The mask that was added to a block of scores, or that chose between them and a constant."""
    if scores.fill is not None:
        return scores
    if scores.op == "Where" and (masked := as_bias(scores)):
        return masked[1]
    if scores.op == "Cast":
        return _mask_in(scores.source) if scores.source.op != "Cast" else None
    if scores.op != "Add":
        return None
    return min(
        reversed(scores.node.operands), key=lambda term: (term.fill is None, term.op != "Where")
    )
