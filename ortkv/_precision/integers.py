"""The fastest integer precisions within an error, measured on this processor."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median
from timeit import timeit
from typing import Any

import numpy as np

from ortkv import _native
from ortkv._bundle.folder import Kind, add_to_report
from ortkv._precision.convert import carried, convert
from ortkv._precision.rows import Division, Rows, lengthened
from ortkv._precision.search import AIM, Choice, confirmed, last_within, ranked
from ortkv._precision.switchboard import Switchboard
from ortkv._runtime.cache import Cache
from ortkv._runtime.ort.options import Opener
from ortkv._runtime.ort.providers import CPU
from ortkv._runtime.parts import by_part
from ortkv._runtime.session import ExactSession, engine_of
from ortkv_format import pairs
from ortkv_format.pairs import Feeds

_SECONDS = 30.0
# With a smaller budget than this, a precision is not worth trying.
_LEAST_ERRORS = {"int16": 0.0, "int8": 1e-4, "int4": 4e-3}
_LEAST_SPEED_UP, _TIMING_NOISE = 1.05, 0.97
_FEWEST_ROUNDS, _MOST_ROUNDS, _TIMING_SECONDS = 5, 200, 1.0


def choose(
    session: ExactSession,
    cache: Cache,
    fitting: Feeds,
    expected: Mapping[str, Any],
    max_error: float,
    seconds: float,
) -> Choice:
    """The fastest choice found in about `seconds` that answers `fitting` within `max_error`.

    The cache may be compressed, and its error counts. The caller confirms on other rows.
    """
    if _why_not(session):
        return {}
    manifest, board = session.manifest, _board(session, cache, max_error)
    counts = pairs.group_rows(manifest.inputs, fitting) if manifest.chunking.exact else {}
    few = lengthened(manifest, fitting, {g: np.arange(min(n, 256)) for g, n in counts.items()})
    choices, rows = _ranked(board, few, [few], max_error, seconds), Rows(fitting)
    return choices[last_within(choices, _against(board, rows, expected), max_error)]


def fastest_in_integers(
    bundle: Kind, sample: Division, max_error: float, opener: Opener
) -> Kind | str:
    """A converted copy that is faster and within `max_error`, or else why there is none."""
    exact = ExactSession(by_part(bundle), _opener=opener)
    if reason := _why_not(exact):
        return reason
    cache = exact.prime(sample.anchors)
    choice, error = _confirmed(_board(exact, cache, max_error), sample, max_error)
    if not choice:
        return "no operator is both faster in integers and within it"
    converted = convert(bundle, choice)
    lossy = ExactSession(by_part(converted), _opener=opener)
    sides = (exact, cache), (lossy, carried(cache, lossy))
    speed_ups = [_speed_up(*(rows.call(*side, {}) for side in sides)) for rows in sample.timed]
    if max(speed_ups) < _LEAST_SPEED_UP or min(speed_ups) < _TIMING_NOISE:
        return "integers within it are hardly faster on this processor"
    timing = {"speed_ups": speed_ups, "instructions": _native.instruction_set()}
    add_to_report(
        converted, search={"error": error, "rows": sample.confirming.description} | timing
    )
    return converted


def _why_not(session: ExactSession) -> str:
    if session.manifest.target != "onnxruntime" or session.manifest.precision:
        return "only exact bundles of the default target convert to integers"
    if _native.instruction_set() is None:
        return "integers need the native kernels, which are not here"
    on_cpu = all(name == CPU for name, _ in engine_of(session).opener.providers)
    return "" if on_cpu else "the integer kernels run on the CPU only"


def _board(session: ExactSession, cache: Cache, max_error: float) -> Switchboard:
    return Switchboard(session, cache, [p for p, e in _LEAST_ERRORS.items() if e <= max_error])


def _confirmed(board: Switchboard, sample: Division, max_error: float) -> tuple[Choice, float]:
    """A choice and its error on rows that played no part in it."""
    choices = _ranked(board, sample.choosing, sample.timed, AIM * max_error, _SECONDS)
    choosing, confirming = (_against(board, rows) for rows in (sample.choosing, sample.confirming))
    index, error = confirmed(choices, choosing, confirming, max_error)
    return choices[index], error


def _ranked(
    board: Switchboard, rows: Rows, timed: Sequence[Rows], budget: float, seconds: float
) -> list[Choice]:
    return ranked(board.gains(timed), _against(board, rows), budget, seconds)


def _against(
    board: Switchboard, rows: Rows, expected: Mapping[str, Any] | None = None
) -> Callable[[Choice], np.ndarray]:
    """The errors of a choice on these rows, against `expected` or else against float32."""
    wanted = board.call(rows, {})() if expected is None else expected
    return lambda choice: rows.errors(lambda: board.call(rows, choice)(), wanted)


def _speed_up(exact: Callable[[], Any], lossy: Callable[[], Any]) -> float:
    """The two take turns, so that a busy moment costs both alike."""
    rounds: list[tuple[float, float]] = []
    while len(rounds) < (_MOST_ROUNDS if np.sum(rounds) < _TIMING_SECONDS else _FEWEST_ROUNDS):
        rounds.append((timeit(exact, number=1), timeit(lossy, number=1)))
    return round(median(theirs / ours for theirs, ours in rounds), 2)
