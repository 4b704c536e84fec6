"""Reads the model into the compiler's own graph."""

from collections.abc import Mapping
from dataclasses import replace

from ..errors import CannotGrow, CompileError
from ..ir import dims
from ..ir.dims import Atom, Dim
from ..ir.graph import Graph
from ..ir.lengths import Lengths
from ..limits import MAX_ROUNDS
from ..program import Guard, Output, Program
from .index_limits import with_index_limits
from .inputs import declare_inputs
from .read_nodes import NodeReader


def read(program: Program) -> Program:
    """Build the nodes, sorted, folded and with symbolic shapes. Moves of entries become views.

    Gather(x, Range(0, n))  ->  slice(x, 0:n)

    Nodes show which input lengths must be equal, or how short a stream may be, so it
    starts again until it finds no more.
    """
    return read_with(program, NodeReader)


def read_with(program: Program, reader: type[NodeReader]) -> Program:
    source, inputs, facts = program.source, program.inputs, dict[Atom, Dim]()
    least: dict[Atom, int] = {}
    for _ in range(MAX_ROUNDS):
        graph = Graph(source.opsets, Lengths(facts))
        graph.lengths.least = dict(least)
        declared, tensors = declare_inputs(replace(program, graph=graph))
        outputs = reader(source, graph).read(tensors)
        facts = graph.lengths.all_facts()
        if not any(spec.is_joined for spec in inputs):
            facts = _with_totals_pinned(facts, declared.sample_lengths)
        before, least = least, {atom: n for atom, n in graph.lengths.least.items() if n > 1}
        if not graph.lengths.found and before == least:
            break
    if program.grows and not program.reading.streams:
        _require_free_rows(declared)
    # Ties found in the last round allowed were used before they were in the inputs' shapes.
    unchecked = set(graph.lengths.found)
    graph.lengths.may_tie = lambda a, b: False
    return replace(
        declared,
        inputs=with_index_limits(declared.inputs, outputs.values()),
        outputs=[Output.whole(name, tensor) for name, tensor in outputs.items()],
        original=list(outputs.values()),
        guards=[
            Guard.on_lengths(graph, "Equal", dims.of(atom), value, f"{atom.text} equals {value}")
            for atom, value in facts.items()
            if atom.args or atom in unchecked or not (isinstance(value, int) or dims.as_atom(value))
        ],
    )


def _with_totals_pinned(facts: dict[Atom, Dim], seen: Mapping[Atom, Dim]) -> dict[Atom, Dim]:
    """A trace may write `anchors + queries` in as a number, though it declares both dynamic.

    That is a fixed-length export. Taking the sample's lengths lets the queries' be freed again.
    """
    pinned: dict[Atom, Dim] = {}
    for atom, value in facts.items():
        atoms = dims.leaves(value)
        is_total = atoms and isinstance(value + dims.total(map(dims.of, atoms)), int)
        if is_total and atom in seen and dims.substitute(value, seen) == seen[atom]:
            pinned |= {other: seen[other] for other in atoms}
    return {atom: dims.substitute(value, pinned) for atom, value in facts.items()} | pinned


def _require_free_rows(program: Program) -> None:
    total = dims.total(program.rows)
    if all(map(dims.as_atom, program.rows)) and len(dims.leaves(total)) == 2:
        return
    for spec in program.inputs:
        for axis, dim in enumerate(spec.anchors.known_shape or () if spec.anchors else ()):
            if spec.role == "anchor" and dims.mentions(dim, total):
                raise CompileError(
                    f"Input {spec.name!r} has the growing axis too. Add --grow {spec.name}:{axis}."
                )
    raise CannotGrow(
        f"The graph needs the growing axis to have the length {total}, so it cannot grow. "
        "Export the model with that axis dynamic.",
        position=-1,
    )
