"""Which settings are tried, what is measured of each, and which one is recommended."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from timeit import timeit

from ortkv._compression.graph import can_store, grows
from ortkv._compression.policies import BUILT_IN
from ortkv._compression.settings import Compression, TwinKV
from ortkv._errors import Error
from ortkv._loss import relative_error
from ortkv._runtime.cache import Cache
from ortkv._tune.workload import Workload
from ortkv_format.encodings import NARROW_TYPES

_FIRST_KEEP, _OTHER_KEEPS, _FINALISTS = 0.25, (0.75, 0.5, 0.125), 3
_FITTED_KEEPS = (0.25, 0.125, 0.0625, 0.03125)
_ENOUGH_ROUNDS, _SHORTEST_TIMING, _LONGEST_TIMING = 5, 0.3, 3.0
_TIMING_NOISE = 0.03


@dataclass(frozen=True)
class Trial:
    setting: Compression
    error: float
    """Of the worst output."""
    nbytes: int
    compress_seconds: float
    speedup: float
    payback: int | None
    """The calls after which compressing has paid for itself; None if they are no faster."""
    is_larger: bool = False
    """Than the exact cache, as it may be past a window."""


class Search:
    def __init__(self, workload: Workload, report: Callable[[Compression], None]) -> None:
        self._workload, self._report = workload, report
        self._expected = workload.answers(workload.exact)
        self._speedups: dict[tuple[int, str | None], float] = {}
        self.trials: list[Trial] = []
        self.refused: dict[Compression, str] = {}
        self.exact_seconds = math.inf

    def run(self, keeps: Sequence[float], policies: Sequence[str], fit: bool = True) -> list[Trial]:
        """Every method at each of `keeps`. Given none, the best at one size go on to the others.

        With `fit`, the best way of merging is also fitted.
        """
        manifest = self._workload.session.manifest
        merges = (False,) if all(map(grows, manifest.attention)) else (False, True)
        names = policies or [
            name for name, kind in BUILT_IN.items() if self._workload.seen or not kind.needs_queries
        ]
        methods = product(keeps or [_FIRST_KEEP], names, (None, TwinKV()), merges)
        self._try(Compression(*method) for method in dict.fromkeys(methods))
        if not keeps:
            finalists = sorted(self.trials, key=lambda trial: trial.error)[:_FINALISTS]
            self._try(replace(t.setting, keep=keep) for keep in _OTHER_KEEPS for t in finalists)
        merged = [trial for trial in self.trials if trial.setting.merge]
        if fit and merged and self._workload.fitted:
            start = min(merged, key=lambda trial: (trial.setting.keep, trial.error)).setting
            self._try(
                replace(start, keep=k, fit=True) for k in dict.fromkeys(keeps or _FITTED_KEEPS)
            )
        worst_first = sorted(self.trials, key=lambda trial: -trial.error)
        best = {trial.setting.keep: trial.setting for trial in worst_first}
        for dtype in NARROW_TYPES:
            whole = Compression(float16=True).stored_as(dtype)
            if can_store(manifest, whole):
                self._try([*(setting.stored_as(dtype) for setting in best.values()), whole])
        return [self._with_payback(trial) for trial in self.trials]

    def _try(self, settings: Iterable[Compression]) -> None:
        for setting in list(settings):
            self._report(setting)
            try:
                self.trials.append(self._measure(setting))
            except Error as error:
                self.refused[setting] = str(error)

    def _measure(self, setting: Compression) -> Trial:
        workload = self._workload
        sample = workload.seen if setting.needs_queries else None
        sample = workload.fitted if setting.fit else sample
        start = time.perf_counter()
        cache = workload.session.compress(
            workload.exact, replace(setting, fit=bool(setting.fit)), sample=sample
        )
        seconds = time.perf_counter() - start
        if setting.fit and not (cache.compression or {})["fitted"]:
            raise Error("Fitting did no better than merging. More queries may help.")
        answers = workload.answers(cache)
        errors = [relative_error(answers[name], value) for name, value in self._expected.items()]
        # Speed depends on size and type alone. One figure for each keeps noise out of the choice.
        size = cache.nbytes, setting.stored_type
        if size not in self._speedups:
            self._speedups[size] = self._speedup(cache)
        error = max(errors, default=0.0)
        larger = cache.nbytes > self._workload.exact.nbytes
        return Trial(setting, error, cache.nbytes, seconds, self._speedups[size], None, larger)

    def _speedup(self, cache: Cache) -> float:
        """The two caches take turns, so that a busy moment costs both alike."""
        rounds: list[tuple[float, float]] = []
        spent = 0.0
        while spent < (_LONGEST_TIMING if len(rounds) < _ENOUGH_ROUNDS else _SHORTEST_TIMING):
            rounds.append((self._seconds(self._workload.exact), self._seconds(cache)))
            spent += sum(rounds[-1])
        exact, lossy = map(min, zip(*rounds, strict=True))
        self.exact_seconds = min(self.exact_seconds, exact)
        return exact / lossy

    def _seconds(self, cache: Cache) -> float:
        return timeit(lambda: self._workload.session.query(cache, self._workload.call), number=1)

    def _with_payback(self, trial: Trial) -> Trial:
        saved = self.exact_seconds * (1 - 1 / trial.speedup)
        calls = math.ceil(trial.compress_seconds / saved) if saved > 0 else None
        return replace(trial, payback=calls)


def recommend(trials: Iterable[Trial], max_error: float) -> Trial | None:
    """The fastest within the limit. Of equally fast ones, the most accurate in float32."""
    within = [trial for trial in trials if trial.error <= max_error and not trial.is_larger]
    fastest = max((trial.speedup for trial in within), default=0)
    tied = [trial for trial in within if trial.speedup >= fastest * (1 - _TIMING_NOISE)]
    return min(tied, key=lambda trial: (bool(trial.setting.stored_type), trial.error), default=None)
