"""Reading a model under its roles, again and again until no more lengths are found equal."""

from __future__ import annotations

from dataclasses import replace

from ..core import dims
from ..core.build import op
from ..core.constants import integers
from ..core.dims import Atom, Dim
from ..core.graph import Graph, Origin
from ..core.lengths import Lengths
from ..errors import CompileError
from ..limits import MAX_ROUNDS
from ..program import Boundary, Feeds, Guard, Input, Output, Program
from .index_limits import find_index_limits
from .inputs import InputMaker
from .read_nodes import NodeReader
from .source import Source


def read(
    source: Source,
    inputs: list[Input],
    sample: Feeds | None = None,
    boundary: Boundary = None,
    sample_anchors: int | None = None,
    hiding: int = 0,
) -> Program:
    facts: dict[Atom, Dim] = {}
    for _ in range(MAX_ROUNDS):
        graph = Graph(source.opsets, Lengths(facts))
        specs = [_with_rank(spec, sample or {}) for spec in inputs]
        program = Program(
            source, graph, specs, [], boundary, (0, 0), sample, sample_anchors, hiding
        )
        outputs = NodeReader(source, graph).read(InputMaker(program).declare())
        facts = _with_totals_pinned(graph.lengths.all_facts(), program)
        if not graph.lengths.found:
            break
    if program.mode == "grow":
        _require_free_rows(program)
    # Ties found in the last round allowed were used before they were in the inputs' shapes.
    unchecked = set(graph.lengths.found)
    graph.lengths.may_tie = lambda a, b: False
    program.outputs = [Output.whole(name, tensor) for name, tensor in outputs.items()]
    program.original = list(outputs.values())
    for atom, value in facts.items():
        if atom.args or atom in unchecked or not (isinstance(value, int) or dims.as_atom(value)):
            holds = op("Equal", integers(graph, dims.of(atom)), integers(graph, value))
            origin = Origin(-1, "the inputs", "lengths")
            program.guards.append(Guard(holds, origin, f"{atom.text} equals {value}"))
    find_index_limits(program)
    return program


def _with_rank(spec: Input, sample: Feeds) -> Input:
    """A copy. No rule applies to a tensor of unknown rank, so a sample's rank is taken."""
    if spec.declared is None and spec.dtype and spec.name in sample:
        return replace(spec, declared=(None,) * sample[spec.name].ndim)
    return replace(spec)


def _with_totals_pinned(facts: dict[Atom, Dim], program: Program) -> dict[Atom, Dim]:
    """A trace may write `anchors + queries` in as a number, though it declares both dynamic.

    That is a fixed-length export. Taking the sample's lengths lets the queries' be freed again.
    """
    pinned: dict[Atom, Dim] = {}
    for atom, value in facts.items() if program.mode == "query" else ():
        atoms, seen = dims.leaves(value), program.sample_lengths
        is_total = atoms and isinstance(value + dims.total(map(dims.of, atoms)), int)
        if is_total and atom in seen and dims.substitute(value, seen) == seen[atom]:
            pinned |= {other: seen[other] for other in atoms}
    return {atom: dims.substitute(value, pinned) for atom, value in facts.items()} | pinned


def _require_free_rows(program: Program) -> None:
    total = dims.total(program.rows)
    if all(map(dims.as_atom, program.rows)) and len(dims.leaves(total)) == 2:
        return
    shared = set(dims.leaves(total))
    for spec in program.inputs:
        for axis, dim in enumerate(spec.anchors.known_shape or () if spec.anchors else ()):
            if spec.role == "anchor" and shared.intersection(dims.leaves(dim)):
                raise CompileError(
                    f"Input {spec.name!r} has the growing axis too. Add --grow {spec.name}:{axis}."
                )
    raise CompileError(
        f"The graph needs the growing axis to have the length {total}, so it cannot grow. "
        "Export the model with that axis dynamic."
    )
