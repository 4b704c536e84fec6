"""Lengths that follow one unknown in steps, as those behind strides do.

From some value on, such a length repeats itself and gains the same in each period. So trying the
values up to there, and one period more, settles a question about all values.
"""

import math
from collections import defaultdict
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from . import dims
from .dims import Atom, Dim

_MOST_VALUES = 1 << 22
_FUNCTIONS = {"min": np.minimum, "max": np.maximum, "div": np.floor_divide, "broadcast": np.maximum}


class Trend(NamedTuple):
    slope: Fraction
    start: int = 0
    period: int = 1


def values(dim: Dim, at: np.ndarray) -> np.ndarray:
    """The length for each of these values of its one unknown."""
    known: dict[Atom, np.ndarray] = {}

    def of_atom(atom: Atom) -> np.ndarray:
        if atom.args and atom not in known:
            known[atom] = _FUNCTIONS[atom.kind](*map(of_dim, atom.args))
        return known.get(atom, at)

    def of_dim(dim: Dim) -> np.ndarray:
        total = np.zeros_like(at)
        for atoms, coefficient in dims.terms(dim):
            total = total + coefficient * math.prod(map(of_atom, atoms))
        return total

    return of_dim(dim)


@lru_cache(1 << 14)
def trend(dim: Dim) -> Trend | None:
    """None if it has several unknowns, grows faster than they do, or takes too long to repeat."""
    if len(dims.leaves(dim)) > 1:
        return None
    found = Trend(Fraction(0))
    for atoms, coefficient in dims.terms(dim):
        if (term := _of_product(atoms)) is None:
            return None
        found = _both(found, term, found.slope + coefficient * term.slope)
    return found if found.start + found.period <= _MOST_VALUES else None


def _both(a: Trend, b: Trend, slope: Fraction) -> Trend:
    return Trend(slope, max(a.start, b.start), math.lcm(a.period, b.period))


def _in_the_end(dim: Dim, found: Trend) -> np.ndarray:
    return values(dim, np.arange(found.start, found.start + found.period))


def _of_product(atoms: tuple[Atom, ...]) -> Trend | None:
    if len(atoms) < 2:
        return _of_atom(atoms[0]) if atoms else Trend(Fraction(0))
    first, rest = dims.of(atoms[0]), dims.product(map(dims.of, atoms[1:]))
    for steady, other in ((first, rest), (rest, first)):
        a, b = trend(steady), trend(other)
        if a and b and a.slope == 0 and len(ends := set(_in_the_end(steady, a).tolist())) == 1:
            return _both(a, b, ends.pop() * b.slope)
    return None


def _of_atom(atom: Atom) -> Trend | None:
    if not atom.args:
        return Trend(Fraction(1))
    (a, b), (first, second) = atom.args, map(trend, atom.args)
    if first is None or second is None:
        return None
    if atom.kind == "div":
        if not isinstance(b, int):
            return None
        periods = b // math.gcd(int(first.slope * first.period), b)
        return Trend(first.slope / b, first.start, first.period * periods)
    slope = (min if atom.kind == "min" else max)(first.slope, second.slope)
    both, gain = _both(first, second, slope), first.slope - second.slope
    if gain == 0 or both.start + both.period > _MOST_VALUES:
        return both
    lead = int((_in_the_end(a - b, both) * (1 if gain > 0 else -1)).min())
    overtaken = both.period * math.ceil(max(-lead, 0) / (abs(gain) * both.period))
    period = first.period if first.slope == slope else second.period
    return Trend(slope, both.start + overtaken, period)


@lru_cache(1 << 14)
def least(dim: Dim, since: int = 0) -> int | None:
    """Its smallest value, from that of its unknown on. With several unknowns, a lower bound.

    None if it has none, or none is found.
    """
    if len(dims.leaves(dim)) > 1:
        line = _line_below(dim)
        return math.ceil(line[""]) if all(c >= 0 for atom, c in line.items() if atom) else None
    if (found := trend(dim)) is None or found.slope < 0:
        return None
    return int(values(dim, np.arange(since, max(since, found.start) + found.period)).min())


def _line_below(dim: Dim) -> defaultdict[str, Fraction]:
    """A coefficient for each atom and for "", of a sum that rounding leaves the length above."""
    line = defaultdict[str, Fraction](Fraction)
    for atoms, coefficient in dims.terms(dim):
        if len(atoms) != 1 or atoms[0].kind != "div" or not isinstance(atoms[0].args[1], int):
            line["*".join(atoms)] += coefficient
            continue
        above, below = atoms[0].args[0], atoms[0].args[1]
        inner = _line_below(coefficient * (above - (below - 1) * (coefficient > 0)))
        for atom, share in inner.items():
            line[atom] += share / below
    return line


def most(dim: Dim, since: int = 0) -> int | None:
    return None if (found := least(-dim, since)) is None else -found


def nonnegative(dim: Dim, since: int = 0) -> bool:
    found = least(dim, since)
    is_exact = found is not None and len(dims.leaves(dim)) < 2
    return (found is not None and found >= 0) or (not is_exact and dims.nonnegative(dim))


def constant(dim: Dim, since: int = 0) -> Dim:
    """The same length, as a number if it never changes."""
    low = least(dim, since)
    return dim if low is None or low != most(dim, since) else low


def reaches(dim: Dim, value: int) -> int | None:
    """The first value of its unknown from which on it is at least `value`."""
    if (found := trend(dim)) is None or found.slope <= 0:
        return None
    lacking = value - int(_in_the_end(dim, found).min())
    end = found.start + found.period * (1 + max(math.ceil(lacking / found.slope / found.period), 0))
    if end > _MOST_VALUES:
        return None
    short = np.flatnonzero(values(dim, np.arange(end)) < value)
    return int(short[-1]) + 1 if len(short) else 0


def floor_divide(a: Dim, b: Dim) -> Dim:
    """Rounds down also where a is negative, and gives equal quotients one form.

    div(div(n, 4) - 5, 3)  ->  div(n + 4, 12) - 2
    """
    if isinstance(a, int) or not isinstance(b, int) or b < 1:
        return dims.floor_divide(a, b)
    parts = [(dims.product(map(dims.of, atoms)), *divmod(c, b)) for atoms, c in dims.terms(a)]
    whole = dims.total(product * quotient for product, quotient, _ in parts)
    rest = [(product, c) for product, _, c in parts if c and product != 1]
    if not rest:
        return whole
    common = math.gcd(b, *(c for _, c in rest))
    number = sum(c for product, _, c in parts if product == 1) // common
    above, below = dims.total(product * (c // common) for product, c in rest), b // common
    if (inner := dims.as_atom(above)) and inner.kind == "div" and isinstance(inner.args[1], int):
        return whole + floor_divide(inner.args[0] + number * inner.args[1], inner.args[1] * below)
    return whole + dims.floor_divide(above + number, below)


def normalised(dim: Dim) -> Dim:
    """With each quotient in the form that `floor_divide` gives it."""
    atoms = {atom for monomial, _ in dims.terms(dim) for atom in monomial if atom.kind == "div"}
    return dims.substitute(dim, {a: floor_divide(*map(normalised, a.args)) for a in atoms})


def largest(dim: Dim, atom: Atom, bound: Dim) -> Dim | None:
    """The largest value of `atom` at which a length that rises with it is at most `bound`."""
    rising = [(atoms, c) for atoms, c in dims.terms(dim) if atom in leaves_of(atoms)]
    if len(rising) != 1 or len(rising[0][0]) != 1 or rising[0][1] < 0:
        return None
    ((inner,), coefficient) = rising[0]
    bound = floor_divide(bound - dim + coefficient * dims.of(inner), coefficient)
    if not inner.args:
        return bound
    if inner.kind != "div" or not isinstance(divisor := inner.args[1], int):
        return None
    return largest(inner.args[0], atom, (bound + 1) * divisor - 1)


def leaves_of(atoms: tuple[Atom, ...]) -> tuple[Atom, ...]:
    return dims.leaves(dims.product(map(dims.of, atoms)))
