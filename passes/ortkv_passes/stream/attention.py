"""Attention whose mask shows each row only keys up to a bounded way ahead of it."""

from ..ir import dims, views
from ..ir.dims import Dim
from ..ir.graph import Tensor, Type
from ..ir.marks import Mark, window
from ..ir.stage import Stage, known_at
from ..ops.attention.neutral import ATTENTION, attention
from ..ops.attention.visible import ROW, visible
from .counts import at_least_zero, earliest
from .flow import Flow, Moment
from .flows import Flows, Reader, along_time, rises
from .gathers import rows_within

_ROWS, _COLUMNS = 2, 3


@along_time(ATTENTION)
def _within_the_mask(flows: Flows, x: Tensor) -> Flow | None:
    """The state is the keys from the first that a later row may see: all, if there is no window."""
    node, lengths = x.node, flows.graph.lengths
    if (bias := node.optional(3)) is None or flows.time_axes(x) != [_ROWS]:
        return None
    q, k, v = map(flows.of, node.operands[:3])
    first, stop = visible(bias)
    if stop is None or any((flow.axis, flow.outer) != (_ROWS, 1) for flow in (q, k, v)):
        return None
    limits = dims.substitute(stop + (first or 0), {ROW: 0})
    masks = [mask for mask in node.inputs[3:] if mask]
    by_row, by_key = (_read_by(flows, masks, axis) for axis in (_ROWS, _COLUMNS))
    if lengths.on_queries(limits) or by_row is None or by_key is None:
        return None
    if (ready := rows_within(stop, known := earliest(*(f.final for f in (k, v, *by_key))))) is None:
        return None
    flows.require_equal(k.length, v.length)
    keys = Flow(k.whole, _ROWS, 1, known, k.compute)  # to count those that have all their parts

    def start(done: Dim) -> Dim:
        return at_least_zero(dims.substitute(first, {ROW: done})) if first and rises(first) else 0

    def compute(moment: Moment) -> Tensor:
        done, rows = final.value, moment.rows(flow)
        first_row = moment.earlier(done)
        count = moment.since(k, done, start).shape[_ROWS]
        if any(other.final != known for other in (k, v, *by_key)):
            count = dims.maximum(
                moment.earlier(known.value) - start(first_row) + moment.rows(keys), 0
            )

        count = moment.named(count)

        def of_keys(x: Tensor, _: Mark | None = None) -> Tensor:
            return moment.read(flows.of(x), done, count, start)

        def of_rows(x: Tensor, _: Mark | None = None) -> Tensor:
            return moment.read(flows.of(x), done, rows)

        def part(mask: Tensor) -> Tensor:
            if mask.shape[_COLUMNS] != 1:
                columns = window(_COLUMNS, start(first_row), start(first_row) + count)
                mask = flows.rows_by_place(mask, columns, of_keys)
            own = window(_ROWS, first_row, first_row + rows)
            return flows.rows_by_place(mask, own, of_rows) if mask.shape[_ROWS] != 1 else mask

        operands = [of_rows(q.whole), of_keys(k.whole), of_keys(v.whole)]
        own_bias, *shown = map(part, masks)
        if rows == 0:
            return flow.zeros(0)
        return attention(operands[0], operands[1], operands[2], own_bias, *shown, **node.attrs)

    final = earliest(ready, *(source.final for source in (q, *by_row)))
    flow = flows.add(Flow(x, _ROWS, 1, final, compute, [q, k, v, *by_row, *by_key]))
    return flow


def _read_by(flows: Flows, masks: list[Tensor], axis: int) -> list[Flow] | None:
    """The flows that a mask reads along one axis. None if it cannot be computed in part."""
    found: list[Flow] = []

    def reader(along: int) -> Reader:
        def read(x: Tensor, rows: Mark) -> Tensor:
            flow = flows.of(x)
            if rows[:2] != (flow.axis, flow.outer) or rows.start != flows.somewhere.start:
                return views.slice_(x, rows)
            found.extend([flow] * (along == axis))
            return x.graph.input(
                "rows", Type(x.dtype, flow.shape(rows.size)), known_at(Stage.OLD_ROWS)
            )

        return read

    for mask in masks:
        for along in (along for along in (_COLUMNS, _ROWS) if mask.shape[along] != 1):
            mask = flows.rows_by_place(mask, flows.somewhere.on(along), reader(along))
        if mask.on_queries:
            return None
    return found
