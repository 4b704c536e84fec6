"""Put masks into forms whose blocks can be proven, so that they need no guard."""

from functools import cache
from typing import NamedTuple

import numpy as np

from ..ir import dims, views
from ..ir.build import op
from ..ir.constants import integers, iota, scalar
from ..ir.dims import Dim
from ..ir.graph import BOOL, Tensor
from ..program import Program
from .affine import AffineForms, counting


def simplify_masks(program: Program) -> Program:
    """Turn stored or gathered masks into comparisons of positions, which have bounds.

    lower_triangle[:n, :n]  ->  LessOrEqual(iota(n)[None, :], iota(n)[:, None])
    """
    band_of, forms = cache(_band), AffineForms()

    def simpler(x: Tensor) -> Tensor | None:
        if x.op == "Gather" and _reads_all_in_order(x, forms):
            return views.reshape(x.source, x.shape)
        # Packed sequences are found by a running count of the jumps in positions. A range has none.
        if x.op == "Sub" and (form := forms.of(x)) and not any(form.strides):
            return views.broadcast(integers(x.graph, form.first), x.shape)
        if x.op == "CumSum" and x.source.fill is not None and x.source.fill == 0:
            return x.source
        corner = _corner_of_constant(x)
        band = corner and band_of(corner[0])
        return _computed(band, x, corner[1]) if corner and band else None

    return program.replacing(simpler)


def _reads_all_in_order(x: Tensor, forms: AffineForms) -> bool:
    """`mask[batch, column]` is traced as `mask.flatten()[batch * columns + column]`."""
    data, indices = x.node.operands
    if data.known_shape is None or indices.known_shape is None or x.node.attrs.get("axis", 0):
        return False
    counted = dims.product(indices.shape) == data.shape[0]
    return counted and forms.of(indices) == counting(indices.shape)


class _Band(NamedTuple):
    """A matrix with one value where `first <= row - column <= last`, and another elsewhere."""

    inside: np.ndarray
    outside: np.ndarray
    first: int
    last: int | None


def _corner_of_constant(x: Tensor) -> tuple[Tensor, Dim] | None:
    """The matrix of constants that x is cut from, and how far below its diagonal x starts."""
    below: Dim = 0
    axes = set()
    while x.op == "slice" and x.value is None:
        rows = x.node.attrs["window"]
        if rows.outer != 1 or rows.axis < x.rank - 2:
            return None
        below = below + (rows.start if rows.axis == x.rank - 2 else -rows.start)
        axes.add(rows.axis)
        x = x.source
    is_matrix = len(axes) == 2 and x.value is not None and dims.product(x.shape[:-2]) == 1
    return (x, below) if is_matrix else None


def _band(x: Tensor) -> _Band | None:
    value = np.asarray(x.value)
    matrix = value.reshape(value.shape[-2:])
    diagonals = np.concatenate([matrix[0, :0:-1], matrix[:, 0]])  # by row - column
    changes = np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1
    if len(changes) not in (1, 2) or len(np.unique(diagonals)) != 2:
        return None
    if not np.array_equal(matrix[1:, 1:], matrix[:-1, :-1]):
        return None
    first, *end = (changes - (len(matrix[0]) - 1)).tolist()
    return _Band(diagonals[changes[0]], diagonals[0], first, end[0] - 1 if end else None)


def _computed(band: _Band, x: Tensor, below: Dim) -> Tensor:
    graph, (rows, columns) = x.graph, x.shape[-2:]
    column = views.reshape(iota(graph, 0, columns), (1, columns))
    inside = views.full(graph, True, BOOL, ())
    for comparison, limit in (("LessOrEqual", band.first), ("GreaterOrEqual", band.last)):
        if limit is not None:
            row = views.reshape(iota(graph, below - limit, rows), (rows, 1))
            inside = op("And", inside, op(comparison, column, row))
    if x.dtype == BOOL:
        return views.reshape(inside if band.inside else op("Not", inside), x.shape)
    values = [scalar(graph, value, x.dtype) for value in (band.inside, band.outside)]
    return views.reshape(op("Where", inside, *values), x.shape)
