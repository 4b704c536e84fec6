"""RMS norms, which ONNX Runtime fuses by itself if they are spelled its way."""

from ..ir.build import op
from ..ir.graph import FLOAT, Tensor, commuted
from ..program import Program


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
