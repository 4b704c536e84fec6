"""Finds for each tensor that has an axis of time which rows are final, and how to compute them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ..ir import dims, periodic, views
from ..ir.attributes import Note
from ..ir.build import carriers, op, remake, row_labels
from ..ir.dims import Atom, Dim, Shape
from ..ir.flow import backward, forward, restricted
from ..ir.graph import INT64, PRIMITIVES, Graph, Measure, Origin, Tensor, Type
from ..ir.marks import Mark, with_length
from ..ir.stage import NEW_ROWS, Stage, known_at
from ..ir.topology import Topology
from .counts import Count, earliest
from .edges import Edge, after_first_rows, with_edges
from .flow import Flow, Moment

Rule = Callable[["Flows", Tensor], Flow | Tensor | None]
"""Takes a result that mixes its axis of time. Returns its flow, or another tensor equal to it."""
ALONG_TIME: dict[str, Rule] = {}
Reader = Callable[[Tensor, Mark], Tensor]
_DRAWS = ("Bernoulli", "Dropout", "RandomNormalLike", "RandomUniformLike")


class Unstreamable(Exception):
    """No rule gives the rows of this tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def along_time(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        ALONG_TIME.update(dict.fromkeys(names, rule))
        return rule

    return register


class Flows:
    """`totals` gives each of the original's lengths in terms of the rows so far."""

    def __init__(self, graph: Graph, totals: Mapping[Atom, Dim]) -> None:
        self.graph, self._totals = graph, totals
        self.equal: dict[Dim, Origin] = {}  # differences of lengths that must be 0 in the end
        self.carried_nodes: set[int] = set()  # the positions of those that a rule has taken
        self._found: dict[Tensor, Flow | Tensor] = {}
        self._all: list[Flow] = []
        self._placeholders = itertools.count()
        unknown = graph.input("place", Type(INT64, ()), known_at(Stage.OLD_ROWS))
        start, rows = (
            graph.declare(Atom(name), Measure(unknown, None), unknown.causes)
            for name in ("some row", "some rows")
        )
        self.somewhere = Mark(0, 1, (start, start + rows))
        """A window for trials. What is taken from it depends on no length of the whole."""

    def add(self, flow: Flow) -> Flow:
        self._found[flow.whole] = flow
        self._all.append(flow)
        return flow

    def of(self, x: Tensor) -> Flow:
        """Raises `Unstreamable`, with the first tensor behind x that has no flow."""
        if isinstance(found := self.attempt(x), Tensor):
            raise Unstreamable(found)
        return found

    def attempt(self, x: Tensor) -> Flow | Tensor:
        """Its flow, or else that tensor."""
        if x not in self._found:
            origin, self.graph.origin = self.graph.origin, x.node.origin
            self._found[x] = x  # also if a rule leads back to it
            try:
                if found := self._derived(x):
                    self._found[x] = found if isinstance(found, Flow) else self.of(found)
            except Unstreamable as error:
                self._found[x] = error.tensor
            self.graph.origin = origin
        return self._found[x]

    def behind(self, results: Sequence[Flow]) -> list[Flow]:
        """All that these are computed from, in order."""
        needed = set(results)
        for flow in reversed(self._all):
            needed.update(s for s in flow.sources if flow in needed and not s.anywhere)
        return [flow for flow in self._all if flow in needed]

    def time_axes(self, x: Tensor) -> list[int]:
        return [a for a, n in enumerate(x.known_shape or ()) if self.graph.lengths.on_queries(n)]

    def so_far(self, length: Dim) -> Count:
        """One of the original's lengths, were the stream to end now. It must never shrink."""
        return Count(dims.substitute(length, self._totals))

    def require_equal(self, a: Dim, b: Dim) -> None:
        if a != b:
            self.equal.setdefault(a - b, self.graph.origin)

    def require_steady(self, x: Tensor, *operands: Tensor | None) -> None:
        """Raise unless these operands of x are known before the stream begins."""
        for operand in operands:
            if operand and operand.on_queries:
                if not self.time_axes(operand) and NEW_ROWS in operand.causes:
                    self.of(operand)  # for the node that summed over time
                raise Unstreamable(x)

    def edges(self, x: Tensor, operands: Sequence[Tensor], only_first: bool) -> list[Edge]:
        """The ends of streams that these operands of x come from. Raises if they need more."""
        found, cone = [], Topology(operands, lambda t: not t.on_queries or self._is_end(t))
        for result in (node.outputs[0] for node in cone.nodes):
            if self.time_axes(result) or NEW_ROWS not in result.causes or result.is_random:
                self.require_steady(x, *operands)
        for rows in cone.given:
            edge = Edge.of(rows, self.of(rows.source)) if rows.on_queries else None
            if rows.on_queries and (edge is None or (only_first and not edge.is_first)):
                raise Unstreamable(rows)
            found += [edge] if edge else []
        return found

    def _is_end(self, x: Tensor) -> bool:
        return x.op == "slice" and not self.time_axes(x) and bool(self.time_axes(x.source))

    def placeholder(self, dtype: int, shape: Shape, like: Tensor) -> Tensor:
        """Stands for the whole of a flow that no single operator gives."""
        return self.graph.input(f"flow {next(self._placeholders)}", Type(dtype, shape), like.causes)

    def sliding(
        self,
        x: Tensor,
        span: int,
        stride: int,
        gives: int,
        apply: Callable[[Tensor], Tensor],
        like: Tensor,
        axis: int | None = None,
    ) -> Tensor:
        """Window t, the `span` rows of x from `t * stride`, `gives` so many rows of the result.

        `apply` takes one window or more, and perhaps part of the next. The result is `like` that
        tensor but for its length, along `axis` or else that of x.
        """
        source = self.of(x)
        axis = source.axis if axis is None else axis
        if source.outer != 1:
            raise Unstreamable(like)

        def windows(rows: Dim) -> Dim:
            return periodic.floor_divide(rows - span, stride) + 1

        def compute(moment: Moment) -> Tensor:
            given = moment.since(source, done.value, lambda count: stride * count, span)
            rows = moment.rows(flow)
            return views.slice_(apply(given), flow.window(0, rows)) if rows != 0 else flow.zeros(0)

        done = source.final.mapped(windows)
        shape = with_length(like.shape, axis, gives * windows(source.length))
        whole, final = self.placeholder(like.dtype, shape, like), done.mapped(lambda n: gives * n)
        flow = self.add(Flow(whole, axis, 1, final, compute, [source]))
        return whole

    def rows_by_place(self, x: Tensor, window: Mark, read: Reader) -> Tensor:
        """A window of x, computed from windows of its operands as far back as that is possible.

        `read` gives those of tensors that have one axis of time, and values that come with it.
        """
        taken: dict[tuple[Tensor, Mark], Tensor] = {}

        def take(x: Tensor, window: Mark) -> Tensor:
            if (x, window) not in taken:
                taken[x, window] = compute(x, window)
            return taken[x, window]

        def compute(x: Tensor, window: Mark) -> Tensor:
            node = x.node
            if NEW_ROWS in x.causes and len(self.time_axes(x)) == 1 and x in self._found:
                return read(x, window)
            if x.op == "slice" and (own := node.attrs["window"])[:2] == window[:2]:
                shifted = window.between(own.start + window.start, own.start + window.stop)
                return take(x.source, shifted)
            if not x.on_queries or x.is_random or not (marks := backward(x, window)):
                return views.slice_(x, window)
            pairs = zip(node.inputs, marks, strict=True)
            inputs = [
                take(operand, mark) if operand and mark else operand for operand, mark in pairs
            ]
            return restricted(node, inputs, window)[x.index]

        return take(x, window)

    def _derived(self, x: Tensor) -> Flow | Tensor | None:
        axes, node = self.time_axes(x), x.node
        if len(axes) == 1 and (flow := self._by_place(x, axes[0]) or self._row_wise(x, axes[0])):
            return flow
        has_rule = x.op in ALONG_TIME and all(t.known_shape is not None for t in node.operands)
        if len(axes) == 1 and has_rule and (found := ALONG_TIME[x.op](self, x)):
            self.carried_nodes.add(node.origin.position)
            return found
        for operand in node.operands:  # It may be one of those that has no flow.
            if NEW_ROWS in operand.causes or self.time_axes(operand):
                self.of(operand)
        return None

    def _by_place(self, x: Tensor, axis: int) -> Flow | None:
        """Positions, and all that follows from them row by row, need no state."""
        if NEW_ROWS in x.causes or x.is_random:
            return None

        def anywhere(window: Mark) -> Tensor:
            return self.rows_by_place(x, window, views.slice_)

        if anywhere(self.somewhere.on(axis)).on_queries:
            return None

        def compute(moment: Moment) -> Tensor:
            return moment.read(flow, flow.final.value, moment.rows(flow))

        flow = Flow(x, axis, 1, self.so_far(x.shape[axis]), compute, (), anywhere)
        return self.add(flow) if rises(x.shape[axis]) else None

    def _row_wise(self, x: Tensor, axis: int) -> Flow | None:
        node = x.node
        if not (places := self._carriers(x, axis)):
            return None
        sources = {index: self.of(node.operand(index)) for index in places}
        others = {i: t for i, t in enumerate(node.inputs) if t and i not in places}
        edges = self.edges(x, [*others.values()], only_first=True)
        coming = [flow for flow in sources.values() if not flow.anywhere] or [*sources.values()]
        outer = coming[0].outer
        if any(sources[i].axis != a for i, a in places.items()):
            return None
        if any(flow.outer != outer for flow in coming) or dims.divide(x.shape[axis], outer) is None:
            return None
        for index, flow in sources.items():
            self.require_equal(x.shape[axis], flow.whole.shape[flow.axis])
            if flow.outer != outer:  # positions, folded as the rows that they meet are
                sources[index] = replace(flow, outer=outer)

        def compute(moment: Moment) -> Tensor:
            inputs, rows = list(node.inputs), moment.rows(result)
            for index, given in zip(
                others, with_edges([*others.values()], edges, moment), strict=True
            ):
                inputs[index] = given
            for index, flow in sources.items():
                inputs[index] = moment.read(flow, result.final.value, rows)
            return remake(node, inputs)[x.index] if rows != 0 else result.zeros(0)

        final = after_first_rows(earliest(*(flow.final for flow in coming)), edges)
        result = Flow(
            x, axis, outer, final, compute, [*sources.values(), *(e.source for e in edges)]
        )
        return self.add(result)

    def _carriers(self, x: Tensor, axis: int) -> dict[int, int] | None:
        """The operands whose rows become those of x, each with its axis, if none mixes them."""
        node = x.node
        timed = {i: axes for i, t in enumerate(node.inputs) if t and (axes := self.time_axes(t))}
        if node.op in PRIMITIVES:
            if node.op == "reshape" or any(
                map(self.graph.lengths.on_queries, map(dims.of, node.atoms))
            ):
                return None
            moved = {i: forward(node, i, Mark(axes[0], 1, (0, 1))) for i, axes in timed.items()}
            follows = all(marks and marks[0][:2] == (axis, 1) for marks in moved.values())
            return {index: axes[0] for index, axes in timed.items()} if follows else None
        if Note.DRAW in node.attrs:
            return {0: axis} if node.op in _DRAWS and timed == {0: [axis]} else None
        label = node.axes.outputs[x.index][axis] if node.axes else None
        found = dict(carriers(node, label)) if label in row_labels(node) else {}
        follows = all([found.get(index)] == axes for index, axes in timed.items())
        return {index: found[index] for index in timed} if follows else None


def rises(length: Dim) -> bool:
    """Whether more input never makes it shorter."""
    if dims.nonnegative(length) and not any(
        a.args for atoms, _ in dims.terms(length) for a in atoms
    ):
        return True
    rows = dims.of(dims.leaves(length)[0])
    alike = dims.substitute(length, dict.fromkeys(dims.leaves(length), rows))
    return periodic.nonnegative(dims.substitute(alike, {dims.leaves(rows)[0]: rows + 1}) - alike)


def on_rows(x: Tensor, **attrs: object) -> Callable[[Tensor], Tensor]:
    """The operator that makes x, on another first operand and with these attributes changed."""
    node = x.node
    return lambda rows: op(node.op, rows, *node.inputs[1:], **node.attrs | attrs)
