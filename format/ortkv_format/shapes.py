"""Arithmetic on a manifest's lengths: a number, a symbol, a product of those, or None."""

import math
from collections.abc import Iterable, Mapping

from .manifest import Length


def factors(length: Length) -> tuple[int | str, ...]:
    """The numbers and symbols whose product is `length`. An unchecked length has none."""
    return length if isinstance(length, tuple) else () if length is None else (length,)


def evaluate(length: Length, symbols: Mapping[str, int]) -> int | None:
    """A length's value, or None if it is unchecked or has an unbound symbol."""
    if length is None:
        return None
    values = [symbols.get(f) if isinstance(f, str) else f for f in factors(length)]
    return None if None in values else math.prod(value or 0 for value in values)


def symbols_in(lengths: Iterable[Length]) -> set[str]:
    return {f for length in lengths for f in factors(length) if isinstance(f, str)}
