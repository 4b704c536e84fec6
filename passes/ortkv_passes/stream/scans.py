"""Operators that carry a value from each row to the next: recurrent layers and running sums."""

from ..ir import dims, views
from ..ir.build import op
from ..ir.constants import as_static, integers
from ..ir.graph import Tensor
from ..rules.recurrences import RECURRENCES, recurrence
from .counts import earliest
from .flow import Flow, Moment
from .flows import Flows, along_time


@along_time(*RECURRENCES)
def _recurrent(flows: Flows, x: Tensor) -> Flow | None:
    """With no rows to give, it runs on one that does not count."""
    node, graph = x.node, flows.graph
    if (found := recurrence(node)) is None or x.index not in found.results:
        return None
    sources = {index: flows.of(node.operand(index)) for index in found.rows}
    if any((source.axis, source.outer) != (found.rows[i], 1) for i, source in sources.items()):
        return None
    flows.require_steady(x, *found.firsts.values(), *found.others.values())
    coming = [source for source in sources.values() if not source.anywhere] or [*sources.values()]
    final, axis = earliest(*(source.final for source in coming)), found.results[x.index]
    for source in sources.values():
        flows.require_equal(x.shape[axis], source.length)

    def compute(moment: Moment) -> Tensor:
        rows = moment.rows(flow)
        turns = graph.lengths.maximum(rows, 1)

        def taken(source: Flow) -> Tensor:
            if source.anywhere:
                return moment.read(source, final.value, turns)
            held = moment.since(source, final.value, at_least=1)
            return held if source.final == final else views.slice_(held, source.window(0, turns))

        before = [moment.state((node, index), first) for index, first in found.firsts.items()]
        outputs = found.run({index: taken(source) for index, source in sources.items()}, before)
        ran = op("Greater", integers(graph, rows), integers(graph, 0))
        for index, last, state in zip(found.firsts, found.lasts, before, strict=True):
            after = outputs[last]
            moment.kept[node, index] = after if turns == rows else op("Where", ran, after, state)
        return views.slice_(outputs[x.index], flow.window(0, rows))

    flow = flows.add(Flow(x, axis, 1, final, compute, [*sources.values()]))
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
