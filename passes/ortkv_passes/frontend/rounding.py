"""Lengths that a model works out in floats, such as the padding that completes a last frame.

Cast(Ceil(Cast(n, float) / 4), int64)  ->  div(n + 3, 4)
"""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ..ir import dims
from ..ir.constants import as_list
from ..ir.dims import Dim
from ..ir.graph import DOUBLE, FLOAT, Tensor
from ..ir.periodic import floor_divide

_DEEPEST = 12
_LARGEST_DENOMINATOR = 1 << 16


class _Ratio(NamedTuple):
    above: Dim
    below: int = 1


def truncated(x: Tensor) -> Dim | None:
    """The one entry of x as an integer, if it follows from lengths in exact arithmetic."""
    if (ratio := _ratio(x, 0)) is None:
        return None
    if ratio.below == 1 or x.graph.lengths.nonnegative(ratio.above):
        return floor_divide(*ratio)
    return None


def _ratio(x: Tensor, depth: int) -> _Ratio | None:
    if x.known_shape is None or dims.product(x.shape) != 1 or depth == _DEEPEST:
        return None
    if entries := as_list(x):
        return _Ratio(entries[0])
    if x.dtype not in (FLOAT, DOUBLE):
        return None
    if x.fill is not None:
        exact = Fraction(float(x.fill)) if np.isfinite(x.fill) else None
        simple = exact is not None and exact.denominator <= _LARGEST_DENOMINATOR
        return _Ratio(exact.numerator, exact.denominator) if exact is not None and simple else None
    operands = [_ratio(operand, depth + 1) for operand in x.node.operands]
    match x.op, operands:
        case "Cast" | "reshape", [same]:
            return same
        case "Neg", [_Ratio(a, b)]:
            return _Ratio(-a, b)
        case "Floor" | "Ceil", [_Ratio(a, b)]:
            return _Ratio(floor_divide(a + (b - 1) * (x.op == "Ceil"), b))
        case "Add" | "Sub", [_Ratio(a, b), _Ratio(c, d)]:
            return _Ratio(a * d + c * b * (1 if x.op == "Add" else -1), b * d)
        case "Mul", [_Ratio(a, b), _Ratio(c, d)]:
            return _Ratio(a * c, b * d)
        case "Div", [_Ratio(a, b), _Ratio(int(c), d)] if c > 0:
            return _Ratio(a * d, b * c)
    return None
