"""What the manifest says of a stream: its rates, its delays and the size of its state."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ortkv_format import manifest as schema

from ..ir import dims, periodic
from ..ir.dims import Atom, Dim
from ..ir.graph import Tensor
from ..ops.attention.neutral import ATTENTION
from ..partition.work import typical_lengths
from ..program import Program
from ..rules.cost import Costs
from .flow import Flow, Step
from .lengths import Rates

_TRIAL_PERIODS, _TRIAL_ROWS = 5, 24
_TYPICAL_PERIODS = 512
# A longer step is run as several, so that its tensors stay in the processor's cache.
_MOST_BYTES, _MOST_ATTENDING_ROWS = 4 << 20, 512


def described(
    program: Program, results: Mapping[str, Flow], order: Sequence[Flow], step: Step, rates: Rates
) -> Program:
    period = rates.period([*(flow.final.value for flow in order), *rates.wholes.values()])
    costs, pace = Costs(typical_lengths(program)), rates.slope(next(iter(rates.wholes.values())))

    def per_period(count: Dim) -> int:
        return int((rates.slope(count) or 0) * period)

    def timing(flow: Flow) -> schema.Timing:
        """The delay is the most rows of the first input that a row waits for, once it exists."""
        final = flow.final.value
        lag = periodic.most(rates.of(flow.length - final), rates.shortest) or 0
        delay = math.ceil(lag * (pace or 1) / (rates.slope(final) or 1))
        return schema.Timing(per_period(final), delay)

    def most_periods(flow: Flow) -> int:
        rows = _MOST_BYTES // max(costs.bytes(flow.zeros(1)), 1)
        rows = min(rows, _MOST_ATTENDING_ROWS) if flow.whole.op == ATTENTION else rows
        return rows // max(per_period(flow.final.value), 1)

    def most_bytes(x: Tensor) -> int | None:
        if x not in step.held:
            return costs.bytes(x)
        flow, count = step.held[x]
        most = periodic.most(rates.of(count))
        return None if most is None else most * costs.bytes(flow.zeros(1))

    sizes = {x: most_bytes(x) for x in program.carried}
    timings = {name: timing(flow) for name, flow in results.items()}
    reach = max((_ticks_held(rates, *step.held[x]) for x in sizes if x in step.held), default=0)
    trial = max(_TRIAL_PERIODS * period, _TRIAL_ROWS, 2 * rates.shortest) + 2 * reach
    stream = schema.Stream(
        {name: per_period(whole) for name, whole in rates.wholes.items()},
        timings,
        max(min(map(most_periods, order)), 1),
        "end" in program.controls,
        rates.valid_rows(0),
        rates.valid_rows(trial),
    )
    unbounded = [step.held[x][0].origin for x, size in sizes.items() if size is None]
    notes = [f"The state keeps every row of {origin}, so it grows." for origin in unbounded[:1]]
    return replace(
        program,
        stream=stream,
        carried={x: replace(each, most_bytes=sizes[x]) for x, each in program.carried.items()},
        notes=[*program.notes, *notes],
        sample_lengths={**program.sample_lengths, **_typical_step(step, rates, period)},
    )


def _ticks_held(rates: Rates, flow: Flow, count: Dim) -> int:
    """How far back a state reaches. A trial must be longer, to see rows leave it."""
    rows, slope = periodic.most(rates.of(count)), rates.slope(flow.final.value)
    return math.ceil(rows / slope) if rows and slope else 0


def _typical_step(step: Step, rates: Rates, period: int) -> dict[Atom, Dim]:
    """The lengths in a step of one period, well into the stream."""
    found: dict[Atom, Dim] = {}
    for old, new in step.clock.old.items():
        rows = int((rates.slope(dims.of(old)) or 1) * period)
        found |= {old: _TYPICAL_PERIODS * rows, dims.leaves(new)[0]: rows}
    found |= dict.fromkeys(dims.leaves(step.end), 0)
    costs = Costs(found, 0)
    totals = {atom: step.later(rows) for atom, rows in step.clock.totals.items()}
    return found | {atom: costs.value(n) for atom, n in (totals | step.meanings()).items()}
