"""Sample queries, divided for fitting, and what the full cache answers to them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortkv._runtime.feeds import Feeds
from ortkv._runtime.ort.dlpack import on_host
from ortkv_format.manifest import Attention, Manifest
from ortkv_format.pairs import group_rows, grouped, is_sequence

_MOST_JUDGED_ROWS, _JUDGED_SHARE = 256, 8


@dataclass(frozen=True)
class Examples:
    """One attention's queries and its exact results, float32 [B, H, readers, rows, width].

    The readers of a key head are its group of query heads, in every batch entry that shares it.
    """

    queries: np.ndarray
    results: np.ndarray
    callers: tuple[int, int]
    """The batch and the heads of the queries, as the graph made them."""

    def __len__(self) -> int:
        return self.queries.shape[3]

    def __getitem__(self, rows: slice | np.ndarray) -> "Examples":
        return Examples(self.queries[:, :, :, rows], self.results[:, :, :, rows], self.callers)


@dataclass(eq=False)
class Sample:
    """Queries that remember what the full cache made of them, which is most of a fit's cost.

    sample = Sample(queries)
    caches = [session.compress(cache, Compression(keep), sample=sample) for keep in (0.1, 0.2)]
    """

    feeds: Feeds
    source: object = None
    """The state that the fields below were computed from."""
    seen: dict[str, Any] = field(default_factory=dict)
    examples: dict[Attention, Examples] = field(default_factory=dict)
    expected: dict[str, Any] = field(default_factory=dict)

    def use_with(self, state: object) -> None:
        if state is not self.source:
            self.source, self.seen, self.examples, self.expected = state, {}, {}, {}


def divide(
    manifest: Manifest, arrays: dict[str, Any], most: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Up to `most` random rows of each group to fit, and a few others to judge the fit on.

    Rows that affect each other cannot be divided, so all of them serve for both.
    """
    if not is_divisible(manifest):
        return arrays, arrays
    fitted, judged, drawn = dict(arrays), dict(arrays), {}
    for group, count in group_rows(manifest.inputs, arrays).items():
        spare = min(_MOST_JUDGED_ROWS, -(-count // _JUDGED_SHARE))
        rows = np.random.default_rng(group).choice(count, min(count, most + spare), replace=False)
        drawn[group] = rows[spare:], rows[:spare]
    for name, group, axis in grouped(manifest.inputs, arrays):
        array = on_host(arrays[name])
        fitted[name], judged[name] = (array.take(rows, axis) for rows in drawn[group])
    return fitted, judged


def is_divisible(manifest: Manifest) -> bool:
    return manifest.chunking.exact and not is_sequence(manifest.inputs)
