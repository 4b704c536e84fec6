"""What `ortkv sweep` does: a job for each case, on one set of sessions."""

import math
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from ortkv._api.bundle import Bundle
from ortkv._cli import terminal
from ortkv._cli.job import Job
from ortkv._compression.settings import Compression
from ortkv._errors import Error
from ortkv._jobs.audit.plan import Sessions
from ortkv._jobs.files import outputs, ranges
from ortkv._jobs.files.doubts import not_finite
from ortkv._jobs.files.draws import Draw
from ortkv._jobs.files.feeds import Files, read_feeds
from ortkv._jobs.files.outputs import Result
from ortkv._jobs.selection import Selection
from ortkv._jobs.sweep import forces
from ortkv._jobs.sweep.cases import Case
from ortkv._jobs.sweep.ledger import Ledger, Record, identity, table
from ortkv._version import __version__

_SECONDS_BETWEEN_TABLES = 2


@dataclass(frozen=True)
class Settings:
    """The options that a case's fields and integrals depend on."""

    only: tuple[str, ...]
    anchors: int | None
    setting: Compression | None
    max_error: float | None
    seed: int
    format: str
    pressure: forces.Field | None
    shear: forces.Field | None
    needs_forces: bool = field(repr=False)
    """Otherwise the two fields were guessed from their names, and may lie elsewhere."""


@dataclass(frozen=True)
class Sweep:
    bundle: Bundle
    sessions: Sessions
    arguments: Sequence[str | Draw]
    settings: Settings
    ledger: Ledger
    reference: forces.Reference
    restart: bool
    opening: Mapping[str, Any]
    chunk: int | None
    decimal: str | None

    def run(self, cases: Sequence[Case]) -> dict[str, Record]:
        records, written = {case.name: Record() for case in cases}, -math.inf
        self.ledger.prepare()
        try:
            for number, case in enumerate(cases, 1):
                terminal.note(f"Case {number} of {len(cases)}: {case.name}")
                if time.monotonic() - written >= _SECONDS_BETWEEN_TABLES:
                    self.ledger.write_table(table(records, self.reference))
                    written = time.monotonic()
                records[case.name] = self._try(case, is_first=number == 1)
        finally:
            self.ledger.write_table(table(records, self.reference))
        return records

    def _try(self, case: Case, is_first: bool) -> Record:
        before = self.ledger.load(case.name)
        messages: list[str] = []
        try:
            with _collected(messages):
                files = self._read(case)
                if is_first and (unchecked := ranges.unchecked_units(files, self.bundle.manifest)):
                    terminal.note(unchecked)
                record = self._run(case, files, before)
        except Exception as error:
            terminal.note(f"Failed: {(reason := terminal.describe(error))}")
            if self.ledger.digests(list(before.files)):
                messages.append("Its fields from an earlier sweep are still there.")
            return Record("failed", messages=[reason, *messages])
        own = [mesh for mesh in files.meshes.values() if mesh.path.is_relative_to(case.path)]
        return replace(record, size=max(map(ranges.size, own), default=0), messages=messages)

    def _read(self, case: Case) -> Files:
        manifest = self.bundle.manifest
        files = read_feeds(case.fill(self.arguments), manifest.inputs, decimal=self.decimal)
        for text in ranges.range_warnings(files, manifest):
            warnings.warn(text, stacklevel=1)
        return files

    def _run(self, case: Case, files: Files, before: Record) -> Record:
        ledger, settings = self.ledger, self.settings
        device = self.opening["providers"], self.opening["custom_ops"]
        key = identity(files, (self.bundle.fingerprint, __version__, device, settings))
        is_same = before.key == key and not self.restart
        is_done = before.status == "done" and (before.integrals or not settings.needs_forces)
        if is_same and is_done and ledger.digests([*before.files]) == before.files:
            terminal.note("Done already.")
            return before
        job = _CaseJob(self, case.name, files)
        if not is_same:
            ledger.discard_progress(case.name)
        ledger.save(case.name, Record(key=key, files=before.files))
        job.run(self.chunk, False, self.sessions, **self.opening)
        record = Record("done", key, ledger.digests(job.written), job.integrals)
        record.lossy = f"Lossy: made with {job.note.setting}." if job.note else ""
        ledger.remove({n: found for n, found in before.files.items() if n not in record.files})
        ledger.save(case.name, record)
        return record


class _CaseJob(Job):
    """Writes a file for each set of query rows, and integrates the forces."""

    def __init__(self, sweep: Sweep, name: str, files: Files) -> None:
        self._sweep, self._name, given = sweep, name, sweep.settings
        self.written: list[str] = []
        self.integrals: forces.Integrals = {}
        lossy = given.setting, given.max_error, given.seed
        progress = sweep.ledger.progress(name)
        super().__init__(
            sweep.bundle, files, progress, given.only, None, given.anchors, None, *lossy
        )

    def _select(self, only: Sequence[str]) -> Selection:
        return Selection(self._bundle.manifest, self._files, only, None, has_anchors=True)

    def _write(self, results: list[Result]) -> list[Result]:
        given, by_rows = self._sweep.settings, self._selection.by_rows(results)
        pieces = [piece for found in by_rows.values() for piece in found]
        for piece in pieces:
            if found := next(filter(None, map(not_finite, piece.parts)), None):
                raise Error(f"The output {piece.name!r} has {found}.")
        pressure, shear = (
            one if one and (given.needs_forces or one.on_surface(pieces)) else None
            for one in (given.pressure, given.shear)
        )
        self.integrals = forces.integrate(pieces, pressure, shear)
        for rows, some in by_rows.items():
            label = None if len(by_rows) == 1 else rows or "other"
            path = self._sweep.ledger.field_file(self._name, label, self._suffix(rows, some))
            outputs.write(path, some, self.note)
            self.written.append(path.name)
        return results

    def _suffix(self, rows: str | None, results: list[Result]) -> str:
        chosen, places = self._sweep.settings.format, [result.location for result in results]
        if rows is None or (chosen == "mesh" and None in places):
            return ".npz"
        if chosen == "mesh":
            return (
                ".vtu" if any(place and place.mesh.dimension == 3 for place in places) else ".vtp"
            )
        return f".{chosen}"


@contextmanager
def _collected(messages: list[str]) -> Iterator[None]:
    """Shows the block's warnings, and keeps them for the table."""

    def keep(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in messages:
            messages.append(str(message))
            terminal.warn(str(message))

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = keep
        yield
