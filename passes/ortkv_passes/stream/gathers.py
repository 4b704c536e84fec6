"""Gathers whose indices rise with time: frames by `unfold`, and written-out interpolation."""

import math
from fractions import Fraction
from typing import NamedTuple

from ..ir import dims, periodic, views
from ..ir.build import cast, op
from ..ir.constants import as_list, integers
from ..ir.dims import Dim
from ..ir.graph import INT64, Tensor
from ..ops.attention.visible import ROW, interval
from .counts import Count, at_least_zero, earliest
from .flow import Flow, Moment
from .flows import Flows, along_time, rises

_LARGEST_DENOMINATOR = 4096


@along_time("GatherND")
def _gathered_by_tuples(flows: Flows, x: Tensor) -> Tensor | None:
    data, indices = x.node.operands
    if indices.shape[-1] != 1 or x.node.attrs.get("batch_dims"):
        return None
    return op("Gather", data, views.reshape(indices, indices.shape[:-1]), axis=0)


@along_time("Gather")
def _gathered(flows: Flows, x: Tensor) -> Flow | None:
    (data, indices), graph = x.node.operands, flows.graph
    source, (axis,) = flows.of(data), flows.time_axes(x)
    if (source.axis, source.outer) != (x.node.attrs.get("axis", 0) % data.rank, 1):
        return None
    # An index that is held at the last row counts as it would without that, until the end.
    free = _not_held(indices, source.length - 1)
    is_held, places = free is not indices, flows.of(free)
    span = _span(free, places.axis) if places.anywhere else None
    if span is None or dims.leaves(span.low + span.high) != (ROW,) or not rises(span.low):
        return None
    if not (ready := rows_within(span.high + 1, source.final)):
        return None

    def start(done: Dim) -> Dim:
        return at_least_zero(dims.substitute(span.low, {ROW: done}) - is_held)

    def compute(moment: Moment) -> Tensor:
        given = moment.since(source, final.value, start, at_least=1)
        first = integers(graph, start(moment.earlier(final.value)))
        stop = moment.earlier(source.final.value) + moment.rows(source)
        own = cast(moment.read(places, final.value, moment.rows(flow)), INT64)
        own = op("Min", own, integers(graph, stop - moment.at_the_end(1))) if is_held else own
        # Past 2²⁴ rows, indices that were worked out in floats stray.
        has_come = op("Less", own, integers(graph, stop))
        moment.require(
            op("And", op("GreaterOrEqual", own, first), has_come),
            "each index lies among the rows that the state holds",
        )
        return op("Gather", given, op("Sub", own, first), **x.node.attrs)

    final = earliest(ready, places.final).once(source.final, span.waits_for)
    flow = flows.add(Flow(x, axis, 1, final, compute, [source, places]))
    return flow


def rows_within(stop: Dim, available: Count) -> Count | None:
    """How many rows have all that they read, if row `ROW` reads those before `stop`."""
    if periodic.largest(stop, ROW, 0) is None:
        return None
    return available.mapped(lambda rows: (periodic.largest(stop, ROW, rows) or 0) + 1)


def _not_held(indices: Tensor, last: Dim) -> Tensor:
    match indices.op, indices.node.inputs:
        case ("Min", [Tensor() as x, top]) | ("Clip", [Tensor() as x, None, top]):
            return x if as_list(top) == [last] else indices
        case "Clip", [x, bottom, top] if as_list(top) == [last]:
            return op("Max", x, bottom)
    return indices


class _Span(NamedTuple):
    """Row `ROW` reads from `low` to `high`, or else among the first `waits_for` rows."""

    low: Dim
    high: Dim
    waits_for: int = 0


def _span(indices: Tensor, axis: int) -> _Span | None:
    if whole := interval(indices, {axis: dims.of(ROW)}):
        return _Span(*whole)
    if (line := _line(indices)) is None:
        return None

    def rounded_down(offset: Fraction) -> Dim:
        below = math.lcm(line.slope.denominator, offset.denominator)
        above = int(line.slope * below) * dims.of(ROW) + int(offset * below)
        return periodic.floor_divide(above, below)

    waits_for = 0 if line.lifted is None else math.floor(line.lifted) + 1
    return _Span(rounded_down(line.low), rounded_down(line.high), waits_for)


class _Line(NamedTuple):
    """Row r lies from `slope * r + low` to `slope * r + high`, unless it is `lifted` to that."""

    slope: Fraction
    low: Fraction
    high: Fraction
    lifted: Fraction | None = None

    def mapped(self, factor: Fraction = Fraction(1), offset: Fraction = Fraction(0)) -> "_Line":
        low, high = factor * self.low + offset, factor * self.high + offset
        lifted = None if self.lifted is None else factor * self.lifted + offset
        return _Line(factor * self.slope, low, high, lifted)


def _line(x: Tensor) -> _Line | None:
    """Follows positions through floats, where `interval` follows whole numbers only."""
    if x.op == "iota" and isinstance(start := x.node.attrs["start"], int):
        return _Line(Fraction(1), Fraction(start), Fraction(start))
    operands = x.node.operands
    if x.op in ("Add", "Mul", "Max"):
        operands = sorted(operands, key=lambda operand: operand.fill is not None)
    line = _line(operands[0]) if operands and x.rank == 1 else None
    numbers = [_fraction(operand) for operand in operands[1:]]
    match x.op, line, numbers:
        case "Cast" | "Floor", _Line() as line, []:
            return line._replace(low=line.low - (x.op == "Floor" or x.dtype == INT64))
        case "Clip" | "Max", _Line(lifted=None) as line, [Fraction() as n] if x.node.inputs[1]:
            return line._replace(lifted=n)
        case "Add" | "Sub", _Line() as line, [Fraction() as n]:
            return line.mapped(offset=n if x.op == "Add" else -n)
        case "Mul" | "Div", _Line() as line, [Fraction() as n] if n > 0:
            return line.mapped(factor=n if x.op == "Mul" else 1 / n)
    return None


def _fraction(x: Tensor) -> Fraction | None:
    if x.fill is None or not math.isfinite(x.fill):
        return None
    ratio = Fraction(float(x.fill)).limit_denominator(_LARGEST_DENOMINATOR)
    return ratio if math.isclose(ratio, x.fill, rel_tol=1e-6) else None
