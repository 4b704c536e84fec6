"""The compiler, as a list of passes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ortkv_format.manifest import Timing

from .canonical.masks import simplify_masks
from .canonical.softmax import recognise_softmax
from .errors import CannotGrow, CompileError
from .frontend.ask_runtime import ask_runtime
from .frontend.convert import inline_functions, raise_opset
from .frontend.read import read
from .frontend.readings import first_readings, further_readings
from .ir.graph import FLOATS
from .ir.stage import Stage
from .ir.topology import Topology
from .lower.compressed import add_compressed_graph
from .lower.empty import pad_empty_batches, pad_empty_softmaxes
from .lower.unread import drop_unread_cache
from .lower.windows import slide_windows
from .ops.attention.cached import attend_in_place
from .ops.attention.neutral import ATTENTION
from .ops.attention.recognise import recognise_attention
from .ops.experts import recognise_experts
from .ops.search.recognise import recognise_search
from .partition.chunking import prove_chunking
from .partition.cut import cut
from .partition.grow import close_loop
from .partition.nonempty import guard_nonempty
from .partition.pooling.plan import plan_row_passes
from .partition.prune import prune
from .partition.schedule import schedule
from .partition.work import count_work
from .program import Pass, Program, Reading, Target
from .rules.cost import is_product
from .separate.causal import returned_whole
from .separate.placeholders import fill_placeholders
from .separate.separate import separate
from .stream.carry import carry_state


def passes(target: Target) -> list[Pass]:
    return [
        inline_functions,
        raise_opset,
        ask_runtime,
        # From here to `separate`, once for each reading of the inputs.
        read,
        simplify_masks,
        recognise_softmax,
        recognise_attention,
        recognise_search,
        recognise_experts,
        carry_state,
        fill_placeholders,
        separate,
        close_loop,
        prune,
        prove_chunking,
        guard_nonempty,
        cut,
        plan_row_passes,
        prune,
        count_work,
        pad_empty_batches,
        pad_empty_softmaxes,
        attend_in_place,
        add_compressed_graph,
        slide_windows,
        *target.lowerings,
        *target.workarounds,
        drop_unread_cache,
        schedule,
    ]


class Step(NamedTuple):
    """A pass's name, and the program that it returned."""

    name: str
    program: Program


Failure = tuple[list[Step], CompileError]


def run(program: Program, steps: Sequence[Pass], history: list[Step]) -> Program:
    """Apply some of the passes. `history` gains each result, also if a later pass raises."""
    if read not in steps:
        return _in_turn(program, steps, history)
    first, last = steps.index(read), steps.index(separate) + 1
    program = _in_turn(program, steps[:first], history)
    program = _best_reading(program, steps[first:last], history)
    return _in_turn(program, steps[last:], history)


def _in_turn(program: Program, steps: Sequence[Pass], history: list[Step]) -> Program:
    for step in steps:
        program = step(program)
        history.append(Step(step.__name__, program))
    return program


def _best_reading(program: Program, steps: Sequence[Pass], history: list[Step]) -> Program:
    """Keep the reading that caches most. If all fail, raise the likeliest reason."""
    readings, finished, failed = first_readings(program), list[list[Step]](), list[Failure]()
    may_stream = program.grows
    while readings:
        trial: list[Step] = []
        try:
            _in_turn(replace(program, reading=readings.pop(0)), steps, trial)
            finished.append(trial)
        except CompileError as error:
            failed.append((trial, error))
        readings += further_readings(trial[0].program) if trial else []
        if may_stream and not readings and not any(map(_is_a_decoder, finished)):
            readings, may_stream = [Reading(streams=True)], False
    try:
        history += max(finished, key=_merit) if finished else _likeliest(failed)[0]
        if not finished:
            raise _likeliest(failed)[1]
        return history[-1].program
    finally:
        failed.clear()  # Their tracebacks hold this frame, and so all its callers', in a cycle.


def _is_a_decoder(trial: Sequence[Step]) -> bool:
    """It keeps the cache that can be compressed and written in place, or a prompt's rows apart.

    Or it is a recurrence over tokens, whose steps can then leave out all but the last row's output.
    """
    program = trial[-1].program
    attends = any(node.op == ATTENTION for node in Topology(program.roots).nodes)
    parts = (part for output in program.outputs for part in output.parts if part.anchor_rows)
    prompted = any(part.tensor.reads(Stage.ANCHORS) for part in parts)
    tokens = all(spec.dtype not in FLOATS for spec in program.inputs if spec.role == "grow")
    recurs = tokens and bool(program.recurring)
    return (attends or prompted or recurs) and not returned_whole(program)


def _likeliest(failed: Sequence[Failure]) -> Failure:
    """The first reading's failure, unless the stream got past that node or knows it better."""
    first, last = failed[0][1], failed[-1][1]
    if isinstance(first, CannotGrow) and isinstance(last, CannotGrow):
        return failed[-1 if first.position in last.overrules or first.position < 0 else 0]
    return failed[0]


def _merit(trial: Sequence[Step]) -> tuple[float, int]:
    """How many of the original's products have a cached tile, and how few stop the split.

    A stream keeps the least. It wins if its steps give the same rows as the other reading's, or
    if those would give the old rows again.
    """
    program = trial[-1].program
    if program.stream:
        keeps_pace = {*program.stream.outputs.values()} <= {Timing(1, 0)}
        return math.inf if keeps_pace and not program.stream.ends else -1, 0
    nodes = Topology(part.tensor for output in program.outputs for part in output.parts).nodes
    results = [node.outputs[0] for node in nodes if is_product(node)]
    cached = {x.node.origin for x in results if not (x.is_constant or x.on_queries)}
    return -2 if returned_whole(program) else len(cached), -len(program.stops)
