"""A tensor whose rows come over time, and one run of the graph that computes some of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..ir import dims, periodic, views
from ..ir.constants import integers
from ..ir.dims import Atom, Dim
from ..ir.graph import Graph, Measure, Origin, Tensor, Type
from ..ir.marks import Mark, with_length
from ..ir.stage import NEW_ROW_COUNT, Stage, known_at, union
from ..program import Guard
from .counts import Count, at_least_zero

Start = Callable[[Dim], Dim]
_NONE: Dim = 0


def _same(count: Dim) -> Dim:
    return count


@dataclass(eq=False)
class Flow:
    whole: Tensor  # as the original graph has it, for all time
    axis: int
    outer: Dim  # the axis has so many runs of rows, as in a `Mark`
    final: Count
    compute: Callable[[Moment], Tensor]  # the rows that become final at that moment
    sources: Sequence[Flow] = ()
    anywhere: Callable[[Mark], Tensor] | None = None  # any rows, if they follow from their place
    origin: Origin = field(init=False)

    def __post_init__(self) -> None:
        self.origin = self.whole.graph.origin

    @property
    def length(self) -> Dim:
        return dims.exact(self.whole.shape[self.axis], self.outer)

    def window(self, start: Dim, stop: Dim) -> Mark:
        return Mark(self.axis, self.outer, (start, stop))

    def shape(self, rows: Dim) -> dims.Shape:
        return with_length(self.whole.shape, self.axis, self.outer * rows)

    def rows_of(self, x: Tensor) -> Dim:
        return dims.exact(x.shape[self.axis], self.outer)

    def zeros(self, rows: Dim) -> Tensor:
        return views.full(self.whole.graph, 0, self.whole.dtype, self.shape(rows))


class Clock(NamedTuple):
    """The unknowns that counts are written in."""

    old: Mapping[Atom, Dim]  # the rows that each input has had, and those that a step adds
    totals: Mapping[Atom, Dim]  # the original's lengths, if the stream were to end with those
    shortest: int  # the fewest rows that it can end with


class Moment:
    """The rows that are final before any input, which `prime` computes to fill the state.

    A `Step` is given that state. Rules are written for both at once.
    """

    is_first = True

    def __init__(self, graph: Graph, clock: Clock) -> None:
        self.graph, self.clock = graph, clock
        self.new: dict[Flow, Tensor] = {}
        self.kept: dict[Hashable, Tensor] = {}  # the state after this moment
        self.guards: list[Guard] = []
        self._later: Mapping[Atom, Dim] = dict.fromkeys(clock.old, 0)

    def run(self, flows: Sequence[Flow]) -> None:
        for flow in flows:
            self.graph.origin = flow.origin
            self.new[flow] = flow.compute(self)

    def require(self, holds: Tensor, assumes: str) -> None:
        self.guards.append(Guard(holds, self.graph.origin, assumes))

    def earlier(self, count: Dim) -> Dim:
        """What a count was before this moment."""
        return 0

    def later(self, count: Dim) -> Dim:
        return dims.substitute(count, self._later)

    def at_the_end(self, length: Dim) -> Dim:
        """One of the original's lengths if the stream ends now, and else 0."""
        return 0

    def rows(self, flow: Flow) -> Dim:
        """How many become final."""
        return self.later(flow.final.value)

    def named(self, length: Dim) -> Dim:
        """The same length, fit for a shape."""
        return length

    def state(self, key: Hashable, first: Tensor, rows: tuple[Flow, Dim] | None = None) -> Tensor:
        """What the last moment kept, or else `first`. It may hold a count of a flow's `rows`."""
        return first

    def since(self, flow: Flow, done: Dim, start: Start = _same, at_least: int = 0) -> Tensor:
        """The final rows that a reader still needs, and after them zeros up to `at_least` rows.

        With a count of its own rows `done`, the reader needs those from `start(done)` on.
        """
        final, first = flow.final.value, start(self.earlier(done))
        if flow.anywhere:
            rows = self.named(dims.maximum(self.earlier(final) - first + self.rows(flow), 0))
            parts, held, skipped = [flow.anywhere(flow.window(first, first + rows))], _NONE, _NONE
        else:
            parts, held = [self.new[flow]], at_least_zero(final - start(done))
            skipped = self.named(at_least_zero(first - self.earlier(final)))
        if held != 0:
            parts.insert(0, self.state((flow, held), flow.zeros(0), (flow, held)))
        length = dims.total(map(flow.rows_of, parts))
        filler = self.graph.lengths.maximum(at_least + skipped - length, 0)
        joined = views.concat([*parts, flow.zeros(filler)], flow.axis, flow.outer)
        if held != 0:
            still_needed = flow.window(0 if start(done) == 0 else length - self.later(held), length)
            self.kept[flow, held] = views.slice_(joined, still_needed)
        return views.slice_(joined, flow.window(skipped, length + filler))

    def read(self, flow: Flow, done: Dim, rows: Dim, start: Start = _same) -> Tensor:
        """The first `rows` of those, which must be final."""
        if flow.anywhere:
            return flow.anywhere(flow.window(first := start(self.earlier(done)), first + rows))
        return views.slice_(self.since(flow, done, start), flow.window(0, rows))


class Step(Moment):
    """A call with new rows. With `end` at 1 it is the last, and every remaining row is final."""

    is_first = False

    def __init__(self, graph: Graph, clock: Clock, end: Dim) -> None:
        super().__init__(graph, clock)
        self.given: dict[Hashable, Tensor] = {}  # the graph's inputs that hold the state
        self.held: dict[Tensor, tuple[Flow, Dim]] = {}  # of those that are rows: whose, how many
        self.end = end
        self._later = {old: dims.of(old) + new for old, new in clock.old.items()}
        self._lengths: dict[Dim, Dim] = {}
        self._counted: dict[Dim, Dim] = {}

    def earlier(self, count: Dim) -> Dim:
        return count

    def at_the_end(self, length: Dim) -> Dim:
        total = dims.substitute(length, self.clock.totals)
        return self.end * self.later(periodic.constant(total, self.clock.shortest))

    def rows(self, flow: Flow) -> Dim:
        final = flow.final.value
        return self.named(self.later(final) - final + self.at_the_end(flow.length - final))

    def named(self, length: Dim) -> Dim:
        if all(c > 0 and not any(a.args for a in atoms) for atoms, c in dims.terms(length)):
            return length
        if length not in self._counted:  # One symbol, so that tensors in step have equal shapes.
            atom, value = Atom(f"rows {len(self._counted)}"), integers(self.graph, [length])
            causes = union(value.causes, frozenset([NEW_ROW_COUNT]))
            self._counted[length] = self.graph.declare(atom, Measure(value, None), causes)
        return self._counted[length]

    def state(self, key: Hashable, first: Tensor, rows: tuple[Flow, Dim] | None = None) -> Tensor:
        if key in self.given:
            return self.given[key]
        shape: list[Dim | None] = list(first.shape)
        if rows:  # A count that varies is read off the state, where that is simpler.
            flow, count = rows
            varies = flow.outer == 1 and not self.clock.old.keys().isdisjoint(dims.leaves(count))
            shape[flow.axis] = self._lengths.get(count) if varies else flow.outer * count
        kind = Type(first.dtype, tuple(shape))
        given = self.given[key] = self.graph.input("state", kind, known_at(Stage.OLD_ROWS))
        if rows:
            self.held[given] = rows
            self._lengths.setdefault(count, flow.rows_of(given))
        return given

    def meanings(self) -> dict[Atom, Dim]:
        """The count behind each symbol that the step has made."""
        pairs = (*self._counted.items(), *self._lengths.items())
        return {a: count for count, n in pairs if n != count and (a := dims.as_atom(n))}
