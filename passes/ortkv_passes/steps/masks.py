"""What it means for a mask to hide a block of scores."""

from __future__ import annotations

from ..core import views
from ..core.build import cast, op
from ..core.constants import scalar
from ..core.graph import BOOL, FLOAT, Tensor

LOWEST = -1e30  # -inf or a type's minimum: no finite score outweighs it
HIDDEN = -5e3  # masks of -1e4 with a bias added; assumed to outweigh every score
_HALF_MINIMUM = -65504.0


def as_bias(x: Tensor) -> tuple[Tensor, Tensor, float] | None:
    """For `Where(mask, scores, very negative)`: the scores, the mask as a bias, and that value."""
    condition, *branches = x.node.operands
    for masked, branch in enumerate(branches):
        if branch.fill is not None and float(branch.fill) <= HIDDEN:
            values = [scalar(x.graph, 0, FLOAT), scalar(x.graph, float(branch.fill), FLOAT)]
            bias = op("Where", condition, *(values if masked else values[::-1]))
            return branches[1 - masked], bias, float(branch.fill)
    return None


def hides(block: Tensor) -> tuple[Tensor, Tensor]:
    """Where a block of biases hides its keys, and where it does so for certain."""
    if _has_lowest_term(block):
        everywhere = views.full(block.graph, True, BOOL, ())
        return everywhere, everywhere
    block = cast(block, FLOAT)
    lowest = op("LessOrEqual", block, scalar(block.graph, LOWEST, FLOAT))
    half_minimum = op("Equal", block, scalar(block.graph, _HALF_MINIMUM, FLOAT))
    return op("LessOrEqual", block, scalar(block.graph, HIDDEN, FLOAT)), op(
        "Or", lowest, half_minimum
    )


def _has_lowest_term(x: Tensor, depth: int = 0) -> bool:
    if x.fill is not None:
        return float(x.fill) <= LOWEST
    sums = ("Add", "repeat", "reshape", "transpose")
    return (
        depth < 6 and x.op in sums and any(_has_lowest_term(t, depth + 1) for t in x.node.operands)
    )


def mask_in(scores: Tensor) -> Tensor | None:
    """The mask that was added to a block of scores, or that chose between them and a constant."""
    if scores.fill is not None:
        return scores
    if scores.op == "Where" and (masked := as_bias(scores)):
        return masked[1]
    if scores.op == "Cast":
        return mask_in(scores.source) if scores.source.op != "Cast" else None
    if scores.op != "Add":
        return None
    return min(
        reversed(scores.node.operands), key=lambda term: (term.fill is None, term.op != "Where")
    )
