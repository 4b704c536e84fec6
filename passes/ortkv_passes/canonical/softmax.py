"""A softmax that was written out or stabilised by hand, as the one operator that masks rely on."""

from itertools import permutations

from ..ir import views
from ..ir.build import op
from ..ir.graph import Tensor
from ..ir.marks import window
from ..program import Program
from ..rules.reductions import reduced_axes


def recognise_softmax(program: Program) -> Program:
    """e = Exp(x - ReduceMax(x)); e / ReduceSum(e)  ->  Softmax(x)"""
    return program.replacing(lambda x: _with_sink(x) if x.op == "Mul" else _plain_softmax(x))


def _plain_softmax(x: Tensor) -> Tensor | None:
    if x.op not in ("Softmax", "Div", "Exp") or not x.known_shape or not x.source.known_shape:
        return None
    if x.op == "Exp":
        inner = x.source
        return op("Softmax", inner.source, **inner.node.attrs) if inner.op == "LogSoftmax" else None
    if x.op == "Softmax":
        axis = x.node.attrs.get("axis", -1) % x.rank
        if _is_flattened(x.source) and axis == 1:
            return views.reshape(op("Softmax", x.source.source, axis=-1), x.shape)
        scores = _without_maximum(x.source, axis)
        return None if scores is x.source else op("Softmax", scores, axis=axis)
    powers, total = x.node.operands
    if powers.op != "Exp" or (summed := _reduced_axis(total, "ReduceSum", powers)) is None:
        return None
    return op("Softmax", _without_maximum(powers.source, summed), axis=summed)


def _is_flattened(x: Tensor) -> bool:
    """Into a matrix with the same last axis, as a Softmax from before opset 13 is when raised."""
    return x.op == "reshape" and x.rank == 2 and (x.source.known_shape or ())[-1:] == x.shape[1:]


def _with_sink(x: Tensor) -> Tensor | None:
    """A sink that scales attention's result is one more logit, whose weight is dropped.

    (Softmax(s) @ v) * Sigmoid(ReduceLogSumExp(s) - sink)  ->  Softmax(concat(s, sink))[:-1] @ v
    """
    for product, factor in permutations(x.node.operands):
        share = factor.source if factor.op == "reshape" else factor
        if product.op != "MatMul" or share.op != "Sigmoid" or share.source.op != "Sub":
            continue
        weights, values = product.node.operands
        if weights.op != "Softmax" or any(t.known_shape is None for t in (weights, values, share)):
            continue
        scores, last, (total, sink) = weights.source, weights.rank - 1, share.source.node.operands
        column = (*scores.shape[:-1], 1)
        if (
            (total.op, total.shape) == ("ReduceLogSumExp", share.shape)
            and total.source is scores
            and list(reduced_axes(total.node) or ()) == [last]
            and weights.node.attrs.get("axis", -1) % weights.rank == last
            and factor.known_shape == column
            and values.rank > 1
        ):
            sinks = views.reshape(views.broadcast(sink, total.shape), column)
            shared = op("Softmax", views.concat([scores, sinks], last), axis=last)
            return op("MatMul", views.slice_(shared, window(last, 0, scores.shape[last])), values)
    return None


def _without_maximum(x: Tensor, axis: int) -> Tensor:
    shifted = x.op == "Sub" and _reduced_axis(x.node.operand(1), "ReduceMax", x.source) == axis
    return x.source if shifted else x


def _reduced_axis(x: Tensor, name: str, source: Tensor) -> int | None:
    """The one axis along which x is that reduction of `source`, kept with length 1."""
    inner = x.source if x.op == "reshape" else x
    if inner.op != name or inner.source is not source or source.known_shape is None:
        return None
    axes = list(reduced_axes(inner.node) or ())
    kept = tuple(1 if axis in axes else dim for axis, dim in enumerate(source.shape))
    return axes[0] if len(axes) == 1 and x.known_shape == kept else None
