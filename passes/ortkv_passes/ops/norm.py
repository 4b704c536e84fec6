"""Norms, which ONNX Runtime fuses by itself if they are spelled its way."""

from collections.abc import Iterator, Sequence

from ..ir import dims
from ..ir.build import op
from ..ir.graph import FLOAT, Node, Tensor, commuted
from ..ir.rewrite import Rewrite
from ..ir.topology import Topology
from ..program import Program
from ..rules.reductions import reduced_axes


def expose_norms(program: Program) -> Program:
    """Mul(x, Reciprocal(Sqrt(v)))  ->  Div(x, Sqrt(v))"""
    return program.replacing(_as_division)


def _as_division(result: Tensor) -> Tensor | None:
    for x, inverse in commuted(result, "Mul"):
        if _is_inverse_root(inverse):
            return op("Div", x, inverse.node.operands[-1])
    return None


def _is_inverse_root(x: Tensor) -> bool:
    """`1 / sqrt(...)`, which the TorchScript exporter writes with Div."""
    inverse = x.op == "Reciprocal" or (
        x.op == "Div" and x.source.fill == 1 and x.source.known_shape == ()
    )
    return inverse and x.dtype == FLOAT and x.node.operands[-1].op == "Sqrt"


def hide_false_norms(program: Program) -> Program:
    """ONNX Runtime also fuses what only looks like a norm, and then computes a norm.

    Div(x, Sqrt(v))  ->  Div(x, Concat(Sqrt(v)))

    It overlooks a mean that drops its axis, another power, a varying epsilon and a gain that
    broadcasts. Any pass may have brought such nodes together.
    """
    return program.rewritten(_with_false_norms_hidden)


def _with_false_norms_hidden(roots: list[Tensor]) -> list[Tensor]:
    false = {x for node in Topology(roots).nodes for x in _false_norms(node.outputs[0])}

    def visit(node: Node, remade: Sequence[Tensor]) -> Sequence[Tensor]:
        if node.outputs[0] not in false or remade[0].op != "Div":
            return remade
        x, root = remade[0].node.operands
        return [op("Div", x, op("Concat", root, axis=0))]

    return Rewrite().run(roots, visit) if false else roots


def _false_norms(result: Tensor) -> Iterator[Tensor]:
    """The divisions that would be fused with this gain or shift, and must not be."""
    for quotient, gain in _scaled_quotients(result):
        if not (_is_norm(quotient) and is_row(gain, quotient)):
            yield quotient
    for scaled, shift in commuted(result, "Add"):
        for quotient, _ in _scaled_quotients(scaled):
            if mean_taken_from(quotient.source) and not is_row(shift, quotient):
                yield quotient


def _scaled_quotients(result: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for x, gain in commuted(result, "Mul"):
        quotient = _uncast(x)
        if quotient.op == "Div" and (root := quotient.node.operand(1)).op == "Sqrt":
            terms = commuted(root.source, "Add")
            if root.known_shape and any(term.op == "ReduceMean" for term, _ in terms):
                yield quotient, gain


def _is_norm(quotient: Tensor) -> bool:
    x, root = map(_uncast, quotient.node.operands)
    centre = mean_taken_from(x)
    if centre and not (is_row_mean(centre) and _uncast(centre.source) is _uncast(x.source)):
        return False
    return any(
        is_row_mean(mean) and _squared(mean.source) is x and epsilon.is_constant
        for mean, epsilon in commuted(root.source, "Add")
        if epsilon.fill is not None and epsilon.rank <= x.rank
    )


def mean_taken_from(x: Tensor) -> Tensor | None:
    terms = _uncast(x).node.operands if _uncast(x).op == "Sub" else ()
    return next((term for term in terms if term.op == "ReduceMean"), None)


def _squared(x: Tensor) -> Tensor | None:
    if x.op == "Pow" and x.node.operand(1).fill == 2 and x.shape == x.source.shape:
        return _uncast(x.source)
    return _uncast(x.source) if x.op == "Mul" and x.source is x.node.operand(1) else None


def is_row_mean(x: Tensor) -> bool:
    kept = x.op == "ReduceMean" and x.known_shape and x.node.attrs.get("keepdims", 1)
    return bool(kept) and [*(reduced_axes(x.node) or ())] == [x.rank - 1]


def is_row(x: Tensor, like: Tensor) -> bool:
    return 0 < x.rank <= like.rank and dims.product(x.shape) == x.shape[-1] == like.shape[-1]


def _uncast(x: Tensor) -> Tensor:
    return x.source if x.op == "Cast" else x
