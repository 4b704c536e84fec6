"""Feeds a job's inputs to a stream step by step, into its journal."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ortkv._api.session import Session
from ortkv._cli import terminal
from ortkv._errors import Error, GuardError, RunError
from ortkv._jobs.files import outputs, wav
from ortkv._jobs.files.arrays import BLOCK_BYTES, release
from ortkv._jobs.files.journal import Journal
from ortkv._jobs.pacing import Pacing
from ortkv._jobs.selection import Selection
from ortkv._runtime.cache import Cache
from ortkv_format.manifest import Manifest, Stream
from ortkv_format.pairs import symbols_of
from ortkv_format.shapes import evaluate

_MOST_STEPS_HELD = 4096


@dataclass(frozen=True)
class Stepping:
    """`session.manifest` has an output for each of `selection.queried`."""

    session: Session
    cache: Cache
    queries: dict[str, Any]
    selection: Selection
    sound: wav.Format | None

    def rehearse(self) -> None:
        """Notice now what would fail at the end: the length, or an output that is not sound."""
        stream, pacing = self._stream, Pacing(self._manifest, self.queries)
        first = self.session.query(self.cache, pacing.feeds(0, 1))
        trial = stream.trial or pacing.rows
        spare = min((pacing.rows[name] - n) // stream.period[name] for name, n in trial.items())
        if stream.ends and spare * stream.period[pacing.first] > pacing.total // 2:
            short = {name: n - spare * stream.period[name] for name, n in pacing.rows.items()}
            self.session.step(fork := self.cache.fork(), pacing.head(short))
            try:
                self.session.flush(fork)
            except (GuardError, RunError):
                lengths = " and ".join(f"{n:,} rows of {x!r}" for x, n in pacing.rows.items())
                terminal.warn(
                    f"The model seems not to take {lengths}, and would then fail at the end. "
                    f"Lengths that it takes are {trial}, plus any multiple of {stream.period}."
                )
        for key, (axis, runs) in self._axes().items():
            if self.sound and key in self.selection.queried:
                wav.check_sound(key, outputs.storable(key, first[key]), axis)
                if runs > 1:
                    raise Error(f"The output {key!r} folds {runs} signals into one. Write .npy.")

    def step_all(self, journal: Journal, chunk: int | None) -> None:
        """Add the rows that the journal lacks. Those of the flush go with the last step's."""
        session, stream, pacing = self.session, self._stream, Pacing(self._manifest, self.queries)
        total, size = pacing.total, chunk or stream.period[pacing.first] * stream.most_periods
        cache = self._resumed(journal, total) if journal.rows else self.cache.fork()
        held: list[dict[str, Any]] = []
        nbytes = 0
        with terminal.progress(total, journal.rows) as show:
            for start in range(journal.rows, total, size):
                end = min(start + size, total)
                feeds = pacing.feeds(start, end)
                held.append(session.step(cache, feeds))
                nbytes += sum(
                    getattr(x, "nbytes", 0) for x in (*feeds.values(), *held[-1].values())
                )
                if end == total:
                    held.append(session.flush(cache))
                elif not journal.is_due and nbytes < BLOCK_BYTES and len(held) < _MOST_STEPS_HELD:
                    continue
                journal.record(end, self._pieces(held), cache=cache.fork())
                held, nbytes = [], 0
                show(end)
                for array in self.queries.values():
                    release(array)

    def results(self, journal: Journal) -> list[outputs.Result]:
        queried, axes = {}, self._axes()
        for index, key in enumerate(self.selection.queried):
            runs, axis = journal.read_in_order(index), axes[key][0]
            shape, rows = runs.shape, runs.shape[axis] * runs.shape[axis + 1]
            queried[key] = runs.reshape(*shape[:axis], rows, *shape[axis + 2 :])
        results = self.selection.results(self.cache.parts, queried)
        return timed(self._manifest, results, self.sound)

    @property
    def _manifest(self) -> Manifest:
        return self.session.manifest

    @property
    def _stream(self) -> Stream:
        assert self._manifest.stream is not None
        return self._manifest.stream

    def _resumed(self, journal: Journal, total: int) -> Cache:
        terminal.note(f"Resuming after {journal.rows:,} of {total:,} rows.")
        try:
            return self.session.load_cache(journal.cache_file)
        except Error as error:
            raise journal.damaged("its stream's state cannot be read") from error

    def _axes(self) -> dict[str, tuple[int, int]]:
        """Each output's axis of time, and how many runs of rows lie on it."""
        known = self.cache.state.store.symbols | symbols_of(self._manifest.inputs, self.queries)
        return {
            output.name: (output.layout.axis or 0, evaluate(output.layout.periods, known) or 1)
            for output in self._manifest.outputs
            if output.layout
        }

    def _pieces(self, steps: list[dict[str, Any]]) -> Mapping[int, tuple[np.ndarray, int]]:
        """The steps' rows joined, with an axis for the runs before that of the rows."""
        pieces, axes = {}, self._axes()
        for index, key in enumerate(self.selection.queried):
            axis, runs = axes[key]
            apart = [
                x.reshape(*x.shape[:axis], runs, x.shape[axis] // runs, *x.shape[axis + 1 :])
                for x in (step[key] for step in steps)
            ]
            pieces[index] = outputs.storable(key, np.concatenate(apart, axis + 1)), axis + 1
        return pieces


def timed(
    manifest: Manifest, results: list[outputs.Result], sound: wav.Format | None
) -> list[outputs.Result]:
    """A stream's results with time as their rows, which tables and WAV files need."""
    axes = {o.name: o.layout.axis for o in manifest.outputs if manifest.stream and o.layout}
    return [replace(r, row_axis=axes.get(r.name, r.row_axis), sound=sound) for r in results]
