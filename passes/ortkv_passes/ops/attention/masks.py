"""Finds the mask in a block of scores, and tests whether it hides them."""

import functools

from ...ir import views
from ...ir.build import cast, op
from ...ir.constants import scalar
from ...ir.graph import BOOL, FLOAT, FLOATS, Tensor
from ...rules.cost import is_product

LOWEST = -1e30  # -inf or a type's minimum: no finite score outweighs it
HIDDEN = -5e3  # masks of -1e4 with a bias added; assumed to outweigh every score
_HALF_MINIMUM = -65504.0
_MAX_DEPTH = 6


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
    terms = x.node.operands if x.op in sums and depth < _MAX_DEPTH else []
    return any(_has_lowest_term(term, depth + 1) for term in terms)


def mask_in(scores: Tensor, depth: int = 0) -> Tensor | None:
    """All that was added to a block of scores, or that chose between them and a constant."""
    if not _holds_scores(scores):
        return cast(scores, FLOAT)
    if depth == _MAX_DEPTH:
        return None
    operands, terms = scores.node.operands, []
    if scores.op == "Where" and (masked := as_bias(scores)):
        terms = [masked[1], mask_in(masked[0], depth + 1)]
    elif scores.op == "Add" or (scores.op == "Cast" and scores.source.dtype in FLOATS):
        terms = [mask_in(x, depth + 1) for x in operands]
    elif scores.op == "Max" and len(operands) == 2 and _has_lowest_term(operands[1]):
        terms = [mask_in(operands[0], depth + 1)]
    elif scores.op == "Sub" and not _holds_scores(operands[1]):
        terms = [mask_in(operands[0], depth + 1), op("Neg", cast(operands[1], FLOAT))]
    found = [term for term in terms if term is not None]
    return functools.reduce(lambda a, b: op("Add", a, b), found) if found else None


def _holds_scores(x: Tensor) -> bool:
    """Whether a product lies a few operators behind x. A guard must not compute one."""
    level = {x}
    for _ in range(2 * _MAX_DEPTH):
        level = {t for t in level if t.fill is None and not t.is_constant and t.dtype in FLOATS}
        if any(is_product(t.node) for t in level):
            return True
        level = {operand for t in level for operand in t.node.operands}
    return False
