"""Finds the mask in a block of scores, and tests whether it hides them."""

import functools
from typing import NamedTuple

from ...ir import views
from ...ir.build import cast, op
from ...ir.constants import scalar
from ...ir.graph import BOOL, FLOAT, FLOATS, Tensor
from ...rules.cost import is_product

LOWEST = -1e30  # -inf or a type's minimum: no finite score outweighs it
HIDDEN = -5e3  # masks of -1e4 with a bias added; assumed to outweigh every score
_HALF_MINIMUM = -65504.0
_MAX_DEPTH = 6
_KEEP_SCORES = ("Mul", "Div", "Tanh", "Cast", "reshape", "transpose", "slice", "repeat")


class ReplacingMask(NamedTuple):
    shown: Tensor
    scores: Tensor
    value: Tensor  # a scalar


def replacing_mask(x: Tensor) -> ReplacingMask | None:
    """The parts of `Where(shown, scores, very negative)`, written either way round."""
    condition, *branches = x.node.operands
    for masked, branch in enumerate(branches):
        if branch.fill is not None and float(branch.fill) <= HIDDEN:
            shown = condition if masked else op("Not", condition)
            return ReplacingMask(
                shown, branches[1 - masked], scalar(x.graph, float(branch.fill), FLOAT)
            )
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
    if depth == _MAX_DEPTH:
        return False
    lowest = (_has_lowest_term(t, depth + 1) for t in x.node.operands if t.dtype != BOOL)
    if x.op in ("Where", "Max"):
        return all(lowest)
    return x.op in ("Add", "repeat", "reshape", "transpose") and any(lowest)


def mask_in(scores: Tensor, depth: int = 0) -> Tensor | None:
    """All that was added to a block of scores, or that chose between them and a constant."""
    if not _holds_scores(scores):
        return cast(scores, FLOAT)
    if depth == _MAX_DEPTH:
        return None
    operands, terms = scores.node.operands, []
    if scores.op == "Where" and (mask := replacing_mask(scores)):
        inner = mask_in(mask.scores, depth + 1) or scalar(scores.graph, 0, FLOAT)
        return op("Where", mask.shown, inner, mask.value)
    if scores.op == "Add" or (scores.op == "Cast" and scores.source.dtype in FLOATS):
        terms = [mask_in(x, depth + 1) for x in operands]
    elif scores.op == "Max" and len(operands) == 2 and _has_lowest_term(operands[1]):
        limited = mask_in(operands[0], depth + 1)
        return limited and op("Max", limited, cast(operands[1], FLOAT))
    elif scores.op == "Sub" and not _holds_scores(operands[1]):
        terms = [mask_in(operands[0], depth + 1), op("Neg", cast(operands[1], FLOAT))]
    found = [term for term in terms if term is not None]
    return functools.reduce(lambda a, b: op("Add", a, b), found) if found else None


def is_unmasked(scores: Tensor, depth: int = 0) -> bool:
    """Whether these are a product, at most moved, scaled or capped."""
    if is_product(scores.node):
        return True
    varying = [x for x in scores.node.operands if x.fill is None]
    follows = scores.op in _KEEP_SCORES and len(varying) == 1 and depth < 2 * _MAX_DEPTH
    return follows and is_unmasked(varying[0], depth + 1)


def _holds_scores(x: Tensor) -> bool:
    """Whether a product lies a few operators behind x. A guard must not compute one."""
    level = {x}
    for _ in range(2 * _MAX_DEPTH):
        level = {t for t in level if t.fill is None and not t.is_constant and t.dtype in FLOATS}
        if any(is_product(t.node) for t in level):
            return True
        level = {operand for t in level for operand in t.node.operands}
    return False
