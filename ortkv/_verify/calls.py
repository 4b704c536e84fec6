"""The ways in which a bundle is called, each giving what the original would for the same feeds.

They use prime, query and step only: `Session.run` may answer from the uncached graph.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ortkv._runtime.parts import keyed_parts
from ortkv._runtime.results import along
from ortkv._runtime.session import ExactSession
from ortkv_format.manifest import Manifest
from ortkv_format.samples import Feeds

Outputs = dict[str, Any]

_MOST_CHUNKS = 16
_MOST_PERIODS = 256


class Calls:
    """`session` returns outputs part by part, and `manifest` says how the parts join."""

    def __init__(self, session: ExactSession, manifest: Manifest, anchors: Feeds) -> None:
        self._session, self._manifest = session, manifest
        self._inputs = {entry.name: entry for entry in manifest.inputs}
        self._parts = {k: p for output in manifest.outputs for k, p in keyed_parts(output).items()}
        primed = {name: a for name, a in anchors.items() if self._inputs[name].role != "grow"}
        self._cache = session.prime(primed)

    def query(self, feeds: Feeds, chunk: int | None = None) -> Outputs:
        return self._joined(self._session.query(self._cache, feeds, chunk))

    def chunk_sizes(self, feeds: Feeds, few: bool) -> list[int]:
        rows = max(self._rows(feeds).values(), default=0)
        sizes = dict.fromkeys((rows // 3 + 1, 1) if few else (rows // 3 + 1, 1, rows - 1))
        return [
            n for n in sizes if self._manifest.chunking.exact and 0 < n < rows <= n * _MOST_CHUNKS
        ]

    def frees_a_length(self) -> bool:
        return self._manifest.chunking.exact and any(
            isinstance(entry.shape[entry.axis], int)
            for entry in self._inputs.values()
            if entry.group is not None and entry.axis is not None and entry.shape
        )

    def query_blocks(self, first: Feeds, second: Feeds) -> Iterator[Outputs]:
        """Query two blocks of rows and one more row in one call, and divide the results again."""
        rows, feeds = self._rows(first), dict(first)
        for name, array in first.items():
            if (entry := self._inputs[name]).group is not None and entry.axis is not None:
                extra = array[along(entry.axis, 0, 1)]
                feeds[name] = np.concatenate([extra, array, second[name]], entry.axis)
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

    def steps(self, feeds: Feeds, ends: list[int], like: Outputs) -> Outputs:
        """Feed a sequence in steps that stop at `ends`. `like` has the original's shapes."""
        cache = self._cache.fork()
        results = [
            self._joined(self._session.step(cache, step_feeds(self._manifest, feeds, start, end)))
            for start, end in zip([0, *ends], ends, strict=False)
        ]
        return {
            o.name: _join_steps([r[o.name] for r in results], like[o.name], folded=o.axis is None)
            for o in self._manifest.outputs
        }

    def _rows(self, feeds: Feeds) -> dict[int, int]:
        entries = [self._inputs[name] for name in feeds]
        return {e.group: feeds[e.name].shape[e.axis or 0] for e in entries if e.group is not None}

    def _joined(self, results: Outputs) -> Outputs:
        outputs, primed = {}, self._cache.parts
        for output in self._manifest.outputs:
            parts = keyed_parts(output).items()
            values = [primed[p.name] if p.graph == "prime" else results[key] for key, p in parts]
            outputs[output.name] = np.concatenate(values, output.axis) if values[1:] else values[0]
        return outputs


def sequence_length(manifest: Manifest, feeds: Feeds) -> int:
    return next(feeds[e.name].shape[e.axis or 0] for e in manifest.inputs if e.role == "grow")


def step_feeds(manifest: Manifest, feeds: Feeds, start: int, end: int) -> Feeds:
    """The feeds of the step that adds rows `start` to `end` of a whole sequence."""
    total, step = sequence_length(manifest, feeds), {}
    for entry in manifest.inputs:
        if entry.role != "anchor" and entry.name in feeds:
            array = feeds[entry.name]
            for axis, length in enumerate(entry.query_shape or ()):
                if entry.role == "grow" and axis == (entry.axis or 0) % array.ndim:
                    array = array[along(axis, start, end)]
                elif length is None and array.shape[axis] == total:  # A mask's columns.
                    array = array[along(axis, 0, end)]
            step[entry.name] = array
    return step


def _join_steps(values: list[Any], like: Any, folded: bool) -> Any:
    """An output with rows is concatenated. Any other is that of the sequence so far."""
    if all(isinstance(value, np.ndarray) and value.ndim == np.ndim(like) for value in values):
        for axis, length in enumerate(like.shape):
            fits = len({value.shape[:axis] + value.shape[axis + 1 :] for value in values}) == 1
            if fits and sum(value.shape[axis] for value in values) == length:
                return _interleaved(values, like, axis) if folded else np.concatenate(values, axis)
    return values[-1]


def _interleaved(values: list[np.ndarray], like: np.ndarray, axis: int) -> np.ndarray:
    """Rows folded under a batch, as `[B * T, E]`. The manifest does not say under how many."""
    common, options = math.gcd(*(value.shape[axis] for value in values)) if like.size else 0, []
    for periods in (n for n in range(1, min(common, _MOST_PERIODS) + 1) if common % n == 0):
        lead = math.prod(like.shape[:axis]) * periods
        joined = np.concatenate([value.reshape(lead, -1) for value in values], 1)
        options.append(joined.reshape(like.shape))
    if not options or like.dtype.kind not in "biuf":
        return np.concatenate(values, axis)
    return max(options, key=lambda option: np.isclose(option, like, 1e-2, 1e-4).sum())
