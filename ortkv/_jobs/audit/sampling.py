"""Random rows of a job's queries, wherever in their files they lie."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ortkv._jobs.audit.cells import Cells
from ortkv._jobs.files.arrays import rows_at
from ortkv_format.manifest import Input
from ortkv_format.pairs import Feeds, group_rows, grouped

MOST_ROWS = 8192
"""Of a group, in a draw. All the draws of a job come to less than 16 times that."""
_ROWS_TO_A_CELL = 8
_PILOT_ROWS = 512


@dataclass(frozen=True)
class Sample:
    feeds: Feeds
    rows: dict[int, np.ndarray]
    """Where they lie in each group, in order."""
    chances: dict[int, np.ndarray]
    """The probability that each had of being drawn."""

    def __len__(self) -> int:
        return sum(map(len, self.rows.values()))


class Sampler:
    """Deals rows from one shuffle of each group, so that every draw has other rows.

    A group that runs out is given whole.
    """

    def __init__(self, inputs: Sequence[Input], queries: Feeds, seed: int) -> None:
        self._queries, self._seed, self._cuts = queries, seed, grouped(inputs, queries)
        self.totals = group_rows(inputs, queries)
        self.dealt = 0
        """How far into the shuffles the draws have come. Setting it repeats them from there."""
        self._shuffles = {
            group: np.random.default_rng([seed, group]).choice(n, min(n, 16 * MOST_ROWS), False)
            for group, n in self.totals.items()
        }

    def uniform(self, count: int | Mapping[int, int]) -> Sample:
        """That many rows of each group, all equally likely."""
        return self._sample(*self._deal(count))

    def searching(self, count: int, results: Sequence[tuple[int, np.ndarray]] = ()) -> Sample:
        """A uniform draw, and with it rows whose inputs or `results` are unusual.

        Each of `results` is a group, and an array whose first axis has that group's rows.
        """
        rows, chances = self._deal(count)
        inputs = [(g, np.moveaxis(self._queries[name], axis, 0)) for name, g, axis in self._cuts]
        rng = np.random.default_rng([self._seed, self.dealt, 1])
        for group in (g for g, total in self.totals.items() if len(rows[g]) < total):
            usual = np.sort(self._shuffles[group][:_PILOT_ROWS])
            grids = [
                Cells(table, usual, count // _ROWS_TO_A_CELL, rng)
                for owner, table in (*inputs, *results)
                if owner == group and table.size and table.dtype.kind in "biuf"
            ]
            rows[group] = np.unique(np.concatenate([rows[group], *(g.rows for g in grids)]))
            missed = np.full(len(rows[group]), 1 - chances[group][0])
            for grid in grids:
                missed *= 1 - grid.chances(rows[group])
            chances[group] = 1 - missed
        return self._sample(rows, chances)

    def joined(self, known: Sample, fresh: Sample) -> Sample:
        """Both. The `known` rows count for themselves, and the `fresh` ones for all the rest."""
        rows, chances = {}, {}
        for group, certain in known.rows.items():
            rows[group], first = np.unique([*certain, *fresh.rows[group]], return_index=True)
            rows[group] = rows[group].astype(np.int64)
            chances[group] = np.concatenate([np.ones(len(certain)), fresh.chances[group]])[first]
        return self._sample(rows, chances)

    def _deal(
        self, count: int | Mapping[int, int]
    ) -> tuple[dict[int, np.ndarray], dict[int, np.ndarray]]:
        counts = count if isinstance(count, Mapping) else dict.fromkeys(self.totals, count)
        rows, chances = {}, {}
        for group, shuffle in self._shuffles.items():
            end = self.dealt + counts[group]
            rows[group] = np.sort(shuffle if end > len(shuffle) else shuffle[self.dealt : end])
            chances[group] = np.full(len(rows[group]), len(rows[group]) / (self.totals[group] or 1))
        self.dealt += max(counts.values())
        return rows, chances

    def _sample(self, rows: dict[int, np.ndarray], chances: dict[int, np.ndarray]) -> Sample:
        cut = {name: rows_at(self._queries[name], rows[g], axis) for name, g, axis in self._cuts}
        return Sample(self._queries | cut, rows, chances)
