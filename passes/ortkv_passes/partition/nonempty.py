"""Guards for the proofs that took an input to have at least one row."""

from dataclasses import replace

from ..ir import dims
from ..program import Guard, Program


def guard_nonempty(program: Program) -> Program:
    """Add a guard for each length that a proof took to be above 0. A chunk always has a row."""
    graph, guards = program.graph, list(program.guards)
    chunked = [spec.chunked_rows for spec in program.inputs]
    used = list(graph.lengths.used_nonempty)
    graph.lengths.presumed_nonempty = []  # later passes may assume nothing more
    for atoms in used:
        total = dims.total(map(dims.of, atoms))
        if total not in chunked and not any(set(other) < set(atoms) for other in used):
            guards.append(Guard.on_lengths(graph, "Greater", total, 0, f"{total} is not 0"))
    needs_rows = any(dims.total(map(dims.of, atoms)) in chunked for atoms in used)
    needs_rows |= any(dims.of(atom) in chunked for atom in graph.lengths.copied_at_zero)
    if program.unchunkable and not program.grows:
        alone = (dims.of(atoms[0]) for atoms in used if len(atoms) == 1)
        needs_rows |= any(map(graph.lengths.on_queries, alone))
    return replace(program, guards=guards, needs_rows=needs_rows)
