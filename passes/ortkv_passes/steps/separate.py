"""Separate anchors from queries: sink, probe the guesses made, and sink again without bad ones."""

from __future__ import annotations

from collections.abc import Hashable

from ..backend.probe import probe
from ..core import dims
from ..core.dims import Dim
from ..core.graph import Tensor
from ..core.lengths import OLD_ROWS, QUERIES
from ..core.marks import Mark, window
from ..core.rewrite import Rewrite
from ..core.topology import Topology
from ..errors import CompileError, SampleNeeded
from ..limits import MAX_ROUNDS
from ..program import Guard, Output, Part, Program
from .cost import is_product
from .sink import Sinker
from .tiles import cuts


def separate(program: Program) -> None:
    refuted: set[Hashable] = set()
    for remaining in reversed(range(MAX_ROUNDS)):
        sinker = Sinker(program, refuted.__contains__ if remaining else lambda guess: True)
        wholes = sinker.run([output.named for output in program.outputs])
        outputs = [
            _divided(program, sinker, output.name, whole)
            for output, whole in zip(program.outputs, wholes, strict=True)
        ]
        failed, doubted = probe(program, sinker.assumptions.guards)
        if not failed:
            break
        refuted.update(guard.guess for guard in failed)
    program.outputs, program.grown = outputs, sinker.grown
    program.guards += _distinct(sinker.assumptions.guards)
    if doubted:
        program.notes.append(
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
    program.stops = sorted(stops.values())
    if settled:
        _read_settled(outputs, Rewrite(settled))
    if program.mode == "grow":
        _require_causal(program, live)
        program.stops = []  # what they name costs a step nothing, or it would be refused
        for output in outputs:
            output.parts = [
                p
                for p in output.parts
                if not _counts(p.tensor, program.rows[0]) or not p.anchor_rows
            ]


def _read_settled(outputs: list[Output], settled: Rewrite) -> None:
    """The queries too read what is guarded to be the anchors' value, so their rows stay apart."""
    for output in outputs:
        output.named, *tensors = settled.run([output.named, *(p.tensor for p in output.parts)])
        for part, tensor in zip(output.parts, tensors, strict=True):
            part.tensor = tensor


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
    growing = program.mode == "grow"
    first = new.start - program.rows[0] if growing else 0
    old = sinker.take(whole, new.between(first, new.start))
    if old.on_queries and growing:
        old = (sinker.assumptions.settle([old], old) or [old])[0]
    earlier = [sinker.take(whole, new.between(0, first))] * (first != 0) + [old]
    parts = [*(Part(x, anchor_rows=True) for x in earlier), Part(sinker.take(whole, new))]
    return Output(name, parts[-1].tensor, parts, new.axis if new.outer == 1 else None, new[:2])


def _new_rows(program: Program, x: Tensor) -> Mark | None:
    """The window of the queries' rows, if an axis ends in the anchors' rows and then theirs."""
    if program.mode == "query" or x.known_shape is None or not x.on_queries:
        return None
    (old, new), growing = program.rows, program.mode == "grow"

    def is_prefix(length: Dim) -> bool:
        return dims.nonnegative(length) and not x.graph.lengths.varies(length) & (
            QUERIES | OLD_ROWS
        )

    for cut in cuts(x):
        last = cut.windows()[-1]
        before = last.start - old if growing else last.start
        if last.size == new and (is_prefix(before) if cut.outer == 1 else growing and before == 0):
            return last
    own = next(spec.axis for spec in program.inputs if spec.role == program.mode)
    for axis in sorted(range(x.rank), key=lambda axis: axis != own):
        before = x.shape[axis] - old - new
        if before == 0 or (not isinstance(old + new, int) and is_prefix(before)):
            return window(axis, before + old, x.shape[axis])
    return None


def _require_causal(program: Program, live: Topology) -> None:
    old, new = program.rows
    offenders = [
        part.tensor
        for output in program.outputs
        for part in output.parts
        if part.anchor_rows
        and part.tensor.on_queries
        and not _counts(part.tensor, new)  # an attention map has columns for them in any case
    ]
    for node in live.nodes:
        second = node.optional(1)  # a packed attention has none
        if is_product(node) and (node.op == "attention" or not (second and second.varies)):
            result = node.outputs[0]
            if result.on_queries and _counts(result, old):
                offenders.append(result)
    if not offenders:
        return
    origins = {node.origin for node in Topology(offenders).nodes}
    stops = [stop for stop in program.stops if stop.origin in origins]
    where = f"{stops[0].origin}: {stops[0].reason}" if stops else f"{offenders[0].node.origin}"
    growing = ", ".join(repr(spec.name) for spec in program.inputs if spec.role == "grow")
    real = " If its mask is causal only for real inputs, pass some with --sample."
    raise (SampleNeeded if program.sample is None else CompileError)(
        f"The model is not causal along {growing}, so its cache cannot grow: earlier rows depend "
        f"on later ones at {where}.\nIf another input has that axis (a mask, positions), "
        f"name it with --grow too.{real * (program.sample is None)} "
        "Otherwise try --split or --query."
    )


def _counts(x: Tensor, rows: Dim) -> bool:
    """Whether the size of x depends on that number of rows."""
    return bool(set(dims.leaves(rows)) & set(dims.leaves(dims.product(x.known_shape or ()))))
