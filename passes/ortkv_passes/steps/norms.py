"""Spell an RMS norm with Div, the only form that ONNX Runtime fuses into one node."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.build import op
from ..core.graph import FLOAT, Node, Tensor
from ..core.rewrite import Rewrite
from ..core.topology import Topology


def expose_norms(roots: Sequence[Tensor]) -> list[Tensor]:
    def visit(node: Node, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if outputs[0].op == "Mul":
            a, b = outputs[0].node.operands
            for x, inverse in ((a, b), (b, a)):
                if _is_inverse_root(inverse):
                    return [op("Div", x, inverse.node.operands[-1])]
        return outputs

    found = any(_is_inverse_root(node.outputs[0]) for node in Topology(roots).nodes)
    return Rewrite().run(roots, visit) if found else list(roots)


def _is_inverse_root(x: Tensor) -> bool:
    """`1 / sqrt(...)`, which the TorchScript exporter writes with Div."""
    inverse = x.op == "Reciprocal" or (
        x.op == "Div" and x.source.fill == 1 and x.source.known_shape == ()
    )
    return inverse and x.dtype == FLOAT and x.node.operands[-1].op == "Sqrt"
