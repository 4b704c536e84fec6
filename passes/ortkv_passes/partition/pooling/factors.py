"""Takes out of a sum's terms what would make it wait a pass for another sum.

sum(w / z * v)           ->  sum(w * v) / z,  where z is the same for all rows
sum(exp(x - top) * v)    ->  each chunk uses its own top, and the merge rescales
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from onnx import helper

from ...ir import views
from ...ir.build import op, reduce, remake
from ...ir.constants import scalar
from ...ir.graph import FLOATS, Node, Tensor
from .pool import Pool

_DEEPEST = 4


class Factored(NamedTuple):
    """`rest * exp(logits - their maximum)`, and then each scale. None is a factor of 1."""

    rest: Tensor | None
    logits: Tensor | None = None
    scales: tuple[tuple[str, Tensor], ...] = ()  # Mul or Div, and by what


def factored(pool: Pool, x: Tensor, axes: Sequence[int], depth: int = 0) -> Factored:
    """x, which is to be summed along those axes."""
    inner, passed = x, list[Node]()
    while inner.op in ("reshape", "transpose", "repeat"):
        passed.insert(0, inner.node)
        inner = inner.source
    ranked = all(t.known_shape is not None for t in (inner, *inner.node.operands))
    if inner.dtype not in FLOATS or not ranked or depth == _DEEPEST:
        return Factored(x)

    def like_x(operand: Tensor) -> Tensor:
        operand = views.broadcast(operand, inner.shape)
        for view in passed:
            operand = remake(view, [operand])[0]
        return operand

    def for_all_rows(operand: Tensor) -> Tensor | None:
        if not operand.on_queries or pool.axis(operand) is not None:
            return None
        operand = like_x(operand)
        for axis in axes:
            operand = views.unbroadcast(operand, axis)
        return operand if all(operand.shape[axis] == 1 for axis in axes) else None

    if inner.op == "Exp" and inner.source.op == "Sub":
        logits, top = inner.source.node.operands
        if pool.maxima.get(top) is logits and for_all_rows(top):
            return Factored(None, like_x(logits))
    if inner.op not in ("Mul", "Div"):
        return Factored(x)
    a, b = inner.node.operands
    for rows, other in [(a, b), (b, a)] if inner.op == "Mul" else [(a, b)]:
        if scale := for_all_rows(other):
            found = factored(pool, like_x(rows), axes, depth + 1)
            return found._replace(scales=(*found.scales, (inner.op, scale)))
    for first, second in [(a, b), (b, a)] if inner.op == "Mul" else ():
        found = factored(pool, like_x(first), axes, depth + 1)
        if found.scales or found.logits:
            rest = op("Mul", found.rest, like_x(second)) if found.rest else like_x(second)
            return found._replace(rest=rest)
    return Factored(x)


def summed(
    pool: Pool,
    terms: Sequence[tuple[Factored, int | None, Sequence[int]]],
    contract: Callable[..., Tensor],
) -> Tensor:
    """`contract` of the terms over all rows. Each has its axis of rows, and all that are summed.

    One at most has logits.
    """

    def of_rows(*given: Tensor) -> list[Tensor]:
        operands, tops, whole = iter(given), [], []
        for term, _, axes in terms:
            x = next(operands)
            if term.logits:
                top, powers = exponentials(x, axes)
                x = op("Mul", powers, next(operands)) if term.rest else powers
                tops.append(top)
            whole.append(x)
        return [*tops, contract(*whole)]

    operands = [(x, axis) for term, axis, _ in terms for x in (term.logits, term.rest) if x]
    merge_by_maximum = any(term.logits for term, _, _ in terms)
    total = pool.total("softmax" if merge_by_maximum else "sum", of_rows, *operands)[-1]
    for name, scale in (pair for term, _, _ in terms for pair in term.scales):
        total = op(name, total, scale)
    return total


def exponentials(x: Tensor, axes: Sequence[int], ceiling: float = np.inf) -> tuple[Tensor, Tensor]:
    """The maximum, and `exp(x - maximum)`. Entries that are all -inf give zeros."""
    lowest = np.finfo(helper.tensor_dtype_to_np_dtype(x.dtype)).min
    top = op("Max", reduce("ReduceMax", x, axes, 1), scalar(x.graph, lowest, x.dtype))
    top = top if ceiling == np.inf else op("Min", top, scalar(x.graph, ceiling, x.dtype))
    return top, op("Exp", op("Sub", x, top))
