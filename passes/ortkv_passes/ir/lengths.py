"""What is known, found equal, or assumed about a graph's symbolic lengths."""

import functools
from collections.abc import Callable
from functools import lru_cache
from itertools import product

from ..errors import ShapeError
from . import dims, periodic
from .dims import Atom, Dim
from .stage import NO_CAUSES, Causes, Stage, stage_of, union

END = 2**31 - 1  # exporters write this, or more, for "to the end"


@lru_cache(1 << 14)
def _enough_for_nonnegative(
    dim: Dim, sums: tuple[tuple[Atom, ...], ...]
) -> tuple[tuple[Atom, ...], ...]:
    """Those of the sums whose being at least 1 proves it. Empty if they all do not."""
    for assumed in [*((atoms,) for atoms in sums), sums]:
        cases: list[Dim] = [dim]
        for atoms in assumed:
            cases = [dims.substitute(c, {a: dims.of(a) + 1}) for c in cases for a in atoms]
        if all(map(dims.nonnegative, cases)):
            return assumed
    return ()


def _stays_at_one(dim: Dim) -> bool:
    """However long the inputs are, as the length of `x[2:3]` does."""
    long = {atom: 2**20 * 3**place for place, atom in enumerate(dims.leaves(dim))}
    return dims.substitute(dim, long) == 1


class Lengths:
    """Every length of every input is its own atom, whatever the exporter called it.

    Two become one only where an operator needs them equal. Such ties are `found` while a graph
    is read, and the next reading starts with them as `facts`.
    """

    def __init__(self, facts: dict[Atom, Dim] | None = None) -> None:
        self.facts = dict(facts or {})
        # A minimum or maximum that is known to take one value orders its arguments.
        self._slack = [
            (arg - value) * (1 if atom.kind == "min" else -1)
            for atom, value in self.facts.items()
            if atom.kind in ("min", "max")
            for arg in atom.args
        ]
        self.found: dict[Atom, Dim] = {}
        self.may_tie: Callable[[Dim, Dim], bool] = lambda a, b: False
        self.causes_of: dict[Atom, Causes] = {}
        self.of_inputs: list[Atom] = []
        self.labels: dict[Atom, str] = {}  # the exporter's symbols: a hint, never a proof
        # Proofs may assume that each of these sums is at least 1. Those used become guards.
        self.presumed_nonempty: list[tuple[Atom, ...]] = []
        self.used_nonempty: dict[tuple[Atom, ...], None] = {}
        self.copied_at_zero: set[Atom] = set()  # by a Reshape, whose -1 then hides the mismatch
        # Where a stream is read: the lengths of its inputs, and the least that some can be.
        self.of_stream: set[Atom] = set()
        self.least: dict[Atom, int] = {}

    def require_rows(self, dim: Dim) -> None:
        """The original fails unless this is at least 1, which a stream checks as it ends."""
        atoms = dims.leaves(dim)
        if self.of_stream.issuperset(atoms) and (first := periodic.reaches(dim, 1)):
            self.least[atoms[0]] = max(self.least[atoms[0]], first)

    def causes(self, dim: Dim) -> Causes:
        return functools.reduce(union, map(self.causes_of.__getitem__, dims.leaves(dim)), NO_CAUSES)

    def stage(self, dim: Dim) -> Stage:
        return stage_of(self.causes(dim))

    def on_queries(self, dim: Dim) -> bool:
        return self.stage(dim) is Stage.QUERIES

    def without_queries(self, dim: Dim) -> Dim:
        """What a length would be if every query input had no rows."""
        theirs = [atom for atom in dims.leaves(dim) if self.on_queries(dims.of(atom))]
        return dims.substitute(dim, dict.fromkeys(theirs, 0))

    def resolve(self, dim: Dim) -> Dim:
        return dims.substitute(periodic.normalised(dim) if self.of_stream else dim, self.facts)

    def nonnegative(self, dim: Dim) -> bool:
        if dims.nonnegative(dim) or isinstance(dim, int):
            return dims.nonnegative(dim)
        if any(dims.nonnegative(dim - slack) for slack in self._slack):
            return True
        if self.of_stream and periodic.nonnegative(dim, self.least.get(dims.leaves(dim)[0], 0)):
            return True
        present = set(dims.leaves(dim))
        sums = tuple(atoms for atoms in self.presumed_nonempty if present.intersection(atoms))
        needed = _enough_for_nonnegative(dim, sums)
        self.used_nonempty.update(dict.fromkeys(needed))
        return bool(needed)

    def range(self, dim: Dim) -> tuple[Dim, Dim]:
        """Its least and its greatest value in a stream, or for either the length itself."""
        atoms = dims.leaves(dim)
        if not atoms or atoms[0] not in self.of_stream:
            return dim, dim
        low, high = (bound(dim, self.least[atoms[0]]) for bound in (periodic.least, periodic.most))
        return dim if low is None else low, dim if high is None else high

    def ordered(self, a: Dim, b: Dim) -> bool:
        return self.nonnegative(b - a)

    def minimum(self, a: Dim, b: Dim) -> Dim:
        if self.ordered(a, b):
            return a
        return b if self.ordered(b, a) else self.resolve(dims.minimum(a, b))

    def maximum(self, a: Dim, b: Dim) -> Dim:
        if self.ordered(b, a):
            return a
        return b if self.ordered(a, b) else self.resolve(dims.maximum(a, b))

    def clamped(self, index: Dim, length: Dim) -> Dim | None:
        """Where a forward Slice's start or stop lies, if its sign is known."""
        if isinstance(index, int) and abs(index) >= END:
            return length if index > 0 else 0
        if self.nonnegative(index):
            return self.minimum(index, length)
        return self.maximum(length + index, 0) if self.nonnegative(-index - 1) else None

    def equate(self, a: Dim, b: Dim) -> Dim:
        """Lengths that the original graph fails without being equal. Returns the steadier."""
        if a == b:
            return a
        if isinstance(a - b, int):
            raise ShapeError(f"lengths {a} and {b} must be equal")
        self._tie(a, b)
        return self._steadier(a, b)

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        if a == b or 1 in (a, b):
            return dims.broadcast(a, b)
        if isinstance(a, int) and isinstance(b, int):
            raise ShapeError(f"lengths {a} and {b} do not broadcast")
        if not any(map(_stays_at_one, (a, b))) and self.may_tie(a, b) and self._tie(a, b):
            return self._steadier(a, b)
        if all(self.of_stream.intersection(dims.leaves(dim)) for dim in (a, b)):
            return self._steadier(a, b)  # The stream checks that they end equal.
        return dims.broadcast(a, b)

    def quotient(self, a: Dim, b: Dim) -> Dim:
        """Of a reshape's -1. It may be exact only because two inputs have one batch size."""
        if dims.divide(a, b) is None:
            for above, below in product(dims.leaves(a), dims.leaves(b)):
                same = {below: dims.of(above)}
                exact = dims.divide(dims.substitute(a, same), dims.substitute(b, same))
                if exact is None or self.labels.get(above, 0) != self.labels.get(below, 1):
                    continue
                pair = dims.of(above), dims.of(below)
                if self.may_tie(*pair) and self._tie(*pair):
                    return exact
        return self.resolve(dims.floor_divide(a, b))

    def tie_namesakes(self, a: Dim, b: Dim) -> None:
        """Take them to be equal if they differ only in a length that the exporter named alike."""
        for ours, theirs in product(dims.leaves(a), dims.leaves(b)):
            pair = dims.of(ours), dims.of(theirs)
            is_namesake = ours != theirs and self.labels.get(ours, 0) == self.labels.get(theirs, 1)
            fits = is_namesake and dims.substitute(b, {theirs: pair[0]}) == a
            if fits and self.stage(pair[0]) is self.stage(pair[1]) and self.may_tie(*pair):
                self._tie(*pair)

    def _steadier(self, a: Dim, b: Dim) -> Dim:
        return min(a, b, key=lambda dim: (self.stage(dim), len(self.causes(dim)), len(repr(dim))))

    def _tie(self, a: Dim, b: Dim) -> bool:
        if any(atom not in self.of_inputs for dim in (a, b) for atom in dims.leaves(dim)):
            return False
        difference = dims.substitute(a - b, self.found)
        if isinstance(difference, int):
            return difference == 0
        difference = dims.without_common_factor(difference)
        solutions = []
        for monomial, coefficient in dims.terms(difference):
            if len(monomial) != 1:
                continue
            atom = monomial[0]
            value = dims.divide(coefficient * dims.of(atom) - difference, coefficient)
            if value is None or atom.text in repr(value):
                continue
            # An anchor's length is never explained by a query's: prime could not compute it.
            if self.stage(value) > self.stage(dims.of(atom)) == Stage.ANCHORS:
                continue
            position = len(self.of_inputs) if atom.args else self.of_inputs.index(atom)
            solutions.append(((position, atom.text), atom, value))
        if not solutions:
            return False
        _, atom, value = max(solutions, key=lambda solution: solution[0])
        self.found = {a: dims.substitute(v, {atom: value}) for a, v in self.found.items()}
        self.found[atom] = value
        return True

    def all_facts(self) -> dict[Atom, Dim]:
        earlier = {atom: dims.substitute(value, self.found) for atom, value in self.facts.items()}
        return earlier | self.found
