"""How many of a tensor's rows are final, as a function of the rows that the inputs have had."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from ..ir import dims, periodic
from ..ir.dims import Dim


class Count(NamedTuple):
    """`max(floor, rows)`, but only `floor` until `gate` is above 0.

    `rows` may be negative. Keeping the floor apart from it keeps a deep model's counts short.
    """

    rows: Dim
    floor: Dim = 0
    gate: Dim = 1

    @property
    def value(self) -> Dim:
        is_open = periodic.constant(dims.minimum(dims.maximum(self.gate, 0), 1))
        return self.floor + is_open * at_least_zero(self.rows - self.floor)

    def mapped(self, rising: Callable[[Dim], Dim]) -> Count:
        return Count(rising(self.rows), at_least_zero(rising(self.floor)), self.gate)

    def once(self, other: Count, rows: int) -> Count:
        """The same count, but 0 until the other has reached so many rows."""
        if dims.nonnegative(other.floor - rows):
            return self
        gates = [gate for gate in (self.gate, other.gate) if gate != 1]
        gate = functools.reduce(_smaller, gates, other.rows - rows + 1)
        if (first := periodic.reaches(gate, 1)) is not None:
            gate = dims.of(dims.leaves(gate)[0]) - first + 1
        is_above = self.floor == 0 or periodic.nonnegative(self.rows - self.floor, first or 0)
        return Count(self.rows if is_above else dims.maximum(self.rows, self.floor), 0, gate)


def at_least_zero(dim: Dim) -> Dim:
    if periodic.nonnegative(dim):
        return periodic.constant(dim)
    return 0 if periodic.nonnegative(-dim) else dims.maximum(dim, 0)


def _smaller(a: Dim, b: Dim) -> Dim:
    if periodic.nonnegative(b - a) or periodic.nonnegative(a - b):
        return a if periodic.nonnegative(b - a) else b
    return dims.minimum(a, b)


def earliest(*counts: Count) -> Count:
    """A count that is above none of them."""
    found = counts[0]
    for other in counts[1:]:
        if periodic.nonnegative(other.value - found.value):
            continue
        if periodic.nonnegative(found.value - other.value):
            found = other
        else:
            gates = [count.gate for count in (found, other) if count.gate != 1] or [1]
            rows, floor = _smaller(found.rows, other.rows), _smaller(found.floor, other.floor)
            found = Count(rows, floor, _smaller(gates[0], gates[-1]))
    return found
