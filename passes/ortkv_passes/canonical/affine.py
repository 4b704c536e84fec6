"""Integer tensors whose entries are a weighted sum of their own indices, as positions are."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..ir import dims, views
from ..ir.dims import Dim, Shape
from ..ir.graph import INT64, VIEWS, Tensor
from ..ir.overflow import fits

_MAX_DEPTH = 12
_ROWS = dims.of(dims.Atom("any length"))


class Affine(NamedTuple):
    """Entry `i` is `first + sum(strides * i)`. An axis of length 1 has a stride of 0."""

    first: Dim
    strides: Shape


def counting(shape: Shape) -> Affine:
    """0, 1, 2 and so on, in row-major order."""
    return _on(shape, 0, [dims.product(shape[axis + 1 :]) for axis in range(len(shape))])


def _on(shape: Shape, first: Dim, strides: Sequence[Dim]) -> Affine:
    return Affine(first, tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True)))


class AffineForms:
    def __init__(self) -> None:
        self._found: dict[Tensor, Affine | None] = {}

    def of(self, x: Tensor, depth: int = 0) -> Affine | None:
        if x.dtype != INT64 or x.known_shape is None or depth > _MAX_DEPTH:
            return None
        if x not in self._found:
            self._found[x] = _given(x) or self._computed(x, depth)
        return self._found[x]

    def _computed(self, x: Tensor, depth: int) -> Affine | None:
        if x.op not in ("reshape", "repeat", "slice", "concat", "Add", "Sub", "Mul"):
            return None
        forms = [form for t in x.node.operands if (form := self.of(t, depth + 1))]
        if len(forms) < len(x.node.operands):
            return None
        if x.op == "concat":
            return _joined(x, forms)
        return _viewed(x, forms[0]) if x.op in VIEWS else _arithmetic(x, forms)


def _given(x: Tensor) -> Affine | None:
    if x.bounds and x.bounds[0] == x.bounds[1]:
        return Affine(x.bounds[0], (0,) * x.rank)
    if x.op == "iota":
        return Affine(x.node.attrs["start"], (1,))
    counts = x.value is not None and np.array_equal(x.value.reshape(-1), np.arange(x.value.size))
    return counting(x.shape) if counts else None


def _viewed(x: Tensor, form: Affine) -> Affine | None:
    source = x.source.shape
    if x.op == "repeat":
        return form if source[x.node.attrs["axis"]] == 1 else None
    if x.op == "slice":
        rows = x.node.attrs["window"]
        first = form.first + form.strides[rows.axis] * rows.start
        return _on(x.shape, first, form.strides) if rows.outer == 1 else None
    if [n for n in source if n != 1] != [n for n in x.shape if n != 1]:
        return None
    moving = (stride for stride, n in zip(form.strides, source, strict=True) if n != 1)
    return Affine(form.first, tuple(0 if n == 1 else next(moving) for n in x.shape))


def _joined(x: Tensor, forms: list[Affine]) -> Affine | None:
    """Each part must go on as the one before it would have."""
    mark, parts = views.concat_mark(x), x.node.operands
    long = [form for form, part in zip(forms, parts, strict=True) if part.shape[mark.axis] != 1]
    if mark.outer != 1 or not long:
        return None
    first, strides = forms[0].first, long[0].strides
    starts = [first + strides[mark.axis] * offset for offset in mark.offsets[:-1]]
    expected = [_on(part.shape, n, strides) for part, n in zip(parts, starts, strict=True)]
    return Affine(first, strides) if forms == expected else None


def _arithmetic(x: Tensor, forms: list[Affine]) -> Affine | None:
    for operand in x.node.operands:
        if any(n not in (1, m) for n, m in zip(operand.shape[::-1], x.shape[::-1], strict=False)):
            return None
    a, b = ([form.first, *[0] * (x.rank - len(form.strides)), *form.strides] for form in forms)
    if x.op == "Mul":
        if any(a[1:]) and any(b[1:]):
            return None
        terms = [a[0] * b[0], *(m * b[0] + n * a[0] for m, n in zip(a[1:], b[1:], strict=True))]
    else:
        terms = [m + n if x.op == "Add" else m - n for m, n in zip(a, b, strict=True)]
    wraps = not all(fits(term * _ROWS, INT64) for term in terms[1:]) or not fits(terms[0], INT64)
    return None if wraps else Affine(terms[0], tuple(terms[1:]))
