"""What a bias can hold, read off the program that builds it."""

import math
import operator
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
from onnx import helper

from ..canonical.affine import AffineForms
from ..ir import dims, views
from ..ir.bounds import COMPARISONS, compared
from ..ir.dims import Atom, Dim
from ..ir.graph import BOOL, FLOATS, VIEWS, Tensor
from ..ir.marks import Mark
from ..limits import MAX_FOLDED
from ..ops.attention.masks import HIDDEN
from ..partition.grow import TAIL
from ..program import Program
from .storage import stored_values

Values = frozenset[float] | None  # None for any
_MAX_VALUES, _MAX_DEPTH = 8, 32
_ANY_DISTANCE = dims.of(Atom("any distance"))
_ARITHMETIC: dict[str, Callable[..., float]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Min": min,
    "Max": max,
    "And": min,
    "Or": max,
    "Not": operator.not_,
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}


class Side(NamedTuple):
    """The entries of a matrix where `column <= row + shift`, or all the others."""

    lower: bool
    shift: Dim


class MaskValues:
    def __init__(self, program: Program) -> None:
        self._program, self._forms = program, AffineForms()
        self._found: dict[tuple[Tensor, Side | None], Values] = {}

    def only_hides(self, bias: Tensor) -> bool:
        """Whether each entry is 0 or hides its key."""
        values = self.of(bias)
        return values is not None and all(value == 0 or value <= HIDDEN for value in values)

    def may_reach(self, bias: Tensor, low: float, high: float) -> bool:
        values = self.of(bias)
        return values is None or any(low <= value <= high for value in values)

    def is_causal(self, bias: Tensor, rows: Dim, keys: Dim) -> bool:
        """Whether it hides just the keys after a row's own. The last row's is the last key."""
        if bias.shape[2:] != (rows, keys) or not dims.nonnegative(self._knowing_tail(keys - rows)):
            return False
        seen, later = (self.of(bias, Side(lower, keys - rows)) for lower in (True, False))
        return seen == {0} and later is not None and all(value <= HIDDEN for value in later)

    def of(self, x: Tensor, side: Side | None = None, depth: int = 0) -> Values:
        if (x, side) not in self._found:
            unknown = frozenset([0, 1]) if x.dtype == BOOL else None
            self._found[x, side] = unknown  # a growing tensor's rows may depend on itself
            values = self._computed(x, side, depth + 1) if depth < _MAX_DEPTH else None
            if values is None or len(values) > _MAX_VALUES or any(map(math.isnan, values)):
                values = unknown
            self._found[x, side] = values
        return self._found[x, side]

    def _knowing_tail(self, dim: Dim) -> Dim:
        """In terms that show that a step has no fewer rows than those whose outputs are wanted."""
        new = dims.as_atom(self._program.rows.new) if "tail" in self._program.controls else None
        return dims.substitute(dim, {new: dims.of(new) + dims.of(TAIL)} if new else {})

    def _computed(self, x: Tensor, side: Side | None, depth: int) -> Values:
        def of(operand: Tensor) -> Values:
            same = side and operand.known_shape and operand.shape[-2:] == x.shape[-2:]
            return self.of(operand, side if same else None, depth)

        operands = x.node.operands
        slack = side.shift + 1 - x.shape[-1] if side and not side.lower else -1
        if dims.nonnegative(self._knowing_tail(slack)):
            return frozenset()  # every row sees all these columns
        if x.fill is not None:
            return frozenset([float(x.fill)])
        if x.value is not None:
            return _entries(x.value, side)
        if x in self._program.cache:
            return _union([self.of(t, None, depth) for t in stored_values(self._program, x)])
        if side and (pieces := pieces_of(x, side)):
            return _union([self.of(*piece, depth) for piece in pieces])
        if x.op in ("reshape", "repeat"):
            return of(x.source)
        if x.op in (*VIEWS, "Gather", "GatherElements"):
            return _union([self.of(t, None, depth) for t in operands if t.dtype == x.dtype])
        if x.op in COMPARISONS and (answer := self._compared(x, side)) is not None:
            return frozenset([answer])
        if x.op == "Where":
            return _union([of(operands[1 if chosen else 2]) for chosen in of(operands[0]) or ()])
        if x.op != "Cast" and x.op not in _ARITHMETIC:
            return None
        known = [values for operand in operands if (values := of(operand)) is not None]
        if len(known) < len(operands):
            return None
        results = [_ARITHMETIC.get(x.op, float)(*entries) for entries in product(*known)]
        exact = x.dtype in FLOATS or all(value in (0, 1) for value in results)
        return frozenset(_as_stored(value, x.dtype) for value in results) if exact else None

    def _compared(self, x: Tensor, side: Side | None) -> bool | None:
        """Decides a comparison of a row's position with a column's."""
        bounds = [t.bounds for t in x.node.operands if t.bounds]
        known = [(self._knowing_tail(low), self._knowing_tail(high)) for low, high in bounds]
        if len(known) == 2 and (answer := compared(x.op, *known)) is not None:
            return answer
        a, b = map(self._forms.of, x.node.operands)
        if side is None or a is None or b is None:
            return None
        padded = ((0,) * (x.rank - len(form.strides)) + form.strides for form in (a, b))
        *batch, down, across = map(operator.sub, *padded)
        if any(batch) or (down, across) not in ((1, -1), (-1, 1)):
            return None
        nearest = a.first - b.first - down * (side.shift + (not side.lower))
        rising = (down == 1) == side.lower
        ends = (nearest, nearest + _ANY_DISTANCE) if rising else (nearest - _ANY_DISTANCE, nearest)
        return compared(x.op, ends, (0, 0))


def pieces_of(x: Tensor, side: Side) -> list[tuple[Tensor, Side]]:
    """For a slice or a concat of rows or columns: its operands, each with that side."""
    windows: list[Mark] = []
    if x.op in ("slice", "concat"):
        windows = [x.node.attrs["window"]] if x.op == "slice" else views.concat_mark(x).windows()
    if not windows or windows[0].outer != 1 or windows[0].axis < x.rank - 2:
        return []
    sign = (1 if x.op == "slice" else -1) * (1 if windows[0].axis == x.rank - 1 else -1)
    sides = [Side(side.lower, side.shift + sign * window.start) for window in windows]
    return list(zip(x.node.operands, sides, strict=True))


def _entries(value: np.ndarray, side: Side | None) -> Values:
    if side and isinstance(side.shift, int):
        lower = np.tri(value.shape[-2], value.shape[-1], k=side.shift, dtype=bool)
        value = value[..., lower == side.lower]
    elif value.size > MAX_FOLDED:
        return None
    return frozenset(np.unique(value.astype(float)).tolist())


def _as_stored(value: float, dtype: int) -> float:
    with np.errstate(over="ignore"):
        return float(np.array(value).astype(helper.tensor_dtype_to_np_dtype(dtype)))


def _union(parts: list[Values]) -> Values:
    known = [part for part in parts if part is not None]
    return frozenset().union(*known) if len(known) == len(parts) else None
