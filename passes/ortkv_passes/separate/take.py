"""Takes a window of a tensor by computing only that window.

    slice(Sin(iota(A + Q)), 0:A)  ->  Sin(iota(A))

Positions and masks are programs over the total length. The anchors' window of such a program
often does not depend on the queries at all, but only once the slice is moved to its start.
"""

from collections.abc import Generator

from ..ir import views
from ..ir.build import remake
from ..ir.constants import as_static
from ..ir.flow import backward, own_axis, restricted
from ..ir.graph import Tensor
from ..ir.marks import Mark
from ..ir.stage import NEW_ROWS, Stage
from ..rules.cost import is_product

Request = tuple[Tensor, Mark]


class Taker:
    def __init__(self) -> None:
        self._taken: dict[Request, Tensor] = {}

    def take(self, tensor: Tensor, window: Mark) -> Tensor:
        """Runs `_take` on a stack of our own, since chains can be far deeper than Python's."""
        stack: list[tuple[Request, Generator[Request, Tensor, Tensor]]] = []
        request = tensor, window
        while True:
            answer = self._taken.get(request)
            if answer is None:
                stack.append((request, _take(*request)))
            while stack:
                try:
                    request = stack[-1][1].send(answer)  # type: ignore[arg-type]
                    break
                except StopIteration as finished:
                    answer = self._taken[stack.pop()[0]] = finished.value
            if not stack:
                return self._taken[tensor, window]


def _worth_recomputing(x: Tensor) -> bool:
    if x.value is not None or x.stage is Stage.ANCHORS or x.node.output_count > 1:
        return False
    if not is_product(x.node):
        return True
    # Rotary angles are a cheap product. Old rows times relative positions wait on no query's value.
    by_count = x.on_queries and NEW_ROWS not in x.causes and x.reads(Stage.OLD_ROWS)
    return x.op == "MatMul" and (x.source.shape[-1:] == (1,) or by_count)


def _take(x: Tensor, window: Mark) -> Generator[Request, Tensor, Tensor]:
    node, graph = x.node, x.graph
    if window.outer * window.size in (0, x.shape[window.axis]) or not _worth_recomputing(x):
        return views.slice_(x, window)
    if marks := backward(x, window):
        inputs = []
        for operand, mark in zip(node.inputs, marks, strict=True):
            inputs.append(operand if operand is None or mark is None else (yield operand, mark))
        origin, graph.origin = graph.origin, node.origin
        result = restricted(node, inputs, window)[0]
        graph.origin = origin
        return result
    if x.op == "slice" and (own := node.attrs["window"])[:2] == window[:2]:
        return (yield x.source, window.between(own.start + window.start, own.start + window.stop))
    if x.op == "concat" and (own_axis(node), node.attrs["outer"]) == window[:2]:
        parts = []
        for request in views.overlaps(x, window) or ():
            parts.append((yield request))
        if parts:
            return views.concat(parts, window.axis, window.outer)
    if scans_forwards(x, window):
        prefix = yield x.source, window.between(0, window.stop)
        return views.slice_(remake(node, [prefix, *node.inputs[1:]])[0], window)
    return views.slice_(x, window)


def scans_forwards(x: Tensor, mark: Mark) -> bool:
    """True for a running sum along the mark's axis, whose rows depend on earlier ones only."""
    if x.op not in ("CumSum", "CumProd") or x.node.attrs.get("reverse") or mark.outer != 1:
        return False
    axes = as_static(x.node.operand(1))
    return axes is not None and axes[0] % x.rank == mark.axis
