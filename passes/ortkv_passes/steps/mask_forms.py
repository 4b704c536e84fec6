"""Put masks into forms whose blocks can be proven, so that they need no guard."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ..core import dims, views
from ..core.build import op
from ..core.constants import iota, scalar
from ..core.dims import Dim
from ..core.graph import BOOL, Node, Tensor
from ..core.rewrite import Rewrite
from ..program import Program

_MAX_DEPTH = 12


def simplify_masks(program: Program) -> None:
    band_of = cache(_band)

    def visit(node: Node, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        x = outputs[0]
        if x.op == "Gather" and _reads_all_in_order(x):
            return [views.reshape(x.source, x.shape)]
        corner = _corner_of_constant(x)
        band = corner and band_of(corner[0])
        return [_computed(band, x, corner[1])] if corner and band else outputs

    program.replace_roots(Rewrite().run(program.roots, visit))


def _reads_all_in_order(x: Tensor) -> bool:
    """`mask[batch, column]` is traced as `mask.flatten()[batch * columns + column]`."""
    data, indices = x.node.operands
    if data.known_shape is None or indices.known_shape is None or x.node.attrs.get("axis", 0):
        return False
    counted = dims.product(indices.shape) == data.shape[0]
    return counted and _strides(indices) == _row_major(indices.shape)


def _row_major(shape: Sequence[Dim]) -> list[Dim]:
    return [0 if dim == 1 else dims.product(shape[axis + 1 :]) for axis, dim in enumerate(shape)]


def _strides(x: Tensor, depth: int = 0) -> list[Dim] | None:
    """For entries that are a weighted sum of their own indices, the weights."""
    if x.bounds == (0, 0):
        return [0] * x.rank
    if x.op == "iota":
        return [1] if x.node.attrs["start"] == 0 else None
    if x.value is not None and np.array_equal(x.value.reshape(-1), np.arange(x.value.size)):
        return _row_major(x.shape)
    if depth == _MAX_DEPTH or x.op not in ("reshape", "repeat", "Add", "Mul"):
        return None
    found = [_strides(operand, depth + 1) for operand in x.node.operands]
    aligned = [None if s is None else [0] * (x.rank - len(s)) + s for s in found]
    if x.op == "Mul":
        for strides, factor in zip(aligned, x.node.operands[::-1], strict=True):
            if strides is not None and factor.bounds and factor.bounds[0] == factor.bounds[1]:
                return [stride * factor.bounds[0] for stride in strides]
        return None
    if found[0] is None or found[-1] is None:
        return None
    if x.op == "Add":
        return [a + b for a, b in zip(aligned[0] or (), aligned[1] or (), strict=True)]
    if x.op == "repeat":
        return found[0] if x.source.shape[x.node.attrs["axis"]] == 1 else None
    if [dim for dim in x.source.shape if dim != 1] != [dim for dim in x.shape if dim != 1]:
        return None
    moving = (stride for stride, dim in zip(found[0], x.source.shape, strict=True) if dim != 1)
    return [0 if dim == 1 else next(moving) for dim in x.shape]


class _Band(NamedTuple):
    """A matrix with one value where `first <= row - column <= last`, and another elsewhere."""

    inside: np.ndarray
    outside: np.ndarray
    first: int
    last: int | None


def _corner_of_constant(x: Tensor) -> tuple[Tensor, Dim] | None:
    """The constant whose rows and columns x is cut from, and how far below its diagonal x starts."""
    below: Dim = 0
    axes = set()
    while x.op == "slice" and x.value is None:
        cut = x.node.attrs["window"]
        if cut.outer != 1 or cut.axis < x.rank - 2:
            return None
        below = below + (cut.start if cut.axis == x.rank - 2 else -cut.start)
        axes.add(cut.axis)
        x = x.source
    is_matrix = len(axes) == 2 and x.value is not None and dims.product(x.shape[:-2]) == 1
    return (x, below) if is_matrix else None


def _band(x: Tensor) -> _Band | None:
    matrix = np.reshape(np.asarray(x.value), np.shape(x.value)[-2:])
    diagonals = np.concatenate([matrix[0, :0:-1], matrix[:, 0]])  # by row - column
    changes = np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1
    if len(changes) not in (1, 2) or len(np.unique(diagonals)) != 2:
        return None
    if not np.array_equal(matrix[1:, 1:], matrix[:-1, :-1]):
        return None
    first, *end = (changes - (matrix.shape[1] - 1)).tolist()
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
