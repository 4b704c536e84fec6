"""Chooses a precision for each operator by measuring, and converts a bundle to it."""

from ortkv._precision.convert import carried, convert, outright
from ortkv._precision.halves import fastest_in_halves
from ortkv._precision.integers import choose, fastest_in_integers
from ortkv._precision.rows import divide
from ortkv._precision.search import Choice

__all__ = [
    "Choice",
    "carried",
    "choose",
    "convert",
    "divide",
    "fastest_in_halves",
    "fastest_in_integers",
    "outright",
]
