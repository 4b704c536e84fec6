"""Operators that move rows in time: reshapes, repeats and slices."""

import math

from ..ir import dims, periodic, views
from ..ir.constants import as_static
from ..ir.dims import Dim
from ..ir.graph import Tensor
from ..ir.marks import Mark
from .counts import Count, earliest
from .flow import Flow, Moment
from .flows import Flows, along_time, on_rows, rises

_TO_THE_END = 2**63 - 1


@along_time("reshape")
def _refolded(flows: Flows, x: Tensor) -> Flow | None:
    """Some rows of the source become some of the result: `[T, 4] -> [4 * T]`, or the reverse."""
    source, (axis,) = flows.of(x.source), flows.time_axes(x)
    periods = dims.product(x.source.shape[: source.axis]) * source.outer
    outer = dims.divide(periods, dims.product(x.shape[:axis]))
    before, after = (
        dims.product(x.source.shape[source.axis + 1 :]),
        dims.product(x.shape[axis + 1 :]),
    )
    if outer is None or dims.divide(x.shape[axis], outer) is None or 0 in (before, after):
        return None
    takes, gives = dims.divide(after, before) or 1, dims.divide(before, after) or 1
    if isinstance(before, int) and isinstance(after, int):
        takes, gives = (n // math.gcd(before, after) for n in (after, before))
    if takes * before != gives * after:
        return None
    flows.require_equal(dims.product(x.shape), dims.product(x.source.shape))
    done = source.final.mapped(lambda rows: periodic.floor_divide(rows, takes))
    return _blocks(flows, x, source, Mark(axis, outer, (takes, gives)), done)


def _blocks(flows: Flows, x: Tensor, source: Flow, sizes: Mark, done: Count) -> Flow:
    """`sizes` has the result's axis, and the rows of a block in the source and in the result."""
    takes, gives = sizes.offsets

    def compute(moment: Moment) -> Tensor:
        rows = moment.rows(flow)
        needed = moment.rows(source) if takes == 1 else takes * dims.floor_divide(rows, gives)
        return views.reshape(
            moment.read(source, done.value, needed, lambda blocks: takes * blocks), flow.shape(rows)
        )

    final = done.mapped(lambda blocks: gives * blocks)
    flow = flows.add(Flow(x, sizes.axis, sizes.outer, final, compute, [source]))
    return flow


@along_time("repeat")
def _repeated(flows: Flows, x: Tensor) -> Tensor | None:
    """Each row in place, as `repeat_interleave` does."""
    axis, count, period = x.node.attrs["axis"], x.node.attrs["count"], views.repeat_mark(x).start
    source = flows.of(x.source)
    if axis != source.axis or not isinstance(count, int) or not isinstance(period, int):
        return None
    blocks = dims.divide(source.length, period)
    if blocks is None or source.outer * blocks != x.node.attrs["outer"]:
        return None
    shape = (*x.shape[:axis], x.node.attrs["outer"], 1, period, *x.shape[axis + 1 :])
    copies = views.repeat(views.reshape(x.source, shape), axis + 1, 1, count)
    apart = flows.graph.view("barrier", [copies], x.dtype, copies.shape)  # or it is x again
    return views.reshape(apart, x.shape)


@along_time("barrier")
def _same(flows: Flows, x: Tensor) -> Tensor:
    return x.source


@along_time("slice")
def _cropped(flows: Flows, x: Tensor) -> Flow | None:
    source, rows = flows.of(x.source), x.node.attrs["window"]
    start, on_time = _steady_start(rows, source.length), flows.graph.lengths.on_queries
    if rows[:2] != (source.axis, source.outer) or on_time(start) or not rises(rows.size):
        return None

    def compute(moment: Moment) -> Tensor:
        return moment.read(source, final.value, moment.rows(flow), lambda done: start + done)

    final = earliest(source.final.mapped(lambda n: n - start), flows.so_far(rows.size))
    flow = flows.add(Flow(x, source.axis, source.outer, final, compute, [source]))
    return flow


def _steady_start(rows: Mark, length: Dim) -> Dim:
    """A slice's start is clamped to the length, but only while that leaves it no row."""
    if (limited := dims.as_atom(rows.start)) and limited.kind == "min" and length in limited.args:
        return dims.total(limited.args) - length
    start = periodic.most(rows.start)
    is_steady = start is not None and periodic.constant(rows.size * (rows.start - start)) == 0
    return start if start is not None and is_steady else rows.start


@along_time("Slice")
def _thinned(flows: Flows, x: Tensor) -> Tensor | None:
    """Every nth row. Reading left only the steps in such a node."""
    starts, stops, axes, steps = (as_static(x.node.optional(index)) for index in range(1, 5))
    if not (starts and stops and axes and steps) or any(starts) or set(stops) != {_TO_THE_END}:
        return None
    step = dict(zip((axis % x.rank for axis in axes), steps, strict=True))[flows.of(x.source).axis]
    return flows.sliding(x.source, 1, step, 1, on_rows(x), x) if step > 0 else None
