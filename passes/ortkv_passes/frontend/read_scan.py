"""Reads a Scan with its body, and with time as the first axis."""

from collections.abc import Callable

from ..ir import views
from ..ir.attributes import Note
from ..ir.build import build
from ..ir.graph import Node, Tensor, Type
from ..rules.scans import Body, counts


def read_scan(
    node: Node, read_body: Callable[[list[Tensor]], list[Tensor] | None]
) -> list[Tensor] | None:
    """None if the body cannot be followed. The node then runs as an operator with no rule."""
    if any(x.known_shape is None for x in node.operands):
        return None
    (states, rows), attrs, operands = counts(node), dict(node.attrs), node.operands
    given_axes = attrs.pop("scan_input_axes", (0,) * rows)
    result_axes = attrs.pop("scan_output_axes", (0,) * (node.output_count - states))
    for index, axis in enumerate(given_axes, states):
        operands[index] = _moved(operands[index], axis, 0)
    turn = [
        node.graph.input("turn", Type(x.dtype, x.shape[index >= states :]), x.causes)
        for index, x in enumerate(operands[: states + rows])
    ]
    results = read_body(turn)
    if not results or any(x.known_shape is None or not x.dtype for x in results):
        return None
    attrs[Note.BODY] = Body.of([*turn, *operands[len(turn) :]], results)
    outputs = build(node.graph, node.op, operands, attrs, node.output_count)
    pairs = zip(outputs[states:], result_axes, strict=False)
    return [*outputs[:states], *(_moved(x, 0, axis) for x, axis in pairs)]


def _moved(x: Tensor, source: int, target: int) -> Tensor:
    order = [*range(x.rank)]
    order.insert(target % x.rank, order.pop(source))
    return views.transpose(x, order)
