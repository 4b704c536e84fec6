"""Values that come from a stream's first rows or its last, such as `x[..., :1]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..ir import dims, views
from ..ir.graph import Tensor
from ..ir.marks import Mark
from ..ir.rewrite import Rewrite
from .counts import Count, at_least_zero
from .flow import Flow, Moment


class Edge(NamedTuple):
    rows: Tensor  # a slice of the source
    source: Flow
    is_first: bool
    reach: int  # how many rows from that end it needs

    @classmethod
    def of(cls, rows: Tensor, source: Flow) -> Edge | None:
        window: Mark = rows.node.attrs["window"]
        first, last = window.stop, source.length - window.start
        if window[:2] != (source.axis, source.outer) or not isinstance(window.size, int):
            return None
        if isinstance(first, int):
            return cls(rows, source, True, first)
        return cls(rows, source, False, last) if isinstance(last, int) else None

    def at(self, moment: Moment) -> Tensor:
        """Zeros stand in for any rows that have not come yet."""
        source, reach, window = self.source, self.reach, self.rows.node.attrs["window"]
        final = source.final.value
        if not self.is_first:
            given = moment.since(source, final, lambda done: at_least_zero(done - reach), reach)
            start = source.rows_of(given) - reach
            return views.slice_(given, source.window(start, start + window.size))
        kept = moment.state(self, source.zeros(0), (source, dims.minimum(final, reach)))
        parts = [kept, moment.read(source, final, moment.rows(source)), source.zeros(reach)]
        padded = views.concat(parts, source.axis, source.outer)
        count = dims.minimum(source.rows_of(padded) - reach, reach)
        moment.kept[self] = views.slice_(padded, source.window(0, count))
        return views.slice_(padded, window)


def after_first_rows(count: Count, edges: Sequence[Edge]) -> Count:
    """The same count, but 0 until those edges have come."""
    for edge in edges:
        count = count.once(edge.source.final, edge.reach)
    return count


def with_edges(tensors: Sequence[Tensor], edges: Sequence[Edge], moment: Moment) -> list[Tensor]:
    """Tensors that have no axis of time, from the edges as they are at this moment."""
    if not edges:
        return list(tensors)
    origin = moment.graph.origin
    remade = Rewrite({edge.rows: edge.at(moment) for edge in edges}).run(tensors)
    moment.graph.origin = origin
    return remade
