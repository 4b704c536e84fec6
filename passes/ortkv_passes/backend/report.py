"""What `explain` shows: the work moved into `prime`, the cache, and what stopped the split."""

from __future__ import annotations

from typing import Any

from ..core import dims
from ..core.dims import Atom, Dim
from ..core.graph import FLOATS, Tensor
from ..core.topology import Topology
from ..program import Program
from ..steps.cost import Costs
from ..steps.cut import Cut
from ..steps.schedule import schedule

_MAX_STOPS = 50


def typical_lengths(program: Program) -> dict[Atom, Dim]:
    """The sample's lengths. Failing that, a batch of one and a thousand or so rows."""
    lengths: dict[Atom, Dim] = {}
    for x in (t for spec in program.inputs for t in (spec.anchors, spec.queries) if t):
        for axis, dim in enumerate(x.known_shape or ()):
            if atom := dims.as_atom(dim):
                is_batch = axis == 0 and sum(d != 1 for d in x.shape) > 2 - (x.dtype not in FLOATS)
                lengths.setdefault(atom, 1 if is_batch else 1024)
    lengths |= program.sample_lengths
    if program.mode == "grow":
        lengths |= dict(
            zip(dims.leaves(program.rows[0]) + dims.leaves(program.rows[1]), (512, 1), strict=False)
        )
        lengths[Atom("the last rows")] = 1
    return lengths


class Report:
    def __init__(self, program: Program) -> None:
        self._program, self._lengths = program, typical_lengths(program)
        self._costs = Costs(self._lengths)
        self._flops = {"original": self._original_flops()}
        self.bytes_per_row = 0

    def _original_flops(self) -> int:
        return self._costs.flops(Topology(self._program.original).nodes)

    def measure(self, graph: str, topology: Topology) -> None:
        self._flops[graph] = self._costs.flops(topology.nodes)
        counts = [
            s.queries.shape[s.axis]
            for s in self._program.inputs
            if s.queries and s.group is not None and s.axis is not None
        ]
        if graph == "query" and counts:
            atoms = [atom for count in counts for atom in dims.leaves(count)]
            small, large = (
                _peak_bytes(topology, Costs(self._lengths | dict.fromkeys(atoms, n)))
                for n in (1024, 2048)
            )
            self.bytes_per_row = max((large - small) // 1024, 1)

    def entry(self, cache: dict[str, Tensor], cut: Cut) -> dict[str, Any]:
        program, sizes = self._program, dict(self._lengths)
        for buffer, slot in cut.slots.items():
            if slot.rows is not None:
                sizes[dims.leaves(buffer.shape[slot.axis])[0]] = self._costs.value(program.rows[0])
        notes = list(dict.fromkeys(program.notes))
        if len(program.stops) > _MAX_STOPS:
            notes.append(f"{len(program.stops) - _MAX_STOPS} more nodes stopped the split.")
        inputs = [x for spec in program.inputs for x in (spec.anchors, spec.queries) if x]
        used = {atom for x in inputs for dim in x.known_shape or () for atom in dims.leaves(dim)}
        return {
            "flops": self._flops,
            "lengths": {atom.text: self._costs.value(dims.of(atom)) for atom in sorted(used)},
            "cache_bytes": {name: Costs(sizes).bytes(x) for name, x in cache.items()},
            "stops": [
                {"node": origin.name, "op": origin.op, "reason": reason}
                for origin, reason in program.stops[:_MAX_STOPS]
            ],
            "notes": notes,
        }


def _peak_bytes(topology: Topology, costs: Costs) -> int:
    """The most that the query side holds at once, in our order."""
    order = [node for node in schedule(topology) if node.outputs[0].on_queries]
    last_read = {tensor: node for node in order for tensor in node.operands if tensor.on_queries}
    live = peak = 0
    for node in order:
        live += sum(map(costs.bytes, node.outputs))
        peak = max(peak, live)
        live -= sum(
            costs.bytes(t) for t in dict.fromkeys(node.operands) if last_read.get(t) is node
        )
    return peak
