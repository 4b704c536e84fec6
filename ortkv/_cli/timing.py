"""Times the original graph and a bundle on the same feeds, taking turns."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from timeit import timeit
from typing import Any

from ortkv._api.session import Session
from ortkv._errors import Error, GuardError, RunError, ShapeError, listing, suggestion
from ortkv._verify.check import FIRST_SEED
from ortkv._verify.original import Original, RejectedError
from ortkv_format import pairs
from ortkv_format.manifest import Input
from ortkv_format.pairs import Pair
from ortkv_format.shapes import symbols_in
from ortkv_format.styles import invented_styles

FEWEST_ROUNDS, _MOST_ROUNDS = 3, 200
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


def check_symbols(lengths: dict[str, int], inputs: Sequence[Input]) -> None:
    known = sorted(symbols_in(n for e in inputs for shape in pairs.shapes_taken(e) for n in shape))
    for name in lengths.keys() - set(known):
        raise Error(
            f"There is no length {name!r}.{suggestion(name, known)} Expected {listing(known)}."
        )


def time_invented(
    session: Session, original: Original, lengths: dict[str, int], seconds: float
) -> Timing:
    """With the longest lengths that the model accepts, up to a few hundred rows."""
    inputs, reason = session.manifest.inputs, ""
    for smallest in _INVENTED_LENGTHS:
        for style in invented_styles(inputs, original.positions, smallest):
            try:
                return time_calls(session, original, style(FIRST_SEED, lengths=lengths), seconds)
            except (RejectedError, GuardError, RunError, ShapeError) as error:
                reason = str(error)
    raise Error(f"Could not invent valid inputs: {reason}\nPass --sample INPUTS.npz.")


def time_calls(session: Session, original: Original, pair: Pair, seconds: float) -> Timing:
    """For a growing cache, prime includes all rows but the last, and query is the last row."""
    inputs, queries, prefix = session.manifest.inputs, pair[1], None
    feeds, anchors = pairs.join_feeds(inputs, *pair), pairs.sequence_anchors(inputs, pair[0])
    if pairs.is_sequence(inputs):
        total = pairs.sequence_length(inputs, feeds)
        prefix = pairs.step_feeds(inputs, feeds, 0, total - 1) if total > 1 else None
        queries = pairs.step_feeds(inputs, feeds, total - 1, total)

    def prime() -> Any:
        primed = session.prime(anchors)
        if prefix is not None:
            session.step(primed, prefix, last=True)
        return primed

    original.run_as_it_is(feeds)
    cache = prime()
    session.query(cache, queries)
    calls = [lambda: original.run_as_it_is(feeds), prime, lambda: session.query(cache, queries)]
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < (_MOST_ROUNDS if time.perf_counter() < deadline else FEWEST_ROUNDS):
        rounds.append([timeit(call, number=1) for call in calls])
    plain, primed, queried = map(statistics.median, zip(*rounds, strict=True))
    shapes = {name: list(array.shape) for name, array in feeds.items()}
    return Timing(plain, primed, queried, len(rounds), cache.nbytes, shapes)
