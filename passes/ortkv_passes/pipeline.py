"""The compiler, as a list of passes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from .canonical.masks import simplify_masks
from .canonical.softmax import recognise_softmax
from .errors import CompileError
from .frontend.ask_runtime import ask_runtime
from .frontend.convert import inline_functions, raise_opset
from .frontend.read import read
from .frontend.readings import first_readings, further_readings
from .ir.topology import Topology
from .lower.compressed import add_compressed_graph
from .lower.empty import pad_empty_batches
from .lower.unread import drop_unread_cache
from .ops.attention.cached import attend_in_place
from .ops.attention.recognise import recognise_attention
from .ops.search.recognise import recognise_search
from .partition.chunking import prove_chunking
from .partition.cut import cut
from .partition.grow import close_loop
from .partition.nonempty import guard_nonempty
from .partition.pooling.plan import plan_row_passes
from .partition.prune import prune
from .partition.schedule import schedule
from .partition.work import count_work
from .program import Pass, Program, Target
from .rules.cost import is_product
from .separate.separate import separate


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
        attend_in_place,
        add_compressed_graph,
        *target.lowerings,
        *target.workarounds,
        drop_unread_cache,
        schedule,
    ]


class Step(NamedTuple):
    """A pass's name, and the program that it returned."""

    name: str
    program: Program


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
    """Keep the reading that caches most. If all fail, raise what the first one did."""
    readings, finished, failed = first_readings(program), [], []
    while readings:
        trial: list[Step] = []
        try:
            _in_turn(replace(program, reading=readings.pop(0)), steps, trial)
            finished.append(trial)
        except CompileError as error:
            failed.append((trial, error))
        readings += further_readings(trial[0].program) if trial else []
    try:
        history += max(finished, key=_merit) if finished else failed[0][0]
        if not finished:
            raise failed[0][1]
        return history[-1].program
    finally:
        failed.clear()  # Their tracebacks hold this frame, and so all its callers', in a cycle.


def _merit(trial: Sequence[Step]) -> tuple[int, int]:
    """How many of the original's products have a cached tile, and how few stop the split."""
    program = trial[-1].program
    nodes = Topology(part.tensor for output in program.outputs for part in output.parts).nodes
    results = [node.outputs[0] for node in nodes if is_product(node)]
    cached = {x.node.origin for x in results if not (x.is_constant or x.on_queries)}
    return len(cached), -len(program.stops)
