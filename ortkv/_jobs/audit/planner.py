"""Chooses the cache's size and the precisions by what pays for a job of this length."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from time import perf_counter
from timeit import timeit
from typing import Any

import numpy as np

from ortkv._compression.sample import Sample
from ortkv._compression.settings import Compression
from ortkv._errors import Error
from ortkv._jobs.audit.estimate import Reference, worst_bound
from ortkv._jobs.audit.plan import Plan, Sessions
from ortkv._jobs.audit.sampling import MOST_ROWS, Sampler
from ortkv._loss import relative_error
from ortkv._precision import Choice, choose
from ortkv._runtime.cache import Cache
from ortkv._runtime.ort.arrays import shape_of
from ortkv_format.pairs import Feeds

_SHORTEST_SECONDS = 1.5
# Shares of the exact job's time: the most for planning, the most that a size which is worth trying
# may take, and the most that a plan may take.
_PLANNING, _WORTH_TRYING, _WORTH_IT = 0.2, 0.7, 0.9
_AIM = 0.85  # of `max_error`, since the audit draws other rows
_TIMED_ROWS, _FEWEST_TIMED_ROWS, _NOISY_SECONDS = 512, 128, 0.03
_FEWEST_FITTED_ROWS, _FITTED_SHARE = 1024, 1 / 200
_FEWEST_KEYS, _FIRST_KEYS, _FIRST_KEEP, _MOST_KEEP = 8, 64, 1 / 4, 1 / 2
# A trial of up to so many keys takes about as long as so many exact rows, and more in proportion.
_TRIAL_KEYS, _TRIAL_ROWS = 128, 5000
_MOVING_KEYS = 4  # It then takes this many times as long, and halves the size that an error needs.
_ERROR_POWER = 1.25  # The error falls about as this power of the cache's size, or faster.
_LEAST_STEP, _MOST_STEP = 1.25, 4.0
_SEARCH_SHARE, _LEAST_SEARCH_SECONDS = 0.1, 0.5  # Integers save up to about a third of a job.


@dataclass(frozen=True)
class Trial:
    keep: float | None
    cache: Cache
    bound: float
    seconds: float
    """For the whole job."""
    precisions: Choice | None = None


class Planner:
    """The job has `workers` times the speed of this process, which plans it alone."""

    def __init__(
        self, sessions: Sessions, cache: Cache, sampler: Sampler, max_error: float, workers: float
    ) -> None:
        self._sessions, self._session, self._cache = sessions, sessions.exact, cache
        self._sampler, self._aim, self._workers = sampler, _AIM * max_error, workers
        self._rows = sum(sampler.totals.values())
        share = round(_FITTED_SHARE * self._rows / len(sampler.totals))
        self._fitted_rows = min(max(share, _FEWEST_FITTED_ROWS), MOST_ROWS)
        tensors, pairs = cache.state.tensors(), self._session.manifest.attention
        self._keys = max((shape_of(tensors[pair.keys])[2] for pair in pairs), default=0)

    def plan(
        self, reference: Callable[[], Reference], checked_rows: int, failed: Plan | None = None
    ) -> tuple[Plan, Cache]:
        """The fastest plan found whose bound on the `reference` rows is within the error.

        `checked_rows` of each group will be answered exactly, for that and for the audit. After a
        plan that `failed` its audit, the cache is at least twice as large.
        """
        start = perf_counter()
        needed = sum(
            min(n, self._fitted_rows + checked_rows) for n in self._sampler.totals.values()
        )
        if (
            needed * self._workers >= _PLANNING * self._rows
            or self._exact_seconds < _SHORTEST_SECONDS
        ):
            return Plan(why_exact="the job is too short for planning to pay"), self._cache
        deadline, checked = start + _PLANNING * self._exact_seconds, reference()
        least = 2 * (failed.keep or 1) if failed else 0
        best = self._smallest(checked, least, deadline)
        best = best or Trial(None, self._cache, 0, self._exact_seconds)
        if best.keep or not failed or failed.keep:
            best = self._in_integers(best, checked, deadline)
        if best.seconds > _WORTH_IT * self._exact_seconds:
            return Plan(
                why_exact="nothing that was tried is both faster and within it"
            ), self._cache
        return Plan(best.keep, best.precisions or {}), best.cache

    def _smallest(self, checked: Reference, least: float, deadline: float) -> Trial | None:
        """Tries sizes while the time that another could save is more than a trial takes."""
        if not self._keys:
            return None
        least, most, best = max(least, _FEWEST_KEYS / self._keys), _MOST_KEEP, None
        # At first, a size whose attention over the whole job costs as much as two trials.
        keep = max(2 * _TRIAL_ROWS * self._workers / self._rows, _FIRST_KEYS / self._keys)
        keep = max(min(keep, _FIRST_KEEP), least)
        while least <= keep <= most:
            start = perf_counter()
            if (trial := self._try(float(f"{keep:.3g}"), checked)) is None:
                break
            cost = perf_counter() - start
            if trial.bound <= self._aim:
                best, most = trial, keep / _LEAST_STEP
            else:
                least = keep * _LEAST_STEP
            slope = (self._exact_seconds - trial.seconds) / (1 - keep)
            step = (trial.bound / (0.9 * self._aim)) ** (1 / _ERROR_POWER)
            step = min(max(step, 1 / _MOST_STEP), _MOST_STEP)
            after = min(max(keep * step, least), most)
            cost *= self._trial_rows(after) / self._trial_rows(keep)
            to_beat = best.seconds if best else _WORTH_TRYING * self._exact_seconds
            if trial.seconds + slope * (after - keep) + cost > to_beat:
                break
            if perf_counter() + cost > deadline:
                break
            keep = after
        return best

    def _try(self, keep: float, checked: Reference) -> Trial | None:
        setting = Compression(keep, fit_steps=None if self._moves_keys(keep) else 0)
        try:
            cache = self._session.compress(self._cache, setting, sample=self._fitted)
            answers = self._session.query(cache, checked.sample.feeds)
            bound = worst_bound(checked.estimates(answers))
            return Trial(keep, cache, bound, self._time(cache)[0])
        except Error:  # Such as keys that are not finite, or a guard that a lossy cache breaks.
            return None

    def _trial_rows(self, keep: float, moves_keys: bool | None = None) -> float:
        moves_keys = self._moves_keys(keep) if moves_keys is None else moves_keys
        return _TRIAL_ROWS * max(1, keep * self._keys / _TRIAL_KEYS) * _MOVING_KEYS**moves_keys

    def _moves_keys(self, keep: float) -> bool:
        return keep / 2 * self._rows / self._workers > self._trial_rows(keep, moves_keys=True)

    def _in_integers(self, trial: Trial, checked: Reference, deadline: float) -> Trial:
        """The same cache with the precisions that the rest of the error allows, if they gain."""
        seconds = min(_SEARCH_SHARE * trial.seconds, deadline - perf_counter())
        if seconds < _LEAST_SEARCH_SECONDS:
            return trial
        feeds, answers = self._timed, self._exact_timing[1]
        expected = {
            k: answers[k] for parts in checked.outputs.values() for k in parts if k in answers
        }
        found = self._session.query(trial.cache, feeds)
        # `choose` sees a bare error. What rounding adds to its square is added to the bound's.
        seen = max((relative_error(found[k], value) for k, value in expected.items()), default=0)
        allowed = math.sqrt(seen**2 + (self._aim**2 - trial.bound**2) / 2)
        try:
            precisions = choose(self._session, trial.cache, feeds, expected, allowed, seconds)
            if not precisions:
                return trial
            sides = (self._session, trial.cache), self._sessions.converted(precisions, trial.cache)
            calls = [
                partial(session.query, cache, checked.sample.feeds) for session, cache in sides
            ]
            bound = worst_bound(checked.estimates(calls[1]()))
        except Error:
            return trial
        if bound > self._aim or (gain := _speed_up(*calls)) <= 1:
            return trial
        return replace(trial, bound=bound, seconds=trial.seconds / gain, precisions=precisions)

    def _time(self, cache: Cache) -> tuple[float, dict[str, Any]]:
        """The whole job's seconds, from a few rows. Their answers come too."""
        times: list[float] = []
        while not times or (sum(times) < _NOISY_SECONDS and len(times) < 3):
            start = perf_counter()
            answers = self._session.query(cache, self._timed)
            times.append(perf_counter() - start)
        return min(times) * self._rows / self._timed_rows / self._workers, answers

    @property
    def _exact_seconds(self) -> float:
        return self._exact_timing[0]

    @cached_property
    def _exact_timing(self) -> tuple[float, dict[str, Any]]:
        self._session.query(self._cache, self._sampler.uniform(1).feeds)  # Loads the graph.
        return self._time(self._cache)

    @cached_property
    def _timed(self) -> Feeds:
        """Groups differ in cost, so each has about its share of these rows."""
        shares = {g: _TIMED_ROWS * n // self._rows for g, n in self._sampler.totals.items()}
        sample = self._sampler.uniform({g: max(n, _FEWEST_TIMED_ROWS) for g, n in shares.items()})
        self._timed_rows = len(sample)
        return sample.feeds

    @cached_property
    def _fitted(self) -> Sample:
        return Sample(self._sampler.uniform(self._fitted_rows).feeds)


def _speed_up(usual: Callable[[], Any], other: Callable[[], Any]) -> float:
    """Integers gain less than timings at different moments differ, so the two take turns."""
    best = np.min([[timeit(call, number=1) for call in (usual, other)] for _ in range(2)], axis=0)
    return float(best[0] / best[1])
