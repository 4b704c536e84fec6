"""Operators that carry a value from each row to the next: recurrent layers and running sums."""

from ..ir import dims, views
from ..ir.attributes import Note
from ..ir.build import build, op
from ..ir.constants import as_list, as_static, integers
from ..ir.graph import Tensor
from ..ir.marks import window
from .flow import Flow, Moment
from .flows import Flows, along_time

_STATES = {"RNN": 1, "GRU": 1, "LSTM": 2}
_LENGTHS, _FIRST_STATE = 4, 5  # positions among the inputs


@along_time(*_STATES)
def _recurrent(flows: Flows, x: Tensor) -> Flow | None:
    node, source, graph = x.node, flows.of(x.source), flows.graph
    count, lengths = _STATES[node.op], node.optional(_LENGTHS)
    if node.attrs.get("direction", b"forward") != b"forward" or node.attrs.get("layout"):
        return None
    every_length = lengths and as_list(views.unbroadcast(lengths, 0))
    if (source.axis, source.outer) != (0, 1) or (
        lengths and set(every_length or ()) != {source.length}
    ):
        return None
    given = [node.optional(index) for index in range(max(len(node.inputs), _FIRST_STATE + count))]
    given[_LENGTHS] = None
    flows.require_steady(x, *given[1:])
    attrs = {name: value for name, value in node.attrs.items() if name != Note.UNUSED}
    zeros = views.full(graph, 0, x.dtype, x.shape[1:])

    def compute(moment: Moment) -> Tensor:
        rows, inputs = moment.rows(flow), list(given)
        inputs[0] = moment.since(source, source.final.value, at_least=1)
        before = [moment.state((flow, i), given[_FIRST_STATE + i] or zeros) for i in range(count)]
        inputs[_FIRST_STATE : _FIRST_STATE + count] = before
        result, *after = build(graph, node.op, inputs, attrs, 1 + count)
        ran = op("Greater", integers(graph, rows), integers(graph, 0))
        for index, pair in enumerate(zip(after, before, strict=True)):
            moment.kept[flow, index] = (
                pair[0] if graph.lengths.ordered(1, rows) else op("Where", ran, *pair)
            )
        return views.slice_(result, window(0, 0, rows))

    flow = flows.add(Flow(x, 0, 1, source.final, compute, [source]))
    return flow


@along_time("CumSum", "CumProd")
def _running(flows: Flows, x: Tensor) -> Flow | None:
    """The total so far goes first, so that the rows are added in the original's order."""
    node, source, axes = x.node, flows.of(x.source), as_static(x.node.operand(1))
    if axes is None or (axes[0] % x.rank, 1) != (source.axis, source.outer):
        return None
    if node.attrs.get("reverse"):
        return None
    neutral = views.full(flows.graph, node.op == "CumProd", x.dtype, source.shape(1))
    first = dims.total([0 if node.attrs.get("exclusive") else 1])

    def compute(moment: Moment) -> Tensor:
        rows = moment.rows(flow)
        terms = [moment.state(flow, neutral), moment.read(source, source.final.value, rows)]
        totals = op(node.op, views.concat(terms, source.axis), node.operand(1))
        moment.kept[flow] = views.slice_(totals, source.window(rows, rows + 1))
        return views.slice_(totals, source.window(first, first + rows))

    flow = flows.add(Flow(x, source.axis, 1, source.final, compute, [source]))
    return flow
