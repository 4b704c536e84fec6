"""Plans a job, runs it and audits it, and does that again more exactly until it is within E."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from ortkv._api.session import Session
from ortkv._errors import Error, GuardError, RunError
from ortkv._jobs.audit.estimate import UNSEEN_ROWS, Estimate, Reference, by_row, worst_bound
from ortkv._jobs.audit.plan import Plan, Sessions
from ortkv._jobs.audit.planner import Planner
from ortkv._jobs.audit.sampling import MOST_ROWS, Sample, Sampler
from ortkv._jobs.files.journal import Journal
from ortkv._jobs.files.note import Note
from ortkv._jobs.selection import Selection
from ortkv._runtime.cache import Cache
from ortkv_format.manifest import Manifest
from ortkv_format.pairs import is_sequence

_LOSSY_ATTEMPTS = 2
_PLANNING_ROWS, _FEWEST_AUDITED_ROWS, _AUDITED_SHARE = 512, 1024, 1 / 400
_SECOND_LOOK = 4
Answer = Callable[[Session, Cache], None]
"""Adds the rest of the job's rows to the journal."""


def why_exact(manifest: Manifest, selection: Selection, rows: int, max_error: float) -> str | None:
    """Why no sample could show that this job is within `max_error`."""
    chosen = [output for output in manifest.outputs if output.name in selection.outputs]
    reasons = {
        "no error is allowed": max_error == 0,
        "a growing sequence is one step, with no rows to sample": is_sequence(manifest.inputs),
        "its rows affect each other, so none can be checked alone": not manifest.chunking.exact,
        "there are no rows to sample": not rows,
        "no output depends on the queries": not selection.queried,
        "an output is random": any(output.random for output in chosen),
        "an output is text": selection.has_strings,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class Attempts:
    """`cache` is exact. `tell` gets a line for the user at each turn of events."""

    def __init__(
        self,
        sessions: Sessions,
        cache: Cache,
        sampler: Sampler,
        selection: Selection,
        max_error: float,
        workers: float,
        tell: Callable[[str], None],
    ) -> None:
        self._sessions, self._cache, self._sampler = sessions, cache, sampler
        self._selection, self._max_error, self._tell = selection, max_error, tell
        self._planner = Planner(sessions, cache, sampler, max_error, workers)
        # With no wrong row among them, the bound of an integer output is then half of the error.
        enough = 2 * UNSEEN_ROWS / max_error if selection.has_integers else 0
        audited = max(_FEWEST_AUDITED_ROWS, _AUDITED_SHARE * max(sampler.totals.values()))
        self._planning_rows, self._audited_rows = (
            math.ceil(min(max(rows, enough), MOST_ROWS)) for rows in (_PLANNING_ROWS, audited)
        )

    def run(self, journal: Journal, answer: Answer) -> Note | str:
        """Fill the journal through `answer`. Returns the audit, or why the rows are exact."""
        if journal.plan is None:
            self._tell("Planning...")
            self._plan(journal)
        while (plan := Plan(**journal.plan or {})).why_exact is None:
            session, cache = self._sessions.converted(plan.precisions, self._load(journal, plan))
            note = Note(cache.compression, session.manifest.precision, self._max_error)
            self._tell(f"Running with {note.setting}.")
            try:
                answer(session, cache)
            except (GuardError, RunError):  # If the queries are to blame, it will come again.
                self._begin(journal, Plan(why_exact="the lossy run failed or broke a guard"), plan)
                continue
            self._tell("Auditing...")
            reference, estimates = self._audit(journal, plan)
            if worst_bound(estimates) <= self._max_error:
                return replace(
                    note,
                    errors={name: estimate.error for name, estimate in estimates.items()},
                    bounds={name: estimate.bound for name, estimate in estimates.items()},
                    measured_on=f"{len(reference.sample):,} of its {self._rows:,} rows",
                )
            name, (error, bound) = max(estimates.items(), key=lambda item: item[1].bound)
            self._tell(
                f"The audit found an error of {error:.2g} in {name!r}, which may be as much as "
                f"{bound:.2g}. Doing the job again, more exactly."
            )
            if plan.attempt < _LOSSY_ATTEMPTS:  # Plan on the rows that showed the error.
                self._plan(journal, reference, plan)
            else:
                self._begin(journal, Plan(why_exact="the lossy runs failed their audits"), plan)
        answer(self._sessions.exact, self._cache)
        return plan.why_exact

    @property
    def _rows(self) -> int:
        return sum(self._sampler.totals.values())

    def _plan(
        self, journal: Journal, known: Reference | None = None, failed: Plan | None = None
    ) -> None:
        def reference() -> Reference:
            return known or self._reference(self._sampler.searching(self._planning_rows))

        rows = self._planning_rows + self._audited_rows
        plan, cache = self._planner.plan(reference, rows, failed)
        if plan.keep:
            cache.save(_cache_file(journal, failed.attempt + 1 if failed else 1))
        self._begin(journal, plan, failed)

    def _begin(self, journal: Journal, plan: Plan, failed: Plan | None) -> None:
        attempt = failed.attempt + 1 if failed else 1
        journal.begin(asdict(replace(plan, attempt=attempt, dealt=self._sampler.dealt)))

    def _load(self, journal: Journal, plan: Plan) -> Cache:
        if not plan.keep:
            return self._cache
        try:
            return self._sessions.exact.load_cache(_cache_file(journal, plan.attempt))
        except Error as error:
            raise journal.damaged("its fitted cache cannot be read") from error

    def _audit(self, journal: Journal, plan: Plan) -> tuple[Reference, dict[str, Estimate]]:
        """Where only the margin is too much, more rows cost less than another attempt."""
        queried, totals = self._selection.queried, self._sampler.totals
        written = {key: journal.read(index) for index, key in enumerate(queried)}
        tables = ((part.group, by_row(written[key], part, totals)) for key, part in queried.items())
        results = [(group or 0, table) for group, table in tables if table is not None]
        self._sampler.dealt = plan.dealt
        sample = self._sampler.searching(self._audited_rows, results)
        estimates = (reference := self._reference(sample)).audited(written, totals)
        if all(e.error <= self._max_error for e in estimates.values()) and (
            worst_bound(estimates) > self._max_error
        ):
            more = self._sampler.searching(_SECOND_LOOK * self._audited_rows, results)
            sample = self._sampler.joined(sample, more)
            estimates = (reference := self._reference(sample)).audited(written, totals)
        return reference, estimates

    def _reference(self, sample: Sample) -> Reference:
        answers = self._sessions.exact.query(self._cache, sample.feeds)
        return Reference(sample, answers, self._selection.outputs, self._cache.parts)


def _cache_file(journal: Journal, attempt: int) -> Path:
    return journal.folder / f"{attempt}.cache"
