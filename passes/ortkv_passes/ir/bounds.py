"""Interval evaluation of integer programs, which proves blocks of a mask all true or all false.

It assumes nothing about lengths, so what it proves also holds for a step with no new rows.
"""

from . import dims, views
from .dims import Dim, Shape
from .graph import BOOL, INT32, INT64, Node, Tensor
from .overflow import fits

Bounds = tuple[Dim, Dim]
COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")


def integer_bounds(node: Node) -> Bounds | None:
    known = [tensor.bounds for tensor in node.operands if tensor.bounds is not None]
    if node.outputs[0].dtype not in (INT32, INT64) or len(known) < len(node.operands):
        return None
    found = _interval(node, known)
    return found if found and all(fits(end, node.outputs[0].dtype) for end in found) else None


def _interval(node: Node, known: list[Bounds]) -> Bounds | None:
    match node.op, known:
        case "Cast", [same]:
            return same
        case "Neg", [(low, high)]:
            return -high, -low
        case "Add", [(a, b), (c, d)]:
            return a + c, b + d
        case "Sub", [(a, b), (c, d)]:
            return a - d, b - c
        case "Mul", [(a, b), (c, d)] if isinstance(c, int) and c == d and 0 <= c < 2:
            return a * c, b * c
    return None


def _always_less(a: Bounds, b: Bounds) -> bool | None:
    if dims.nonnegative(b[0] - a[1] - 1):
        return True
    return False if dims.nonnegative(a[0] - b[1]) else None


def compared(name: str, a: Bounds, b: Bounds) -> bool | None:
    """What a comparison gives for all values within these bounds, if that is one answer."""
    below, above = _always_less(a, b), _always_less(b, a)
    match name:
        case "Less":
            return below
        case "Greater":
            return above
        case "GreaterOrEqual" if below is not None:
            return not below
        case "LessOrEqual" if above is not None:
            return not above
        case "Equal" if below or above:
            return False
        case "Equal" if below is False and above is False:
            return True
    return None


def decide(node: Node, shape: Shape) -> Tensor | None:
    """A simpler tensor with the same entries, where bounds or uniform operands settle the node."""
    known = [tensor.bounds for tensor in node.operands if tensor.bounds is not None]
    if len(known) == len(node.inputs) == 2 and (answer := compared(node.op, *known)) is not None:
        return views.full(node.graph, answer, BOOL, shape)
    chosen = None
    if node.op == "Where" and (condition := node.operand(0).fill) is not None:
        chosen = node.operand(1 if condition else 2)
    if node.op in ("And", "Or", "Add", "Mul"):
        for this, other in (node.operands, node.operands[::-1]):
            if this.fill is not None and this.fill == (node.op in ("And", "Mul")):
                chosen = other
            elif this.fill is not None and this.dtype == BOOL:
                return views.full(node.graph, this.fill, BOOL, shape)
    if chosen is None:
        return None
    result = views.broadcast(chosen, shape)
    return result if result.shape == shape else None
