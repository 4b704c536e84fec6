"""Each output's error over all of a job's rows, estimated from a sample, with an upper bound."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ortkv._jobs.audit.sampling import Sample
from ortkv._jobs.files.arrays import rows_at
from ortkv._jobs.files.outputs import storable
from ortkv._loss import error_of_sums, error_terms, is_discrete
from ortkv_format.manifest import Part

_DEVIATIONS = 3
UNSEEN_ROWS = 3
"""Integers are right or wrong, so a bound allows for this many wrong rows more than were drawn."""


class Estimate(NamedTuple):
    error: float
    bound: float


@dataclass(frozen=True)
class Reference:
    """A sample's exact answers. `outputs` is `Selection.outputs`, and answers have its keys."""

    sample: Sample
    answers: Mapping[str, Any]
    outputs: Mapping[str, Mapping[str, Part]]
    primed: Mapping[str, Any]

    def estimates(self, answers: Mapping[str, Any]) -> dict[str, Estimate]:
        """From other answers to the sample's queries."""
        return {name: self._estimate(parts, answers) for name, parts in self.outputs.items()}

    def audited(self, written: Mapping[str, Any], totals: Mapping[int, int]) -> dict[str, Estimate]:
        """From the answers to all of the job's queries."""
        answers = dict(written)
        for key, part in (item for parts in self.outputs.values() for item in parts.items()):
            if (table := by_row(written.get(key), part, totals)) is not None:
                rows = rows_at(table, self.sample.rows[part.group or 0])
                answers[key] = np.moveaxis(np.concatenate(rows), 0, part.axis or 0)
        return self.estimates(answers)

    def _estimate(self, parts: Mapping[str, Part], answers: Mapping[str, Any]) -> Estimate:
        """A row stands for 1 / chance rows, as in Horvitz and Thompson's estimator."""
        counts = {group: len(rows) for group, rows in self.sample.rows.items()}
        terms = []
        for key, part in parts.items():
            both = (self.answers[key], answers[key]) if part.graph == "query" else ()
            expected, found = (storable(key, v) for v in both or [self.primed[part.name]] * 2)
            if found.shape != expected.shape:
                return Estimate(np.inf, np.inf)
            errors, sizes = error_terms(found, expected)
            if not is_discrete(expected.dtype):  # A number must not stand in for NaN or infinity.
                errors = np.where(np.isfinite(found) & ~np.isfinite(expected), np.inf, errors)
            tables = [by_row(term, part, counts) for term in (errors, sizes)]
            sums = [table.reshape(len(table), -1).sum(1) for table in tables if table is not None]
            whole = [[errors.sum()], [sizes.sum()], [1]]
            terms.append([*sums, self.sample.chances[part.group or 0]] if sums else whole)
        errors, sizes, chances = np.hstack(terms)
        if not np.isfinite(errors).all():
            return Estimate(np.inf, np.inf)
        (error, error_margin), (size, size_margin) = (_total(x, chances) for x in (errors, sizes))
        if is_discrete(expected.dtype):
            error_margin += UNSEEN_ROWS * (sizes * (1 / chances - 1)).max()
        least_size = max(size - size_margin, sizes.sum())
        return Estimate(
            error_of_sums(error, size, expected.dtype),
            error_of_sums(error + error_margin, least_size, expected.dtype),
        )


def by_row(value: Any, part: Part, counts: Mapping[int, int]) -> np.ndarray | None:
    """A view of a part's value with one entry for each query on its first axis, if it has rows."""
    if part.group is None or part.axis is None or not counts.get(part.group) or not value.size:
        return None
    table = np.moveaxis(value, part.axis, 0)
    return table.reshape(counts[part.group], -1, *table.shape[1:])


def worst_bound(estimates: Mapping[str, Estimate]) -> float:
    return max((estimate.bound for estimate in estimates.values()), default=0.0)


def _total(values: np.ndarray, chances: np.ndarray) -> tuple[float, float]:
    """The sum over all rows, and its margin. A few rows that carry the sum make that wide."""
    scaled = values / chances
    return scaled.sum(), _DEVIATIONS * np.sqrt(np.sum((1 - chances) * np.square(scaled)))
