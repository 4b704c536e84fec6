"""Answers a job's queries chunk by chunk, into its journal."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ortkv._api.session import Session
from ortkv._cli import terminal
from ortkv._jobs.files import outputs
from ortkv._jobs.files.arrays import release
from ortkv._jobs.files.journal import Journal
from ortkv._jobs.ray.answers import Cluster
from ortkv._jobs.selection import Selection
from ortkv._runtime.cache import Cache
from ortkv._runtime.chunks import Chunked
from ortkv._runtime.overlap import overlapped
from ortkv._runtime.passes.shelves import DamagedRows, Files
from ortkv._runtime.passes.walk import Walk
from ortkv._runtime.results import along
from ortkv._runtime.session import engine_of, passes_of
from ortkv_format.manifest import Part
from ortkv_format.pairs import group_rows

_MOST_ROWS = 1 << 16


@dataclass(frozen=True)
class Answering:
    """`options` make the sessions of a cluster's workers."""

    queries: dict[str, Any]
    selection: Selection
    journal: Journal
    chunk: int | None
    cluster: Cluster | None
    options: Mapping[str, Any]

    def query_all(self, session: Session, cache: Cache) -> None:
        """Add the rows that the journal lacks."""
        inputs, journal = session.manifest.inputs, self.journal
        if walk := self._walk(session, cache):
            self._run_passes(session, cache, walk)
            return
        total = group_rows(inputs, self.queries)
        longest, first = max([1, *total.values()]), journal.rows
        if first:
            terminal.note(f"Resuming after {first:,} of {longest:,} rows.")
        if first >= longest:
            return
        if session.default_chunk is None or not any(total.values()) or self.selection.has_strings:
            values = session.query(cache, self.queries, self.chunk)
            parts = enumerate(self.selection.queried)
            pieces = {i: (outputs.storable(key, values[key]), None) for i, key in parts}
            with terminal.progress(longest) as show:
                journal.record(longest, pieces)
                show(longest)
            return
        size = self.chunk or min(session.default_chunk, _MOST_ROWS)
        chunked = Chunked(inputs, self.queries, range(first, longest, size))
        if self.cluster:
            answers = self.cluster.answers(session, cache, chunked, self.options)
        else:
            answers = overlapped(
                lambda row: session.query(cache, chunked.feeds(row), size),
                chunked.starts,
                engine_of(session).device.lanes,
            )
        with closing(answers), terminal.progress(longest, first) as show:
            for start, values in zip(chunked.starts, answers, strict=True):
                real = chunked.real(start)
                new = {
                    index: _piece(outputs.storable(key, values[key]), part, real)
                    for index, (key, part) in enumerate(self.selection.queried.items())
                    if part.group is not None or not journal.has(index)
                }
                journal.record(min(start + size, longest), new)
                show(journal.rows)
                for array in self.queries.values():
                    release(array)

    def _walk(self, session: Session, cache: Cache) -> Walk | None:
        """Where a run in passes starts. One that resumes keeps the chunk size that it had."""
        manifest, journal = session.manifest, self.journal
        if not manifest.passes or manifest.chunking.exact or self.selection.has_strings:
            return None
        if journal.place:
            place, values = journal.place
            shelf = Files(journal.folder, place["kept"])
            where = place["sizes"], place["pass"], place["row"]
            return Walk(manifest.passes, self.queries, shelf, *where, values)
        sizes = passes_of(session).sizes(cache.state.store, self.queries, self.chunk)
        if not sizes or journal.rows:
            return None
        sizes = [self.chunk or min(size, _MOST_ROWS) for size in sizes]
        return Walk(manifest.passes, self.queries, Files(journal.folder), sizes)

    def _run_passes(self, session: Session, cache: Cache, walk: Walk) -> None:
        """A map over the chunks for each pass, and the sums as its reduction."""
        first, total = walk.progress()
        results = [walk.passes.results[part.name] for part in self.selection.queried.values()]
        # The journal's parts: first the results, and then the pieces of those that have several.
        parts = [result.names[0] if len(result.names) == 1 else "" for result in results]
        parts += [name for result in results if result.names[1:] for name in result.names]
        if self.journal.place:
            terminal.note(f"Resuming after {first:,} of the {total:,} rows that the passes read.")
        here = partial(passes_of(session).answers, cache.state.store)
        joined = self.cluster and self.cluster.joined(session, cache, self.options)
        with joined or nullcontext(here) as anywhere, terminal.progress(total, first) as show:
            while each := walk.current:
                answers = here if each.group is None else anywhere
                with closing(answers(walk.remaining())) as chunks:
                    self._record_pass(walk, chunks, parts, show)
                self.journal.checkpoint()  # before the rows go that an earlier one needs
                walk.clear_shelf()
        for index, result in enumerate(results):
            if not self.journal.has(index):
                pieces = [self.journal.read(parts.index(name)) for name in result.names]
                whole = np.concatenate(pieces, result.axis)
                self.journal.record(0, {index: (whole, None)}, _place(walk))

    def _record_pass(
        self,
        walk: Walk,
        chunks: Iterable[dict[str, Any]],
        parts: list[str],
        show: Callable[[int], None],
    ) -> None:
        gives = walk.passes.order[walk.number].gives
        given = [(i, name, walk.axis(name)) for i, name in enumerate(parts) if name in gives]
        try:
            for values in chunks:
                walk.absorb(values)
                new = {i: (outputs.storable(name, values[name]), axis) for i, name, axis in given}
                self.journal.record(0, new, _place(walk))
                show(walk.progress()[0])
                for array in self.queries.values():
                    release(array)
        except DamagedRows as error:
            raise self.journal.damaged(error) from error


def _place(walk: Walk) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    assert isinstance(walk.shelf, Files)
    place = {"sizes": walk.sizes, "pass": walk.number, "row": walk.row, "kept": walk.shelf.index}
    return place, walk.values


def _piece(value: np.ndarray, part: Part, real: dict[int, int]) -> tuple[np.ndarray, int | None]:
    if part.group is None or part.axis is None:
        return value, None
    return value if real[part.group] else value[along(part.axis, 0, 0)], part.axis
