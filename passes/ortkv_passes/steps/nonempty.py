"""Guards for the proofs that took an input to have at least one row."""

from __future__ import annotations

from ..core import dims
from ..core.build import op
from ..core.constants import integers
from ..core.graph import Origin
from ..program import Guard, Program


def guard_nonempty(program: Program) -> None:
    """Chunked inputs need none: a chunk always has a row."""
    graph = program.graph
    chunked = [
        spec.queries.shape[spec.axis]
        for spec in program.inputs
        if spec.queries and spec.group is not None and spec.axis is not None
    ]
    used = list(graph.lengths.used_nonempty)
    graph.lengths.presumed_nonempty = []  # later passes may assume nothing more
    for atoms in used:
        total = dims.total(map(dims.of, atoms))
        if total not in chunked and not any(set(other) < set(atoms) for other in used):
            holds = op("Greater", integers(graph, total), integers(graph, 0))
            program.guards.append(
                Guard(holds, Origin(-1, "the inputs", "lengths"), f"{total} is not 0")
            )
