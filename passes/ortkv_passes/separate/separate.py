"""The pass that pulls anchors and queries apart."""

from collections.abc import Hashable
from dataclasses import replace

from ..ir import dims
from ..ir.dims import Dim
from ..ir.graph import Tensor
from ..ir.marks import Mark, window
from ..ir.rewrite import Rewrite
from ..ir.stage import Stage
from ..ir.topology import Topology
from ..limits import MAX_ROUNDS
from ..program import Guard, Output, Part, Program
from . import lookups, one_way, recurrence, sums  # noqa: F401  (they register rules)
from .causal import counts, outputs_returned_whole, require_causal
from .probe import probe
from .sink import Sinker
from .tiles import seams


def separate(program: Program) -> Program:
    """Sink concats to the outputs, probe the guesses made, and sink again without refuted ones.

    y = Relu(concat(a, q))  ->  y = concat(Relu(a), Relu(q))
    """
    if program.stream:
        return program
    refuted: set[Hashable] = set()
    notes = list(program.notes)
    for remaining in reversed(range(MAX_ROUNDS)):
        sinker = Sinker(program, refuted.__contains__ if remaining else lambda guess: True)
        wholes = sinker.run([output.named for output in program.outputs])
        outputs = [
            _divided(program, sinker, output.name, whole)
            for output, whole in zip(program.outputs, wholes, strict=True)
        ]
        failed, doubted = probe(program, sinker.assumptions.guards, notes.append)
        if not failed:
            break
        refuted.update(guard.guess for guard in failed)
    if doubted:
        notes.append(
            f"The mask at {doubted[0].origin} hides with a finite value, not -inf or the type's "
            "minimum. It is assumed that no score is large enough to outweigh it."
        )
    live = Topology(part.tensor for output in outputs for part in output.parts)
    settled = sinker.assumptions.settled
    stops = {
        sinker.stops[node].origin: sinker.stops[node]
        for node in reversed(live.nodes)
        if node in sinker.stops and node.outputs[0] not in settled
    }
    guards = [*program.guards, *_distinct(sinker.assumptions.guards)]
    program = replace(program, outputs=outputs, guards=())
    if settled:  # The queries too read what is guarded to be the anchors' value, to stay apart.
        program = program.rewritten(Rewrite(settled).run)
    program = replace(
        program, guards=guards, grown=sinker.grown, stops=sorted(stops.values()), notes=notes
    )
    if not _has_earlier_steps(program):
        return program
    return replace(_new_rows_only(program, live), recurring=sinker.carried)


def _has_earlier_steps(program: Program) -> bool:
    return program.graph.lengths.stage(program.rows.old) is Stage.OLD_ROWS


def _new_rows_only(program: Program, live: Topology) -> Program:
    """Earlier steps returned the old rows. What stopped the split is refused, or costs nothing."""
    require_causal(program, live)
    old = program.rows.old
    outputs = [
        replace(o, parts=[p for p in o.parts if not (p.anchor_rows and counts(p.tensor, old))])
        for o in program.outputs
    ]
    notes = [*program.notes, *outputs_returned_whole(program)]
    return replace(program, outputs=outputs, stops=(), notes=notes)


def _distinct(guards: list[Guard]) -> list[Guard]:
    unproven = [guard for guard in guards if not _always(guard.holds)]
    return list({guard.holds: guard for guard in reversed(unproven)}.values())[::-1]


def _always(holds: Tensor) -> bool:
    known = holds.fill if holds.fill is not None else holds.value
    return known is not None and bool(known.all())


def _divided(program: Program, sinker: Sinker, name: str, whole: Tensor) -> Output:
    """An output along a split or growing axis, as its old rows and its new ones."""
    new = _new_rows(program, whole)
    if new is None:
        return Output.whole(name, whole)
    growing = _has_earlier_steps(program)
    first = new.start - program.rows.old if growing else 0
    old = sinker.take(whole, new.between(first, new.start))
    if old.on_queries and growing:
        old = (sinker.assumptions.settle([old], old) or [old])[0]
    earlier = [sinker.take(whole, new.between(0, first))] * (first != 0) + [old]
    parts = [*(Part(x, anchor_rows=True) for x in earlier), Part(sinker.take(whole, new))]
    step_rows = new.between(0, new.size) if growing else None
    return Output(name, parts[-1].tensor, parts, new.axis if new.outer == 1 else None, step_rows)


def _new_rows(program: Program, x: Tensor) -> Mark | None:
    """The window of the queries' rows, if an axis ends in the anchors' rows and then theirs."""
    joined = [spec for spec in program.inputs if spec.is_joined]
    if not joined or x.known_shape is None or not x.on_queries:
        return None
    (old, new), growing = program.rows, _has_earlier_steps(program)

    def is_prefix(length: Dim) -> bool:
        return dims.nonnegative(length) and x.graph.lengths.stage(length) < Stage.OLD_ROWS

    for seam in seams(x):
        last = seam.windows()[-1]
        before = last.start - old if growing else last.start
        if last.size == new and (is_prefix(before) if seam.outer == 1 else growing and before == 0):
            return last
    for axis in sorted(range(x.rank), key=lambda axis: axis != joined[0].axis):
        before = x.shape[axis] - old - new
        if before == 0 or (not isinstance(old + new, int) and is_prefix(before)):
            return window(axis, before + old, x.shape[axis])
    return None
