"""Lets the growing tensors of which a step reads only the last rows do without the others."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..ir import dims, periodic, views
from ..ir.build import remake
from ..ir.constants import as_list, integers
from ..ir.dims import Atom, Dim
from ..ir.flow import backward, restricted
from ..ir.graph import Measure, Node, Tensor, Type
from ..ir.marks import Mark, window
from ..ir.rewrite import Rewrite
from ..ir.stage import Stage, known_at
from ..ir.topology import Topology
from ..ops.attention.cached import CACHED_ATTENTION, CachedOperands
from ..ops.attention.visible import visible
from ..partition.cut import UNSET
from ..partition.grow import TAIL, control
from ..program import Program

KEPT = Atom("the kept rows")  # the last of the rows so far, which a window still holds
_MAX_DEPTH = 48


def slide_windows(program: Program) -> Program:
    """In `query`, read only the last `kept` rows where no earlier one can matter.

    CachedAttention(q, K, V, bias, length)  ->  CachedAttention(q, K, V, bias[length - kept:], kept)

    That is exact for any `kept` from the window up, so a runner drops rows when it likes, or never.
    """
    sliding = {x: slot.axis for x, slot in program.cache.items() if slot.rows}
    if not sliding:
        return program
    graph, query = program.graph, program.graphs["query"]
    with graph.measuring(query.measures):
        given, count = control(graph, "kept", program.rows.old)
        graph.declare(KEPT, Measure(count, None), known_at(Stage.OLD_ROWS))
        while sliding:
            readers = _Readers(program, sliding)
            roots = Rewrite().run([*query.outputs.values()], readers.visit)
            read = {x for node in Topology(roots).nodes for x in node.operands}
            if read.isdisjoint(sliding):
                break
            sliding = {x: axis for x, axis in sliding.items() if x not in read}
        is_read = not read.isdisjoint(readers.held.values())
        if not (sliding and (is_read or program.carried)):  # Beside state, one only counts rows.
            return program
        roots = Rewrite({held: x for x, held in readers.held.items()}).run(roots)
    name = program.unused_names().plain("kept")
    query = replace(
        query.with_outputs(roots),
        inputs={**query.inputs, name: given},
        defaults={**query.defaults, name: UNSET},
    )
    windows = {x: replace(program.cache[x], window=readers.reach) for x in sliding}
    note = f"Of {len(windows)} growing tensors, a cache keeps {readers.reach} rows at most."
    return replace(
        program,
        graphs={**program.graphs, "query": query},
        cache={**program.cache, **windows},
        controls={**program.controls, "kept": given},
        notes=[*program.notes, note],
    )


class _Readers:
    """Restates the nodes that reach a bounded way back, on stand-ins for the `sliding` tensors.

    A tensor whose own input is still read afterwards needs all its rows.
    """

    def __init__(self, program: Program, sliding: Mapping[Tensor, int]) -> None:
        self.reach = 1  # the most old rows that any of them needs
        self.held = {x: x.graph.input("cache", Type(x.dtype, x.shape), x.causes) for x in sliding}
        self._axes, (self._old, self._new) = sliding, program.rows
        self._dropped = self._old - dims.of(KEPT)
        # In these terms it shows that the tail, and the kept rows, are no more than all.
        atom = dims.as_atom(self._new)
        self._with_tail = {atom: self._new + dims.of(TAIL)} if atom else {}
        self._ordering = {dims.leaves(self._old)[0]: self._old + dims.of(KEPT), **self._with_tail}
        self._taken: dict[tuple[Tensor, Mark], Tensor] = {}
        self._softmaxes: set[Tensor] = set()  # that give the dropped columns no weight

    def visit(self, _: Node, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        rules = {CACHED_ATTENTION: self._attention, "MatMul": self._weighted, "slice": self._slice}
        rule = rules.get(outputs[0].op) if len(outputs) == 1 else None
        return [found] if rule and (found := rule(outputs[0])) else outputs

    def _attention(self, x: Tensor) -> Tensor | None:
        given = CachedOperands.of(x.node)
        slides = given.keys in self.held and given.values in self.held
        if not (slides and as_list(given.length) == [self._old] and given.bias):
            return None
        if not self._hides_dropped(given.bias):
            return None
        given = given._replace(
            keys=self.held[given.keys],
            values=self.held[given.values],
            bias=self._kept(given.bias, 3),
            shown=given.shown and self._kept(given.shown, 3),
            length=integers(x.graph, dims.of(KEPT)),
        )
        return remake(x.node, given)[0]

    def _weighted(self, x: Tensor) -> Tensor | None:
        """Attention that is not fused, as one with capped scores."""
        weights, values = x.node.operands
        if min(len(t.known_shape or ()) for t in (weights, values)) < 2:
            return None
        softmax = _softmax_behind(weights) if self._spans_old(weights.shape[-1]) else None
        if softmax is None or not self._hides_dropped(softmax.source):
            return None
        self._softmaxes.add(softmax)
        operands = self._kept(weights, weights.rank - 1), self._kept(values, values.rank - 2)
        return remake(x.node, operands)[0]

    def _slice(self, x: Tensor) -> Tensor | None:
        """The rows before a convolution or a shift, which may follow some padding."""
        source, rows = x.source, x.node.attrs["window"]
        if rows.outer != 1 or not dims.mentions(rows.start, self._old):
            return None
        moved = rows.between(rows.start - self._dropped, rows.stop - self._dropped)
        if self._axes.get(source) == rows.axis:
            return views.slice_(self.held[source], moved) if self._reaches(rows.start) else None
        parts = source.node.operands if _is_joined_on(source, rows.axis) else [source]
        long = [i for i, part in enumerate(parts) if self._spans_old(part.shape[rows.axis])]
        if len(long) != 1:
            return None
        first = rows.start - dims.total(part.shape[rows.axis] for part in parts[: long[0]])
        if not self._reaches(first):
            return None
        # Joining all the kept rows to the new ones would copy them in each step.
        unread = dims.maximum(dims.of(KEPT) - max(self._back(first) or 0, 0), 0)
        kept = self._kept(parts[long[0]], rows.axis)
        parts[long[0]] = views.slice_(kept, window(rows.axis, unread, kept.shape[rows.axis]))
        moved = moved.between(moved.start - unread, moved.stop - unread)
        return views.slice_(views.concat(parts, rows.axis), moved)

    def _hides_dropped(self, scores: Tensor) -> bool:
        if not self._spans_old(scores.shape[-1]):
            return False
        rows, block = scores.shape[-2], self._take(scores, window(scores.rank - 1, 0, self._old))
        first = visible(block, self._new - rows if self._ordered(rows, self._new) else 0).first
        return first is not None and self._reaches(first)

    def _reaches(self, first: Dim) -> bool:
        """Whether that row lies a bounded way before the new ones. The window then covers it."""
        back = self._back(first)
        self.reach = max(self.reach, back or 0)
        return back is not None

    def _back(self, first: Dim) -> int | None:
        return periodic.most(dims.substitute(self._old - first, self._with_tail))

    def _spans_old(self, length: Dim) -> bool:
        return dims.nonnegative(length - self._old)

    def _ordered(self, a: Dim, b: Dim) -> bool:
        return dims.nonnegative(dims.substitute(b - a, self._ordering))

    def _kept(self, x: Tensor, axis: int) -> Tensor:
        length = x.shape[axis]
        return x if length == 1 else self._take(x, window(axis, self._dropped, length))

    def _take(self, x: Tensor, rows: Mark, depth: int = 0) -> Tensor:
        """Some rows of x, computed from rows of its operands as far back as that is possible."""
        if (x, rows) not in self._taken:
            follows = depth < _MAX_DEPTH and not (x.is_constant or x.is_random)
            found = self._computed(x, rows, depth + 1) if follows else None
            self._taken[x, rows] = found or views.slice_(x, rows)
        return self._taken[x, rows]

    def _computed(self, x: Tensor, rows: Mark, depth: int) -> Tensor | None:
        node, axis = x.node, rows.axis
        if rows.outer * rows.size == x.shape[axis]:
            return x
        is_kept = rows.outer == 1 and self._ordered(self._dropped, rows.start)
        moved = rows.between(rows.start - self._dropped, rows.stop - self._dropped)
        if is_kept and self._axes.get(x) == axis:
            return views.slice_(self.held[x], moved)
        if is_kept and x in self._softmaxes and axis == x.rank - 1:
            return views.slice_(remake(node, [self._kept(x.source, axis)])[0], moved)
        if x.op == "slice" and (own := node.attrs["window"])[:2] == rows[:2]:
            shifted = rows.between(own.start + rows.start, own.start + rows.stop)
            return self._take(x.source, shifted, depth)
        if rows.outer == 1 and _is_joined_on(x, axis):
            return self._of_parts(x, rows, depth)
        if any(t.known_shape is None for t in node.operands) or not (marks := backward(x, rows)):
            return None
        pairs = zip(node.inputs, marks, strict=True)
        inputs = [self._take(t, mark, depth) if t and mark else t for t, mark in pairs]
        return restricted(node, inputs, rows)[x.index]

    def _of_parts(self, x: Tensor, rows: Mark, depth: int) -> Tensor | None:
        ordered, pieces = self._ordered, []
        for part, span in zip(x.node.operands, views.concat_mark(x).windows(), strict=True):
            if ordered(span.stop, rows.start) or ordered(rows.stop, span.start):
                continue
            starts = [a for a, b in _both_ways(rows.start, span.start) if ordered(b, a)]
            stops = [a for a, b in _both_ways(rows.stop, span.stop) if ordered(a, b)]
            if not (starts and stops and ordered(starts[0], stops[0])):
                return None
            inside = rows.between(starts[0] - span.start, stops[0] - span.start)
            pieces.append(self._take(part, inside, depth))
        return views.concat(pieces, rows.axis) if pieces else None


def _both_ways(a: Dim, b: Dim) -> tuple[tuple[Dim, Dim], ...]:
    return (a, b), (b, a)


def _is_joined_on(x: Tensor, axis: int) -> bool:
    return x.op == "concat" and views.concat_mark(x)[:2] == (axis, 1)


def _softmax_behind(x: Tensor) -> Tensor | None:
    """A softmax along the last axis, if x is 0 in each column where that is."""
    if x.op == "Softmax":
        return x if x.node.attrs.get("axis", -1) % x.rank == x.rank - 1 else None
    if x.op == "Where":
        _, cleared, weights = x.node.operands
        is_cleared = cleared.fill == 0 and weights.known_shape == x.shape
        return _softmax_behind(weights) if is_cleared else None
    if x.op == "slice":
        rows = x.node.attrs["window"]
        in_place = rows.axis != x.rank - 1 or (rows.outer, rows.start) == (1, 0)
    else:
        in_place = x.op in ("Cast", "reshape") and (x.source.known_shape or ())[-1:] == x.shape[-1:]
    return _softmax_behind(x.source) if in_place else None
