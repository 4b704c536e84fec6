"""One session in which any operator can run in any of its precisions, to try choices quickly."""

import json
import tempfile
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ortkv._precision.convert import carried, operators_of, switchable
from ortkv._precision.rows import Rows
from ortkv._precision.search import Choice, Gains
from ortkv._runtime.cache import Cache
from ortkv._runtime.session import ExactSession, engine_of

_ROUNDS = 3
_WORTH_IT = 0.93  # A precision must take at most this share of the time of the one before it.
_NO_SLOWER = 1.05


class Switchboard:
    def __init__(self, session: ExactSession, cache: Cache, precisions: Sequence[str]) -> None:
        self._options = {
            name: [precision for precision in operator.precisions if precision in precisions]
            for name, operator in operators_of(session.bundle).items()
            if not operator.primes
        }
        self._bundle = switchable(session.bundle, self._options)
        self._opener, self._cache = engine_of(session).opener, cache
        self._folder = tempfile.TemporaryDirectory(prefix="ortkv-profile-")
        profiling = {"profile_file_prefix": f"{self._folder.name}/", "enable_profiling": True}
        self._session = ExactSession(self._bundle, _opener=self._opener.overriding(**profiling))
        self._cache = carried(cache, self._session)

    def call(self, rows: Rows, choice: Choice) -> Callable[[], Any]:
        from ortkv_passes import LEVELS

        levels = [
            [None, *precisions].index(choice.get(name))
            for name, precisions in self._options.items()
        ]
        return rows.call(self._session, self._cache, {LEVELS: np.array(levels, np.int64)})

    def gains(self, timed: Sequence[Rows]) -> Gains:
        """The shares of these calls' times that each precision saves, added up. Call it first."""
        with self._folder:
            times = self._profile(timed)
        totals = sum(levels[0] for levels in times.values())
        gains: dict[str, dict[str, float]] = {}
        for name, (exact, *others) in times.items():
            best = np.sum(exact / totals)
            for precision, taken in zip(self._options[name], others, strict=True):
                share = np.sum(taken / totals)
                if share < _WORTH_IT * best and (taken <= _NO_SLOWER * exact).all():
                    gains.setdefault(name, {})[precision] = np.sum(exact / totals) - share
                    best = share
        return gains

    def _profile(self, timed: Sequence[Rows]) -> dict[str, np.ndarray]:
        """Each operator's least time, by its level and by the call."""
        from ortkv_passes import level_name

        options, depth = self._options.items(), max(map(len, self._options.values()), default=0)
        choices = [{}, *({n: p[i] for n, p in options if p[i:]} for i in range(depth))]
        calls = [(k, self.call(rows, choice)) for k, rows in enumerate(timed) for choice in choices]
        starts = []
        for _, call in calls * _ROUNDS:
            starts.append(time.time_ns())
            call()
        graph = engine_of(self._session).graph(self._cache.state.store.graph).session
        origin = graph.get_profiling_start_time_ns()
        runs: dict[tuple[str, int], dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for event in json.loads(Path(graph.end_profiling()).read_bytes()):
            run = bisect_left(starts, origin + 1000 * (event["ts"] + event["dur"] / 2)) - 1
            if event["name"].endswith("_kernel_time") and run >= 0:
                label = "".join(event["name"].partition(":")[:2])
                runs[label, calls[run % len(calls)][0]][run] += event["dur"] + 1
        return {
            name: np.array(
                [
                    [min(runs[level_name(i, n), k].values(), default=1) for k in range(len(timed))]
                    for n in range(len(precisions) + 1)
                ]
            )
            for i, (name, precisions) in enumerate(options)
        }
