"""Symbolic lengths: integer polynomials in a normal form, so that equal means `==`.

SymPy does the same some hundred times slower, and every tile of every tensor comes through here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import TypeAlias
from weakref import WeakValueDictionary

from ortkv_format.locks import Lock


class Atom(str):
    """A non-negative unknown: its `kind` is an input's `length`, a length `measured` on a computed
    tensor at run time, or `min`, `max`, `div` or `broadcast` of two others.

    It is its own text, because strings are compared and hashed fastest.
    """

    kind: str
    args: tuple[Dim, ...]

    def __new__(cls, text: str, kind: str = "length", args: tuple[Dim, ...] = ()) -> Atom:
        atom = super().__new__(cls, text)
        atom.kind, atom.args = kind, args
        return atom

    @property
    def text(self) -> str:
        return str(self)


_MOST_CASES = 10  # minima, maxima and quotients in a proof, whose time is exponential in them
Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]
_polynomials: WeakValueDictionary[Terms, Poly] = WeakValueDictionary()
_polynomials_lock = Lock()


class Poly:
    """A polynomial that is not constant. Constants are plain `int`. Equal ones are one object."""

    __slots__ = ("__weakref__", "terms")
    terms: Terms

    def __new__(cls, terms: Terms) -> Poly:
        with _polynomials_lock:
            poly = _polynomials.get(terms)
            if poly is None:
                poly = _polynomials[terms] = super().__new__(cls)
                poly.terms = terms
            return poly

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return self if other == 1 else _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in sorted(self.terms, key=lambda term: term[1] < 0):
            scale = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
            text += " - " if coefficient < 0 else " + "
            text += "*".join([*scale, *(atom.text for atom in monomial)])
        return text.removeprefix(" +").lstrip()


Dim: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Dim, ...]


def terms(dim: Dim) -> Terms:
    """The terms, highest first."""
    if isinstance(dim, Poly):
        return dim.terms
    return (((), dim),) if dim else ()


def _from_terms(pairs: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in pairs:
        total[monomial] = total.get(monomial, 0) + coefficient
    kept = sorted((p for p in total.items() if p[1]), key=lambda p: (-len(p[0]), p[0]))
    if not kept:
        return 0
    return Poly(tuple(kept)) if kept[0][0] else kept[0][1]


@lru_cache(1 << 14)
def _add(a: Dim, b: Dim) -> Dim:
    return _from_terms(terms(a) + terms(b))


@lru_cache(1 << 14)
def _multiply(a: Dim, b: Dim) -> Dim:
    return _from_terms((tuple(sorted(m + n)), c * d) for m, c in terms(a) for n, d in terms(b))


@lru_cache(1 << 14)
def of(atom: Atom) -> Poly:
    return Poly((((atom,), 1),))


@lru_cache(1 << 14)
def as_atom(dim: Dim) -> Atom | None:
    match terms(dim):
        case (((atom,), 1),):
            return atom
    return None


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def total(dims: Iterable[Dim]) -> Dim:
    return _from_terms(pair for dim in dims for pair in terms(dim))


def static(dims: Iterable[Dim | None] | None) -> tuple[int, ...] | None:
    """The same lengths, if none is symbolic."""
    if dims is None:
        return None
    given = tuple(dims)
    known = tuple(dim for dim in given if isinstance(dim, int))
    return known if len(known) == len(given) else None


@lru_cache(1 << 14)
def divide(a: Dim, b: Dim) -> Dim | None:
    """The quotient, if b divides a whatever the atoms are."""
    if b == 0:
        return None
    lead, lead_coefficient = terms(b)[0]
    quotient: Dim = 0
    while a != 0:
        monomial, coefficient = terms(a)[0]
        rest = list(monomial)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if coefficient % lead_coefficient:
            return None
        step = _from_terms([(tuple(rest), coefficient // lead_coefficient)])
        quotient, a = quotient + step, a - step * b
    return quotient


def exact(a: Dim, b: Dim) -> Dim:
    """The quotient, where the caller knows that there is one."""
    quotient = divide(a, b)
    if quotient is None:
        raise ArithmeticError(f"{b} does not divide {a}")
    return quotient


def without_common_factor(dim: Dim) -> Dim:
    pairs = terms(dim)
    if not pairs:
        return 0
    dim = exact(dim, math.gcd(*(coefficient for _, coefficient in pairs)))
    for atom in pairs[0][0]:
        if isinstance(quotient := divide(dim, of(atom)), Poly):
            dim = quotient
    return dim


@lru_cache(1 << 14)
def leaves(dim: Dim) -> tuple[Atom, ...]:
    """The named lengths in it, sorted."""
    found: set[Atom] = set()
    for monomial, _ in terms(dim):
        for atom in monomial:
            found.update([leaf for arg in atom.args for leaf in leaves(arg)] or [atom])
    return tuple(sorted(found))


def mentions(dim: Dim, other: Dim) -> bool:
    """Whether two lengths have an unknown in common."""
    return not set(leaves(dim)).isdisjoint(leaves(other))


@lru_cache(1 << 14)
def nonnegative(dim: Dim) -> bool:
    """True if that is proven for all values of the atoms."""
    pairs = terms(dim)
    if all(coefficient > 0 for _, coefficient in pairs):
        return True
    if (
        sum(atom.count("(") for monomial, _ in pairs for atom in monomial if atom.args)
        > _MOST_CASES
    ):
        return False
    for monomial, coefficient in pairs:
        if len(monomial) == 1 and (atom := monomial[0]).kind in ("min", "max"):
            rest = dim - coefficient * of(atom)
            cases = (nonnegative(rest + coefficient * arg) for arg in atom.args)
            # One argument bounds it on one side; on the other side it may be either.
            if any(cases) if (atom.kind == "min") == (coefficient < 0) else all(cases):
                return True
        if len(monomial) == 1 and monomial[0].kind == "div" and coefficient < 0:
            dividend, divisor = monomial[0].args
            rest = dim - coefficient * of(monomial[0])
            if isinstance(divisor, int) and nonnegative(rest * divisor + coefficient * dividend):
                return True
    return False


def _compound(kind: str, *args: Dim) -> Dim:
    return of(Atom(f"{kind}({', '.join(map(repr, args))})", kind, args))


def minimum(a: Dim, b: Dim) -> Dim:
    if nonnegative(b - a) or nonnegative(a - b):
        return a if nonnegative(b - a) else b
    if nonnegative(a) and nonnegative(b):
        return _compound("min", *sorted((a, b), key=repr))
    return a - maximum(a - b, 0)


def maximum(a: Dim, b: Dim) -> Dim:
    if nonnegative(b - a) or nonnegative(a - b):
        return b if nonnegative(b - a) else a
    if nonnegative(a) or nonnegative(b):
        return _compound("max", *sorted((a, b), key=repr))
    return b + maximum(a - b, 0)


def floor_divide(a: Dim, b: Dim) -> Dim:
    """For a >= 0 and b > 0."""
    if b == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    quotient = divide(a, b)
    return _compound("div", a, b) if quotient is None else quotient


def broadcast(a: Dim, b: Dim) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1 or isinstance(b, int):
        return b
    return a if isinstance(a, int) else _compound("broadcast", *sorted((a, b), key=repr))


_COMPOUNDS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "min": minimum,
    "max": maximum,
    "div": floor_divide,
    "broadcast": broadcast,
}


def substitute(dim: Dim, values: Mapping[Atom, Dim]) -> Dim:
    if isinstance(dim, int) or not values:
        return dim
    if (atom := as_atom(dim)) and not atom.args:
        return values.get(atom, dim)

    def value(atom: Atom) -> Dim:
        if atom in values:
            return values[atom]
        if not atom.args:
            return of(atom)
        return _COMPOUNDS[atom.kind](*(substitute(arg, values) for arg in atom.args))

    return total(coefficient * product(map(value, monomial)) for monomial, coefficient in dim.terms)
