"""Estimates each graph's work and memory, for `explain` and for the size of a chunk."""

from collections.abc import Container, Sequence
from dataclasses import replace

from ..ir import dims
from ..ir.dims import Atom, Dim
from ..ir.graph import FLOATS, LEAVES, Node, Tensor
from ..ir.stage import Stage
from ..ir.topology import Topology
from ..ops.tiling.loop import Sizes, in_loops, in_tiles, tile_sizes
from ..program import Program
from ..rules.cost import Costs
from .grow import TAIL
from .schedule import in_order

_TYPICAL_ROWS, _TYPICAL_PROMPT = 1024, 512
_FLOPS_IN_A_CALL = 150_000  # what a product does in the time that it takes to start a node
TILE_BYTES = 8 << 20  # of the largest tensor in a loop


def count_work(program: Program) -> Program:
    """Count the operations of each graph, and the working memory of one query row."""
    lengths = typical_lengths(program)
    flops = {"original": Costs(lengths).flops(Topology(program.original).nodes)}
    orders = {name: in_order(program.graph, entry) for name, entry in program.graphs.items()}
    flops |= {name: Costs(lengths).flops(order) for name, order in orders.items()}
    atoms, entry = _chunked_atoms(program), program.graphs["query"]
    with program.graph.measuring(entry.measures):
        entry = entry.with_outputs(tiled(program, [*entry.outputs.values()], TILE_BYTES))
    order = [node for node in in_order(program.graph, entry) if node.outputs[0].on_queries]
    looped = in_loops(order)  # a tile is no larger in a larger chunk
    small, large = (
        peak_bytes(order, looped, Costs(lengths | dict.fromkeys(atoms, n * _TYPICAL_ROWS)))
        for n in (1, 2)
    )
    per_row = max((large - small) // _TYPICAL_ROWS, 1) if atoms else 0
    return replace(program, flops=flops, bytes_per_row=per_row)


def estimated_work(program: Program) -> dict[str, int]:
    """For a finished program: each graph's products and all else that it does, in FLOPs."""
    orders = {name: in_order(program.graph, entry) for name, entry in program.graphs.items()}
    work = {}
    for name, flops in program.flops.items():
        nodes = orders[name] if name in orders else Topology(program.original).nodes
        costs = Costs(lengths := typical_lengths(program))
        all_rows = {size: costs.value(rows) for size, rows in tile_sizes(nodes).items()}
        calls = sum(node.op not in LEAVES and not node.outputs[0].is_constant for node in nodes)
        work[name] = flops + Costs(lengths | all_rows).other_work(nodes) + _FLOPS_IN_A_CALL * calls
    return work


def tiled(program: Program, roots: list[Tensor], tile_bytes: int) -> list[Tensor]:
    """With loops around large intermediates."""
    sizes = sizes_to_judge_by(program)
    return in_tiles(roots, sizes, tile_bytes) if sizes else roots


def sizes_to_judge_by(program: Program) -> Sizes | None:
    """None for a growing cache, whose steps the runtime bounds itself."""
    if program.grows:
        return None
    batches = [atom for atom, length in _lengths_by_axis(program).items() if length == 1]
    in_passes = [atom for rows in program.chunk_rows for atom in dims.leaves(rows)]
    return Sizes(batches, [*_chunked_atoms(program), *in_passes])


def _chunked_atoms(program: Program) -> list[Atom]:
    return [atom for spec in program.inputs for atom in dims.leaves(spec.chunked_rows or 0)]


def _lengths_by_axis(program: Program) -> dict[Atom, Dim]:
    lengths: dict[Atom, Dim] = {}
    for x in (x for spec in program.inputs for x in spec.tensors):
        for axis, dim in enumerate(x.known_shape or ()):
            if atom := dims.as_atom(dim):
                is_batch = axis == 0 and sum(d != 1 for d in x.shape) > 2 - (x.dtype not in FLOATS)
                lengths.setdefault(atom, 1 if is_batch else _TYPICAL_ROWS)
    return lengths


def typical_lengths(program: Program) -> dict[Atom, Dim]:
    """The sample's lengths. Failing that, a batch of one and a thousand or so rows."""
    lengths = _lengths_by_axis(program)
    lengths |= program.sample_lengths
    if program.graph.lengths.stage(program.rows.old) is Stage.OLD_ROWS and not program.stream:
        old, new = (dims.leaves(rows)[0] for rows in program.rows)
        lengths |= {old: _TYPICAL_PROMPT, new: 1, TAIL: 1}
    return lengths


def peak_bytes(order: Sequence[Node], looped: Container[Node], costs: Costs) -> int:
    """The most that these nodes hold at once."""
    last_read = {tensor: node for node in order for tensor in node.operands if tensor.on_queries}
    live = peak = 0

    def size(x: Tensor) -> int:
        return 0 if x.node in looped else costs.bytes(x)

    for node in order:
        live += sum(map(size, node.outputs))
        peak = max(peak, live)
        live -= sum(size(t) for t in dict.fromkeys(node.operands) if last_read.get(t) is node)
    return peak
