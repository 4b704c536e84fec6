"""Times a stream's steps, and the original graph on the whole clip, taking turns."""

import time
from dataclasses import dataclass
from timeit import timeit
from typing import Any

import numpy as np

from ortkv._api.session import Session
from ortkv._cli.timing import FEWEST_ROUNDS
from ortkv._errors import Error
from ortkv._jobs.pacing import Pacing
from ortkv._jobs.rates import rows_in_period
from ortkv._verify.check import FIRST_SEED
from ortkv._verify.original import Original, RejectedError
from ortkv_format import pairs
from ortkv_format.manifest import Stream
from ortkv_format.pairs import Feeds
from ortkv_format.styles import invented_styles

# In rows of whichever input or output has the most: about 10 ms and 3 s of sound.
_STEP_ROWS, _CLIP_ROWS = 256, 1 << 16
_FEWEST_STEPS = 4


@dataclass(frozen=True)
class StreamTiming:
    """Rows are those of the first growing input. Seconds are medians, unless named otherwise."""

    rows: int
    step_rows: int
    rounds: int
    steps: int
    original: float
    streamed: float
    """`prime`, all the steps and the flush."""
    step: float
    step_p99: float
    step_slowest: float
    first_output: float
    """From before `prime`, with the input at hand."""
    first_output_rows: int
    cache_bytes: int
    shapes: dict[str, list[int]]

    def real_time_factor(self, rate: float | None) -> float | None:
        """The time to stream the clip over the time that it lasts."""
        return rate and self.streamed * rate / self.rows


def default_step(stream: Stream) -> int:
    periods = -(-_STEP_ROWS // max(rows_in_period(stream).values()))
    return periods * next(iter(stream.period.values()))


def invented_clip(
    session: Session, original: Original, lengths: dict[str, int], step: int
) -> Feeds:
    inputs, stream, reason = session.manifest.inputs, session.manifest.stream, "no length is known"
    if stream and stream.trial:
        # The original's attention is quadratic, and `most_periods` is then small.
        periods = min(_CLIP_ROWS // max(rows_in_period(stream).values()), 4 * stream.most_periods)
        periods = max(periods, _FEWEST_STEPS * step // next(iter(stream.period.values())))
        rows = {name: n + periods * stream.period[name] for name, n in stream.trial.items()}
        for style in invented_styles(inputs, original.positions, 1):
            pair = style(FIRST_SEED, lengths=pairs.stream_lengths(inputs, rows) | lengths)
            try:
                original.run_as_it_is(feeds := pairs.join_feeds(inputs, *pair))
                return feeds
            except RejectedError as error:
                reason = str(error)
    raise Error(f"Could not invent valid inputs: {reason}\nPass --sample INPUTS.npz.")


def time_stream(
    session: Session, original: Original, feeds: Feeds, step: int, seconds: float
) -> StreamTiming:
    """A first round warms up, and is left out."""
    manifest, pacing = session.manifest, Pacing(session.manifest, feeds)
    assert manifest.stream is not None
    pacing.check_length()
    step, anchors = min(step, pacing.total), pairs.sequence_anchors(manifest.inputs, feeds)
    ends = [*range(step, pacing.total, step), pacing.total]
    pieces = [
        {name: np.ascontiguousarray(x) for name, x in pacing.feeds(start, end).items()}
        for start, end in zip([0, *ends], ends, strict=False)
    ]

    def has_rows(results: dict[str, Any]) -> bool:
        return any(results[output.name].size for output in manifest.outputs if output.layout)

    def clock_readings() -> list[float]:
        readings, cache = [time.perf_counter()], session.prime(anchors)
        for piece in pieces:
            readings.append(time.perf_counter())
            session.step(cache, piece)
        readings.append(time.perf_counter())
        session.flush(cache)
        return [*readings, time.perf_counter()]

    original.run_as_it_is(feeds)
    cache = session.prime(anchors)
    seen = [(has_rows(session.step(cache, piece)), cache.nbytes) for piece in pieces]
    session.flush(cache)
    first = next((index for index, (rows, _) in enumerate(seen) if rows), len(pieces))
    wholes: list[float] = []
    rounds: list[np.ndarray] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < FEWEST_ROUNDS or time.perf_counter() < deadline:
        wholes.append(timeit(lambda: original.run_as_it_is(feeds), number=1))
        rounds.append(np.diff(clock_readings()))
    calls = np.array(rounds)  # Each round's prime, steps and flush.
    steps = calls[:, 1 : 1 + pacing.total // step]
    return StreamTiming(
        rows=pacing.total,
        step_rows=step,
        rounds=len(rounds),
        steps=steps.size,
        original=float(np.median(wholes)),
        streamed=float(np.median(calls.sum(1))),
        step=float(np.median(steps)),
        step_p99=float(np.quantile(steps, 0.99)),
        step_slowest=float(steps.max()),
        first_output=float(np.median(calls[:, : first + 2].sum(1))),
        first_output_rows=[*ends, pacing.total][first],
        cache_bytes=max(nbytes for _, nbytes in seen),
        shapes={name: list(array.shape) for name, array in feeds.items()},
    )
