"""Times the original graph and a bundle on the same feeds, taking turns."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ortkv._api.session import Session
from ortkv._errors import Error, GuardError, RunError, ShapeError
from ortkv._verify.calls import sequence_length, step_feeds
from ortkv._verify.check import FIRST_SEED
from ortkv._verify.inputs import Pair, invented_styles
from ortkv._verify.original import Original, RejectedError
from ortkv_format.samples import join_feeds

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 200
_INVENTED_LENGTHS = (512, 128, 24, 4)


@dataclass(frozen=True)
class Timing:
    """Median seconds for one call."""

    original: float
    prime: float
    query: float
    rounds: int
    cache_bytes: int
    shapes: dict[str, list[int]]

    @property
    def speedup(self) -> float:
        return self.original / self.query


def time_invented(
    session: Session, original: Original, lengths: dict[str, int], seconds: float
) -> Timing:
    """With the longest lengths that the model accepts, up to a few hundred rows."""
    inputs, reason = session.manifest.inputs, ""
    for smallest in _INVENTED_LENGTHS:
        for style in invented_styles(inputs, smallest=smallest, lengths=lengths):
            try:
                return time_calls(session, original, style(FIRST_SEED), seconds)
            except (RejectedError, GuardError, RunError, ShapeError) as error:
                reason = str(error)
    raise Error(f"Could not invent valid inputs: {reason}\nPass --sample INPUTS.npz.")


def time_calls(session: Session, original: Original, pair: Pair, seconds: float) -> Timing:
    """For a growing cache, prime includes all rows but the last, and query is the last row."""
    manifest = session.manifest
    feeds = join_feeds(session.manifest.inputs, *pair)
    anchors, queries = pair
    prefix = None
    if manifest.mode == "grow":
        anchors = {
            e.name: feeds[e.name] for e in manifest.inputs if e.role == "anchor" and e.name in feeds
        }
        total = sequence_length(manifest, feeds)
        prefix = step_feeds(manifest, feeds, 0, total - 1) if total > 1 else None
        queries = step_feeds(manifest, feeds, total - 1, total)

    def prime() -> Any:
        primed = session.prime(anchors)
        if prefix is not None:
            session.step(primed, prefix, last=True)
        return primed

    original.run_as_it_is(feeds)
    cache = prime()
    session.query(cache, queries)
    calls: list[Callable[[], Any]] = [
        lambda: original.run_as_it_is(feeds),
        prime,
        lambda: session.query(cache, queries),
    ]
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < (_MOST_ROUNDS if time.perf_counter() < deadline else _FEWEST_ROUNDS):
        rounds.append([_seconds(call) for call in calls])
    plain, primed, queried = map(statistics.median, zip(*rounds, strict=True))
    shapes = {name: list(array.shape) for name, array in feeds.items()}
    return Timing(plain, primed, queried, len(rounds), cache.nbytes, shapes)


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
