"""The lengths that a stream may end with, and how its inputs keep pace with each other."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from ..ir import dims, periodic
from ..ir.dims import Atom, Dim
from ..rules.cost import Costs

_SEARCHED = 1 << 17


class Rates:
    """Counts as functions of one unknown, `tick`, for inputs that come at their natural pace.

    `wholes` has each input's length in the original. Lengths that are not of time are `typical`.
    """

    def __init__(
        self, wholes: Mapping[str, Dim], least: Mapping[Atom, int], typical: Mapping[Atom, Dim]
    ) -> None:
        atoms = [atom for whole in wholes.values() for atom in dims.leaves(whole)]
        self.tick, self._costs = atoms[0], Costs(typical, 1)
        self._known: dict[Atom, Dim] = dict.fromkeys(atoms, dims.of(self.tick))
        self.wholes = {name: self.of(whole) for name, whole in wholes.items()}
        self.shortest = max(least.get(atom, 1) for atom in atoms)
        self._equal: list[Dim] = []

    def follow(self, counters: Mapping[Atom, str], equal: Sequence[Dim]) -> None:
        """`counters` count the rows of inputs. Each of `equal` is 0 at a valid length."""
        self._known |= {atom: self.wholes[name] for atom, name in counters.items()}
        self._equal = [*map(self.of, equal)]

    def of(self, dim: Dim) -> Dim:
        others = {
            a: self._costs.value(dims.of(a)) for a in dims.leaves(dim) if a not in self._known
        }
        return dims.substitute(dim, self._known | others)

    def slope(self, dim: Dim) -> Fraction | None:
        found = periodic.trend(self.of(dim))
        return found and found.slope

    def period(self, counts: Sequence[Dim]) -> int:
        """The ticks after which all these counts have gained whole numbers, and repeat."""
        trends = [periodic.trend(self.of(count)) for count in (*counts, *self._equal)]
        return math.lcm(*(found.period for found in trends if found))

    def valid_rows(self, since: int) -> dict[str, int] | None:
        """Each input's rows in the shortest stream that the original takes, of that many ticks."""
        ticks = np.arange(
            first := max(since, self.shortest), first + min(self.period([]), _SEARCHED)
        )
        for difference in self._equal:
            ticks = ticks[periodic.values(difference, ticks) == 0]
        rows = {name: periodic.values(whole, ticks[:1]) for name, whole in self.wholes.items()}
        return {name: int(count[0]) for name, count in rows.items()} if len(ticks) else None
