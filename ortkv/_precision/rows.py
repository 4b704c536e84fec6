"""Divides a sample into rows to choose a precision with, and others to confirm it on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ortkv._errors import Error, GuardError
from ortkv._loss import relative_error
from ortkv._runtime.cache import Cache
from ortkv._runtime.session import ExactSession
from ortkv_format import pairs
from ortkv_format.manifest import Manifest
from ortkv_format.pairs import Feeds, Pair

# The kernels round less on very few rows, which would hide the error that a long chunk has.
_FEWEST_ROWS, _SHORTEST_SEQUENCE = 128, 16
_MOST_CHOOSING, _MOST_CONFIRMING = 256, 2048
_MOST_CHOOSING_STEPS, _MOST_CONFIRMING_STEPS = 128, 512


@dataclass(frozen=True)
class Rows:
    feeds: Feeds
    description: str = ""
    before: Feeds | None = None
    """The step that leads up to them, in a sequence."""
    half: int | None = None
    """Where the inputs cannot be divided: the outputs' even entries count, or their odd ones."""

    def call(self, session: ExactSession, cache: Cache, extra: Feeds) -> Callable[[], Any]:
        """A call that answers them, with these further inputs."""
        if self.before is not None:
            session.step(cache := cache.fork(), self.before | extra, last=True)
        return partial(session.query, cache, self.feeds | extra)

    def errors(self, answer: Callable[[], Any], expected: Mapping[str, Any]) -> np.ndarray:
        """Each output's relative error, in what `answer` gives for these rows."""
        try:
            found, pick = answer(), self._counted
        except GuardError:  # Rounding may break what a guard asks for.
            return np.array([np.inf])
        return np.array([relative_error(pick(found[n]), pick(y)) for n, y in expected.items()])

    def _counted(self, value: Any) -> Any:
        if self.half is None or not isinstance(value, np.ndarray) or value.size < 2:
            return value
        axis = next(axis for axis, length in enumerate(value.shape) if length > 1)
        return value.take(range(self.half, value.shape[axis], 2), axis)


@dataclass(frozen=True)
class Division:
    anchors: Feeds
    choosing: Rows
    confirming: Rows
    timed: tuple[Rows, ...]
    """The kinds of call that must not become slower."""


def divide(manifest: Manifest, sample: Pair) -> Division:
    inputs, (anchors, queries) = manifest.inputs, sample
    if pairs.is_sequence(inputs):
        return _divide_sequence(manifest, sample)
    counts = pairs.group_rows(inputs, queries) if manifest.chunking.exact else {}
    if empty := [name for name, value in queries.items() if 0 in getattr(value, "shape", ())]:
        raise Error(f"The sample's {empty[0]!r} has no queries, so no error can be measured.")
    if not counts or min(counts.values()) < 2:
        even = Rows(queries, half=0)
        odd = replace(even, half=1, description="every other row of the outputs")
        return Division(anchors, even, odd, (even,))
    choosing, confirming = {}, {}
    for group, count in counts.items():
        order = np.random.default_rng(group).permutation(count)
        first = min(count // 2, _MOST_CHOOSING)
        choosing[group], confirming[group] = order[:first], order[first:][:_MOST_CONFIRMING]
    chosen = lengthened(manifest, queries, choosing)
    text = f"{' + '.join(f'{len(rows):,}' for rows in confirming.values())} other rows"
    return Division(anchors, chosen, lengthened(manifest, queries, confirming, text), (chosen,))


def lengthened(
    manifest: Manifest, queries: Feeds, taken: Mapping[int, np.ndarray], description: str = ""
) -> Rows:
    """These rows of each group of queries, repeated if they are few."""
    feeds = dict(queries)
    for name, group, axis in pairs.grouped(manifest.inputs, queries):
        if len(rows := taken.get(group, ())):
            feeds[name] = queries[name].take(np.tile(rows, -(-_FEWEST_ROWS // len(rows))), axis)
    return Rows(feeds, description)


def _divide_sequence(manifest: Manifest, sample: Pair) -> Division:
    """Its first rows choose. Its last rows confirm, since errors add up along it."""
    inputs, feeds = manifest.inputs, pairs.join_feeds(manifest.inputs, *sample)
    if (total := pairs.sequence_length(inputs, feeds)) < _SHORTEST_SEQUENCE:
        raise Error(
            f"The sample's sequence has {total} rows, and measuring an error needs "
            f"{_SHORTEST_SEQUENCE}. Give one as long as those to come."
        )
    step = partial(pairs.step_feeds, inputs, feeds)
    first = min(total // 2, _MOST_CHOOSING_STEPS)
    last = max(first, total - _MOST_CONFIRMING_STEPS)
    prompt = Rows(step(0, first))
    return Division(
        pairs.sequence_anchors(inputs, sample[0]),
        prompt,
        Rows(step(last, total), f"the last {total - last:,} rows", step(0, last)),
        (prompt, Rows(step(first, first + 1), before=prompt.feeds)),
    )
