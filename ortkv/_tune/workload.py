"""A user's inputs as an exact cache, queries that a policy may see, and others to judge it on."""

from dataclasses import dataclass

import numpy as np

from ortkv._api.session import Session
from ortkv._compression.fitting import can_fit
from ortkv._errors import Error
from ortkv._runtime.cache import Cache
from ortkv._runtime.feeds import Inputs
from ortkv_format.pairs import Feeds, group_rows, grouped, is_sequence, sequence_length, step_feeds

_SEEN_QUERIES, _MOST_JUDGED_QUERIES = 256, 2048
_FEWEST_TO_FIT, _MOST_TO_FIT = 512, 16384
_SEEN_ROWS, _JUDGED_ROWS, _SHORTEST_SEQUENCE = 16, 64, 8


@dataclass(frozen=True)
class Workload:
    session: Session
    exact: Cache
    seen: Feeds | None
    """None where the queries cannot be divided."""
    judged: Feeds
    call: Feeds
    """The chunk or step that is timed."""
    description: str
    fitted: Feeds | None = None
    """The many rows that a fit may see; None where there are too few, or nothing to fit."""

    def answers(self, cache: Cache) -> Feeds:
        """The judged rows' outputs. In a sequence they come after the rows that were seen."""
        if is_sequence(self.session.manifest.inputs) and self.seen is not None:
            cache = cache.fork()
            self.session.step(cache, self.seen, last=True)
        return self.session.query(cache, self.judged)


def divide(session: Session, feeds: Feeds, anchors: int | None, chunk: int | None) -> Workload:
    manifest = session.manifest
    primed, queries = session.partition(feeds, anchors)
    if is_sequence(manifest.inputs):
        return _sequence(session, primed, queries)
    takes = Inputs(manifest, "query")
    takes.bind(takes.accept(queries)[0], {})
    rows = group_rows(manifest.inputs, queries) if manifest.chunking.exact else {}
    if empty := [name for name, array in queries.items() if 0 in np.shape(array)]:
        raise Error(f"Input {empty[0]!r} is empty. Give queries like those to come, to judge on.")
    exact = session.prime(primed)
    if not rows:
        return Workload(session, exact, None, queries, queries, "all the queries at once")
    size = chunk or min(session.default_chunk or _MOST_JUDGED_QUERIES, _MOST_JUDGED_QUERIES)
    fits = min(rows.values()) >= _FEWEST_TO_FIT
    fits &= any(can_fit(manifest, pair) for pair in manifest.attention)
    seen, judged, fitted, timed = {}, {}, {}, {}
    for group, count in rows.items():
        spare = min(_SEEN_QUERIES, (count + 2) // 4)
        most = min(count, spare + size + _MOST_TO_FIT * fits)
        drawn = np.random.default_rng(group).choice(count, most, replace=False)
        others = min(size, count // 3 if fits else count - spare)
        seen[group], fitted[group] = drawn[:spare], drawn[: most - others]
        judged[group], timed[group] = drawn[most - others :], drawn[spare:][:size]
    cuts = grouped(manifest.inputs, queries)
    few, many, unseen, call = (
        queries
        | {name: queries[name].take(np.sort(chosen[group]), axis) for name, group, axis in cuts}
        for chosen in (seen, fitted, judged, timed)
    )
    sample = few if all(map(len, seen.values())) else None
    counts = " + ".join(f"{len(chosen):,}" for chosen in judged.values())
    description = f"a chunk of {counts} queries"
    return Workload(session, exact, sample, unseen, call, description, many if fits else None)


def _sequence(session: Session, anchors: Feeds, feeds: Feeds) -> Workload:
    inputs = session.manifest.inputs
    if missing := [e.name for e in inputs if e.role == "grow" and e.name not in feeds]:
        raise Error(f"Missing input {missing[0]!r}. Give a whole sequence of every growing input.")
    total = sequence_length(inputs, feeds)
    if total < _SHORTEST_SEQUENCE:
        raise Error(
            f"The sequence has {total} rows, and judging on its end needs {_SHORTEST_SEQUENCE}. "
            "Give one as long as those to come."
        )
    judged = total - min(_JUDGED_ROWS, total // 4)
    seen = judged - min(_SEEN_ROWS, total // 8)
    exact = session.prime(anchors)
    session.step(exact, step_feeds(inputs, feeds, 0, seen), last=True)
    return Workload(
        session,
        exact,
        step_feeds(inputs, feeds, seen, judged),
        step_feeds(inputs, feeds, judged, total),
        step_feeds(inputs, feeds, seen, seen + 1),
        f"the last {total - judged} rows, after compressing the first {seen:,}",
    )
