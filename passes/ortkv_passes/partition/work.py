"""Estimates each graph's work and memory, for `explain` and for the size of a chunk."""

from collections.abc import Sequence
from dataclasses import replace

from ..ir import dims
from ..ir.dims import Atom, Dim
from ..ir.graph import FLOATS, Node
from ..ir.stage import Stage
from ..ir.topology import Topology
from ..program import Program
from ..rules.cost import Costs
from .grow import TAIL
from .schedule import in_order

_TYPICAL_ROWS, _TYPICAL_PROMPT = 1024, 512


def count_work(program: Program) -> Program:
    """Count the operations of each graph, and the working memory of one query row."""
    lengths = typical_lengths(program)
    flops = {"original": Costs(lengths).flops(Topology(program.original).nodes)}
    orders = {name: in_order(program.graph, entry) for name, entry in program.graphs.items()}
    flops |= {name: Costs(lengths).flops(order) for name, order in orders.items()}
    order = [node for node in orders["query"] if node.outputs[0].on_queries]
    atoms = [atom for spec in program.inputs for atom in dims.leaves(spec.chunked_rows or 0)]
    small, large = (
        _peak_bytes(order, Costs(lengths | dict.fromkeys(atoms, n * _TYPICAL_ROWS))) for n in (1, 2)
    )
    per_row = max((large - small) // _TYPICAL_ROWS, 1) if atoms else 0
    return replace(program, flops=flops, bytes_per_row=per_row)


def typical_lengths(program: Program) -> dict[Atom, Dim]:
    """The sample's lengths. Failing that, a batch of one and a thousand or so rows."""
    lengths: dict[Atom, Dim] = {}
    for x in (x for spec in program.inputs for x in spec.tensors):
        for axis, dim in enumerate(x.known_shape or ()):
            if atom := dims.as_atom(dim):
                is_batch = axis == 0 and sum(d != 1 for d in x.shape) > 2 - (x.dtype not in FLOATS)
                lengths.setdefault(atom, 1 if is_batch else _TYPICAL_ROWS)
    lengths |= program.sample_lengths
    if program.graph.lengths.stage(program.rows.old) is Stage.OLD_ROWS:
        old, new = (dims.leaves(rows)[0] for rows in program.rows)
        lengths |= {old: _TYPICAL_PROMPT, new: 1, TAIL: 1}
    return lengths


def _peak_bytes(order: Sequence[Node], costs: Costs) -> int:
    """The most that these nodes hold at once."""
    last_read = {tensor: node for node in order for tensor in node.operands if tensor.on_queries}
    live = peak = 0
    for node in order:
        live += sum(map(costs.bytes, node.outputs))
        peak = max(peak, live)
        live -= sum(
            costs.bytes(t) for t in dict.fromkeys(node.operands) if last_read.get(t) is node
        )
    return peak
