"""Rows before and after a stream: constants, or copies of its own first and last rows."""

from ..ir import dims, periodic, views
from ..ir.build import op
from ..ir.constants import as_list, as_static, integers, iota, scalar
from ..ir.dims import Dim
from ..ir.graph import Tensor
from ..ir.marks import window, with_length
from .counts import at_least_zero
from .edges import after_first_rows, with_edges
from .flow import Flow, Moment
from .flows import Flows, along_time


def padded(x: Tensor, axis: int, before: Dim, after: Dim, value: Tensor | float = 0) -> Tensor:
    fill = value if isinstance(value, Tensor) else scalar(x.graph, value, x.dtype)
    fill = views.reshape(fill, ())
    front, back = (views.broadcast(fill, with_length(x.shape, axis, n)) for n in (before, after))
    return views.concat([front, x, back], axis)


@along_time("concat")
def _between_ends(flows: Flows, x: Tensor) -> Flow | None:
    """What comes first is the state's first value. What comes last waits for the end."""
    axis, outer, parts = x.node.attrs["axis"], x.node.attrs["outer"], x.node.operands
    index = next((i for i, part in enumerate(parts) if flows.time_axes(part) == [axis]), None)
    if index is None or (source := flows.of(parts[index])).outer != outer:
        return None
    front, back = parts[:index], [_filler(part, axis) for part in parts[index + 1 :]]
    sizes = [dims.exact(part.shape[axis], outer) for part in parts[index + 1 :]]
    first, last = flows.edges(x, front, only_first=True), flows.edges(x, back, only_first=False)
    if any(map(_grows, sizes)):
        return None
    lead = dims.total(dims.exact(part.shape[axis], outer) for part in front)

    def compute(moment: Moment) -> Tensor:
        done = moment.earlier(final.value)
        given = moment.since(source, final.value, lambda rows: at_least_zero(rows - lead))
        rows = with_edges(front, first, moment) * moment.is_first
        if final.floor != source.final.floor + lead:  # All of it waited for the first rows.
            opened = moment.named(
                dims.minimum(done + moment.rows(flow), lead) - dims.minimum(done, lead)
            )
            whole = views.concat(with_edges(front, first, moment), axis, outer)
            rest = moment.named(moment.rows(flow) - opened - moment.at_the_end(dims.total(sizes)))
            rows = [views.slice_(whole, flow.window(0, opened))]
            given = views.slice_(given, flow.window(0, rest))
        rows.append(given)
        for filler, size in zip(
            with_edges(back, last, moment), map(moment.at_the_end, sizes), strict=True
        ):
            is_one_row = filler.shape[axis] == 1
            rows.append(
                views.repeat(filler, axis, 1, outer * size)
                if is_one_row
                else views.slice_(filler, source.window(0, size))
            )
        return views.concat(rows, axis, outer)

    final = after_first_rows(source.final.mapped(lambda rows: rows + lead), first)
    flow = flows.add(
        Flow(x, axis, outer, final, compute, [source, *(e.source for e in first + last)])
    )
    return flow


def _filler(x: Tensor, axis: int) -> Tensor:
    """One row if all are alike. Or the most rows of a slice whose size follows the length."""
    if x.fill is not None:
        return views.full(x.graph, x.fill, x.dtype, with_length(x.shape, axis, 1))
    rows = x.node.attrs["window"] if x.op == "slice" else None
    if rows and rows.axis == axis and (most := periodic.most(rows.size)):
        return views.slice_(x.source, rows.between(rows.start, rows.start + most))
    return views.unbroadcast(x, axis)


def _grows(size: Dim) -> bool:
    return (
        not isinstance(size, int)
        and (found := periodic.trend(size)) is not None
        and found.slope > 0
    )


@along_time("Pad")
def _with_own_rows(flows: Flows, x: Tensor) -> Flow | Tensor | None:
    node, source = x.node, flows.of(x.source)
    pads, mode = as_list(node.operand(1)), node.attrs.get("mode", b"constant")
    axes = as_static(node.optional(3)) if node.optional(3) else range(x.rank)
    if pads is None or axes is None or source.outer != 1 or mode == b"constant":
        return None
    sides = {axis % x.rank: pads[index :: len(axes)] for index, axis in enumerate(axes)}
    before, after = sides.pop(source.axis)
    rest = [sides.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(x.rank)]
    inner = op("Pad", x.source, integers(x.graph, rest), mode=mode) if any(rest) else x.source
    if isinstance(before, int) and (before < 0 or (isinstance(after, int) and after < 0)):
        cut = max(-before, 0), after if isinstance(after, int) and after < 0 else 0
        inner = views.slice_(inner, window(source.axis, cut[0], source.length + cut[1]))
        before, after = before + cut[0], after - cut[1]
    return extended(flows, inner, before, after, mode)


def extended(flows: Flows, x: Tensor, before: Dim, after: Dim, mode: bytes) -> Tensor | None:
    """x with copies of its rows at each end, by the `mode` of Pad. They wait for those rows."""
    source, graph = flows.of(x), flows.graph
    most, axis, step = periodic.most(after), source.axis, int(mode == b"reflect")
    if not isinstance(before, int) or most is None or (mode == b"wrap" and before):
        return None
    if source.outer != 1:
        return None
    if before == most == 0:
        return x
    graph.lengths.require_rows(source.length - step * before)
    graph.lengths.require_rows(source.length - (mode != b"edge") * (after + step - 1))
    if mode == b"wrap":
        return views.concat([x, views.slice_(x, window(axis, 0, after))], axis)
    last_rows = 1 + step * most if most else 0

    def start(done: Dim) -> Dim:
        return at_least_zero(done - before - last_rows)

    def copies(rows: Tensor, first: Dim, count: Dim) -> Tensor:
        """`count` rows from the `first` backwards, or that one row."""
        if count == 0:
            return source.zeros(0)
        back = op("Mul", iota(graph, 0, count), integers(graph, step))
        return op("Gather", rows, op("Sub", integers(graph, first), back), axis=axis)

    def compute(moment: Moment) -> Tensor:
        given, rows = moment.since(source, final.value, start), moment.rows(flow)
        length, done = source.rows_of(given), moment.earlier(final.value)
        front, back = (
            dims.minimum(done + rows, before) - dims.minimum(done, before),
            moment.at_the_end(after),
        )
        front, back = moment.named(front), moment.named(back)
        middle = views.slice_(given, window(axis, length - (rows - front - back), length))
        last = copies(given, length - 1 - step, back)
        return views.concat([copies(given, step * before, front), middle, last], axis)

    final = source.final.mapped(lambda rows: rows + before)
    final = final.once(source.final, 1 + step * before if before else 0)
    shape = source.shape(source.length + before + after)
    flow = flows.add(Flow(flows.placeholder(x.dtype, shape, x), axis, 1, final, compute, [source]))
    return flow.whole
