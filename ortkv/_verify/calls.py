"""The ways in which a bundle is called, each giving what the original would for the same feeds.

They use prime, query and step only: `Session.run` may answer from the uncached graph.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ortkv._runtime.parts import keyed_parts
from ortkv._runtime.results import along
from ortkv._runtime.session import ExactSession, passes_of
from ortkv_format import pairs
from ortkv_format.manifest import Manifest
from ortkv_format.pairs import Feeds
from ortkv_format.shapes import evaluate

Outputs = dict[str, Any]

_MOST_CHUNKS = 16


class Calls:
    """`session` returns outputs part by part, and `manifest` says how the parts join."""

    def __init__(self, session: ExactSession, manifest: Manifest, anchors: Feeds) -> None:
        self._session, self._manifest, self._inputs = session, manifest, manifest.inputs
        self._parts = {k: p for output in manifest.outputs for k, p in keyed_parts(output).items()}
        self._cache = session.prime(pairs.sequence_anchors(self._inputs, anchors))

    def query(self, feeds: Feeds, chunk: int | None = None) -> Outputs:
        return self._joined(self._session.query(self._cache, feeds, chunk))

    def query_in_passes(self, feeds: Feeds, rows: int) -> Outputs:
        with passes_of(self._session).in_chunks_of(rows):
            return self.query(feeds)

    def chunk_sizes(self, feeds: Feeds, few: bool) -> list[int]:
        rows = pairs.group_rows(self._inputs, feeds).values()
        return _sizes(max(rows, default=0), few) if self._manifest.chunking.exact else []

    def pass_sizes(self, feeds: Feeds, few: bool) -> list[int]:
        passes = self._manifest.passes
        return _sizes(max(pairs.pass_rows(passes, feeds)), few) if passes else []

    def frees_a_length(self) -> bool:
        return self._manifest.chunking.exact and any(
            isinstance(entry.shape[entry.axis], int)
            for entry in self._inputs
            if entry.group is not None and entry.axis is not None and entry.shape
        )

    def query_blocks(self, first: Feeds, second: Feeds) -> Iterator[Outputs]:
        """Query two blocks of rows and one more row in one call, and divide the results again."""
        rows, feeds = pairs.group_rows(self._inputs, first), dict(first)
        for name, _, axis in pairs.grouped(self._inputs, first):
            extra = first[name][along(axis, 0, 1)]
            feeds[name] = np.concatenate([extra, first[name], second[name]], axis)
        results = self._session.query(self._cache, feeds)
        for block in range(2):
            sliced = dict(results)
            for key, part in self._parts.items():
                if part.group is not None and part.axis is not None:
                    count = rows[part.group]
                    span = results[key].shape[part.axis] // (2 * count + 1)
                    start = span * (1 + block * count)
                    sliced[key] = results[key][along(part.axis, start, start + span * count)]
            yield self._joined(sliced)

    def steps(self, feeds: Feeds, ends: list[int]) -> Outputs:
        """Feed a sequence in steps that stop at `ends`, and join them as each layout states.

        An output whose layout is not stated is left out, unless there is only one step.
        """
        cache, symbols = self._cache.fork(), pairs.symbols_of(self._inputs, feeds)
        results = []
        for start, end in zip([0, *ends], ends, strict=False):
            if cache.length > (self._manifest.window or end):  # So few rows would never be dropped.
                cache.state = cache.state.store.device.in_turn(cache.state.trimmed)()
            given = pairs.step_feeds(self._inputs, feeds, start, end)
            results.append(self._session.step(cache, given))
        whole, unstated = dict(results[-1]), set()
        results += [self._session.flush(cache)] if self._manifest.stream else []
        for output in self._manifest.outputs:
            if (layout := output.layout) is None or len(results) == 1:
                continue
            if layout.axis is None:
                unstated.add(output.name)
                continue
            # The last part has the new rows. Any before it are a prefix, the same in every step.
            *_, key = keyed_parts(output)
            if (periods := evaluate(layout.periods, symbols)) is None:  # A run has an entry a row.
                periods = results[0][key].shape[layout.axis] // ends[0]
            whole[key] = join_rows([result[key] for result in results], layout.axis, periods)
        return {name: value for name, value in self._joined(whole).items() if name not in unstated}

    def _joined(self, results: Outputs) -> Outputs:
        outputs, primed = {}, self._cache.parts
        for output in self._manifest.outputs:
            parts = keyed_parts(output).items()
            values = [primed[p.name] if p.graph == "prime" else results[key] for key, p in parts]
            outputs[output.name] = np.concatenate(values, output.axis) if values[1:] else values[0]
        return outputs


def _sizes(rows: int, few: bool) -> list[int]:
    sizes = dict.fromkeys((rows // 3 + 1, 1) if few else (rows // 3 + 1, 1, rows - 1))
    return [n for n in sizes if 0 < n < rows <= n * _MOST_CHUNKS]


def join_rows(steps: list[np.ndarray], axis: int, periods: int) -> np.ndarray:
    """Each step's `axis` is `periods` equal runs, and each run continues that of the last step."""
    runs = zip(*(np.split(step, periods or 1, axis) for step in steps), strict=True)
    return np.concatenate([piece for run in runs for piece in run], axis)
