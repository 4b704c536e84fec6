"""Axis rules: all that the compiler knows about an operator's rows."""

from . import elementwise, indexing, linear, reductions, sequences, spatial, tabular
from .registry import RULES, Axes, axes_of

__all__ = [
    "RULES",
    "Axes",
    "axes_of",
    "elementwise",
    "indexing",
    "linear",
    "reductions",
    "sequences",
    "spatial",
    "tabular",
]
