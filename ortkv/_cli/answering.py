"""Answers a job's queries chunk by chunk, into its journal."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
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
from ortkv._runtime.results import along
from ortkv._runtime.session import engine_of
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


def _piece(value: np.ndarray, part: Part, real: dict[int, int]) -> tuple[np.ndarray, int | None]:
    if part.group is None or part.axis is None:
        return value, None
    return value if real[part.group] else value[along(part.axis, 0, 0)], part.axis
