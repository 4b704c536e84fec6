"""The original's own loop, where it has one, in which each call takes the presents of the last.

The bundle was derived from the first call alone. Only this shows that later calls agree with it.
"""

from typing import NamedTuple

import numpy as np

from ortkv._verify.calls import Outputs, join_rows
from ortkv._verify.original import Original, RejectedError
from ortkv_format import pairs
from ortkv_format.manifest import Manifest
from ortkv_format.pairs import Feeds
from ortkv_format.shapes import evaluate

IN_ITS_LOOP = "against the original's own loop"
LOOP_DIFFERS = (
    "With a past, the original gives other results than it does for the whole sequence. Its "
    "positions or its mask may ignore the past's length, or take it from an input. Export it "
    "again, or with no cache."
)
ONE_ROW_ONLY = (
    "The original's branch for later calls is right for one new row only. A longer step of the "
    "bundle gives what those rows would give one by one."
)
_SINGLE_ROWS = 3


class Schedule(NamedTuple):
    ends: list[int]
    is_usual: bool
    """A prompt and then single rows, which every loop takes."""


def loop_schedules(total: int, is_padded: bool) -> list[Schedule]:
    """Loops disagree on what padding means in a later call of several rows, so none has any."""
    usual = Schedule([*range(max(total - _SINGLE_ROWS, 1), total + 1)], True)
    several = Schedule([total // 2, total], False)
    return [usual] * (total > 1) + [several] * (total > 2 and not is_padded)


def run_loop(original: Original, manifest: Manifest, feeds: Feeds, ends: list[int]) -> Outputs:
    """Each output's rows, joined; or the last call's value, of one that has no rows."""
    loop, state, calls = original.loop, dict[str, np.ndarray](), []
    assert loop is not None
    for start, end in zip([0, *ends], ends, strict=False):
        given = feeds | pairs.step_feeds(manifest.inputs, feeds, start, end)
        so_far = pairs.step_feeds(manifest.inputs, feeds, 0, end)
        given |= {name: so_far[name] for name in loop.so_far}
        calls.append(original.run_in_loop(given | state))
        state = {p.name: calls[0 if p.made_once else -1][p.present] for p in loop.pasts}
        state |= loop.switched(later=True)
    symbols, joined = pairs.symbols_of(manifest.inputs, feeds), {}
    for output in manifest.outputs:
        values, layout = [call[output.name] for call in calls], output.layout
        if layout is None:
            joined[output.name] = values[-1]
        elif layout.axis is not None and (periods := evaluate(layout.periods, symbols)):
            try:
                joined[output.name] = join_rows(values, layout.axis, periods)
            except ValueError as error:
                raise RejectedError(f"its rows of {output.name!r} do not join") from error
    return joined
