"""Finds a job's unusual rows, which a uniform sample would miss.

Rows are sorted into the cells of a grid by their values, and each cell gives one at random. A row
that is alone in its cell is always drawn.
"""

import math

import numpy as np

from ortkv._jobs.files.arrays import release, rows_at

_SLOTS = 1 << 18
_HASH = np.array([1, 1009, 1009**2, 1009**3], np.int32)
_AXES = 3
_USUAL_SPAN = 2 * math.asinh(3)
_ENTRIES_AT_A_TIME = 1 << 16
_ROW_BITS = 36
_NO_ROW = np.iinfo(np.int64).max


class Cells:
    """About `wanted` cells cover the values that are usual in `table`, whose rows come first.

    Further out the cells grow, and rows that are not finite have one of their own.
    """

    def __init__(
        self, table: np.ndarray, usual: np.ndarray, wanted: int, rng: np.random.Generator
    ) -> None:
        self._table = table
        pilot = _numbers(rows_at(table, usual))
        pilot = np.where(np.isfinite(pilot), pilot, 0).astype(np.float64)
        self._centre = np.median(pilot, axis=1, keepdims=True)
        spread = np.abs(pilot - self._centre).mean(axis=1, keepdims=True)
        self._centre = self._centre.astype(np.float32)
        self._spread = np.where(spread > 0, 1.25 * spread, 1).astype(np.float32)
        width = len(pilot)
        self._directions = rng.standard_normal((_AXES, width), np.float32) / width**0.5
        self._fineness = wanted ** (1 / min(width, _AXES + 1)) / _USUAL_SPAN
        self._counts, drawn = self._count(width, rng)
        # Values of many magnitudes fill more cells than can be afforded.
        self._share = min(1, 4 * wanted / len(drawn))
        self.rows = drawn[rng.random(len(drawn)) < self._share]
        """One from each cell."""

    def chances(self, rows: np.ndarray) -> np.ndarray:
        """The probability that each of these rows had of being among `self.rows`."""
        return self._share / np.maximum(self._counts[self._of(rows_at(self._table, rows))], 1)

    def _count(self, width: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        counts, first = np.zeros(_SLOTS, np.int64), np.full(_SLOTS, _NO_ROW)
        step = max(_ENTRIES_AT_A_TIME // width, 1)
        for start in range(0, len(self._table), step):
            cells = self._of(self._table[start : start + step])
            tickets = rng.integers(1 << (62 - _ROW_BITS), size=len(cells)) << _ROW_BITS
            np.minimum.at(first, cells, tickets + np.arange(start, start + len(cells)))
            np.add.at(counts, cells, 1)
            release(self._table)
        return counts, first[counts > 0] % (1 << _ROW_BITS)

    def _of(self, rows: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            places = (_numbers(rows) - self._centre) / self._spread
            if len(places) > _AXES:
                places = np.vstack([self._directions @ places, np.abs(places).max(0)])
            steps = np.rint(np.arcsinh(places) * self._fineness)
            cells = (steps.astype(np.int32) * _HASH[: len(steps), None]).sum(0) & (_SLOTS - 1)
            return np.where(np.isfinite(steps.sum(0)), cells, _SLOTS // 2)


def _numbers(rows: np.ndarray) -> np.ndarray:
    """`[width, rows]`: NumPy is slow along a short last axis."""
    with np.errstate(over="ignore"):
        return rows.reshape(len(rows), -1).T.astype(np.float32, order="C")
