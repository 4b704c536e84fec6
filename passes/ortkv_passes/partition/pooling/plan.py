"""Divides a chunked query into graphs: for each round of sums, one on chunks and one on totals."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from ortkv_format import manifest as schema

from ...ir import dims
from ...ir.build import cast, op
from ...ir.dims import Atom
from ...ir.graph import FLOAT, HALVES, Measure, Node, Tensor, Type
from ...ir.rewrite import Rewrite
from ...ir.topology import Topology
from ...program import EntryPoint, Program
from ...rules.cost import Costs, entries
from ..chunking import Chosen, candidate_axes, with_first_axes
from ..cut import is_worth_storing
from ..rows import Mixed
from ..schedule import in_order
from ..work import peak_bytes, typical_lengths
from .chunked import ChunkedQuery, Group, in_chunks, scalar_input
from .keeping import to_keep
from .pool import varies

_ONCE = -1
_MANY_ROWS = 4096  # in a fixed axis that is worth passes, although the batch can be chunked


def plan_row_passes(program: Program) -> Program:
    """Add graphs that run rows in chunks although they meet, if they do so only through sums.

    y = x - ReduceMean(x)  ->  pass 1: total += ReduceSum(x);  once: m = total / n;  pass 2: x - m
    """
    candidates = _candidates(program)
    if all(axes[0] is None for axes in candidates.values()) or not _results(program):
        return program

    def attempt(chosen: Chosen) -> Program:
        with program.graph.measuring(program.graphs["query"].measures):
            chunked = in_chunks(program, chosen)
        if not (chunked.sums or program.unchunkable):
            raise Mixed("nothing is gained", [])
        return _Planner(program, chunked).planned()

    found = with_first_axes(program, candidates, attempt)
    if isinstance(found, Mixed):
        deeper = program.unchunkable and found.owners and found.reason.startswith("node")
        return replace(program, unchunkable=found.reason) if deeper else program
    return found


def _results(program: Program) -> list[Tensor]:
    return [part.tensor for o in program.outputs for part in o.parts if part.tensor.on_queries]


def _candidates(program: Program) -> dict[str, list[int | None]]:
    """Where only a batch could be chunked, the points of each of its entries may yet be."""
    if program.grows:
        return {}
    found = candidate_axes(program)
    for spec in program.inputs if program.unchunkable is None else ():
        if (x := spec.queries) is not None:
            is_batch = spec.group is not None and spec.axis == 0 and x.rank > 2
            others = range(1, x.rank) if is_batch else ()
            long = [a for a in others if not isinstance(n := x.shape[a], int) or n >= _MANY_ROWS]
            found[spec.name] = [*long, None]
    return found


class _Turn(NamedTuple):
    """When a tensor can be computed. Turns run in this order."""

    sums: int  # how many rounds of them it waits for
    group: int  # or _ONCE


_FIRST = _Turn(0, _ONCE)


@dataclass
class _Work:
    outputs: dict[str, Tensor] = field(default_factory=dict)
    keeps: list[str] = field(default_factory=list)
    adds: list[int] = field(default_factory=list)
    gives: list[str] = field(default_factory=list)
    reads: Sequence[Tensor] = ()  # what other turns keep for it


class _Planner:
    def __init__(self, program: Program, chunked: ChunkedQuery) -> None:
        self._program, self._graph, self._chunked = program, program.graph, chunked
        self._query, self._names = program.graphs["query"], program.unused_names()
        self._work: dict[_Turn, _Work] = defaultdict(_Work)
        self._turns: dict[Node, _Turn] = {}
        self._kept: dict[Tensor, str] = {}
        self._totals = {x: self._names.numbered("total") for s in chunked.sums for x in s.totals}
        self._rows, self._first = map(self._names.plain, ("chunk_rows", "first_row"))
        self._measures = dict(self._query.measures)
        self._lengths = self._measure_whole_inputs()
        typical = typical_lengths(program)
        self._chunk_lengths = {
            dims.leaves(group.rows)[0]: Costs(typical).value(group.total)
            for group in chunked.groups
        }
        self._costs = Costs(typical | self._chunk_lengths)
        for index, group in enumerate(chunked.groups):
            for x in self._inputs_of(group).values():
                self._turns[x.node] = _Turn(0, index)

    def planned(self) -> Program:
        program, chunked = self._program, self._chunked
        graphs, order = dict(program.graphs), list[schema.Pass]()
        with self._graph.measuring(self._measures):
            results = self._assign()
            self._keep_rows()
            self._keep_values()
            for turn, work in sorted(self._work.items()):
                name, group = f"pass_{len(order) + 1}", None if turn.group == _ONCE else turn.group
                graphs[name], reads = self._entry(turn)
                lists = tuple(work.keeps), tuple(work.adds), tuple(work.gives)
                order.append(schema.Pass(name, group, reads, *lists))
        passes = schema.Passes(
            tuple(
                self._described(group, [graphs[p.graph] for p in order if p.group == index])
                for index, group in enumerate(chunked.groups)
            ),
            tuple(order),
            tuple(
                schema.Sum(s.merge, tuple(self._totals[x] for x in s.totals), s.origin.name)
                for s in chunked.sums
            ),
            results,
            {name: place for name, (_, place) in self._lengths.items()},
            self._first,
            self._rows,
        )
        return replace(
            program,
            graphs=graphs,
            passes=passes,
            chunk_rows=[group.rows for group in chunked.groups],
            sample_lengths={**program.sample_lengths, **self._chunk_lengths},
        )

    def _measure_whole_inputs(self) -> dict[str, tuple[Tensor, schema.InputAxis]]:
        """No graph sees the whole of an input that is cut, so its lengths come as numbers."""
        cut = {self._query.inputs[name]: name for g in self._chunked.groups for name in g.inputs}
        found = {}
        for atom, (x, axis) in {**self._graph.measures, **self._measures}.items():
            if x in cut and axis is not None:
                causes = self._graph.lengths.causes_of[atom]
                given = self._measures[atom] = scalar_input(self._graph, causes)
                found[self._names.numbered("length")] = given.tensor, schema.InputAxis(cut[x], axis)
        return found

    def _inputs_of(self, group: Group) -> dict[str, Tensor]:
        rows, first = (self._graph.measures[dims.leaves(n)[0]].tensor for n in group[-2:])
        return {**group.inputs, self._rows: rows, self._first: first}

    def _turn(self, tensors: Iterable[Tensor]) -> _Turn:
        def latest(operands: Iterable[Tensor]) -> _Turn:
            turns = [_FIRST, *(self._turns.get(x.node, _FIRST) for x in operands)]
            return _Turn(*map(max, zip(*turns, strict=True)))

        for node in Topology(tensors, lambda x: x.node in self._turns).nodes:
            self._turns[node] = latest([*node.operands, *node.needs])
        return latest(tensors)

    def _assign(self) -> dict[str, schema.Pieces]:
        """Give each sum's shares, each result's pieces and each guard to its earliest turn."""
        for index, (each, shares) in enumerate(self._chunked.sums.items()):
            turns = [*map(self._turn, shares)]
            for turn, partials in zip(turns, shares, strict=True):
                names = (self._totals[total] for total in each.totals)
                self._work[turn].outputs.update(zip(names, partials, strict=True))
                self._work[turn].adds.append(index)
            after = _Turn(max(turns).sums + 1, _ONCE)
            self._turns.update({total.node: after for total in each.totals})
        results = {}
        for name, (pieces, axis) in self._chunked.results.items():
            given = tuple(self._names.numbered("piece") for _ in pieces)
            for piece, x in zip(given, pieces, strict=True):
                work = self._work[self._turn([x])]
                work.outputs[piece] = x
                work.gives.append(piece)
            results[name] = schema.Pieces(given, axis)
        for name, holds in self._chunked.guards:
            outputs = self._work[self._turn([holds])].outputs
            outputs[name] = op("And", outputs[name], holds) if name in outputs else holds
            self._turn([outputs[name]])
        return results

    def _keep(self, x: Tensor, turn: _Turn) -> None:
        if x not in self._kept:
            name = self._kept[x] = self._names.numbered("kept")
            self._work[turn].outputs[name] = x
            self._work[turn].keeps.append(name)

    def _is_value(self, x: Tensor, before: float = math.inf) -> bool:
        """The same for all chunks, and so computed once, `before` that round of sums."""
        sums, group = self._turns[x.node]
        computed = varies(x) and x.op != "input" and x.known_shape is not None
        return group == _ONCE and sums < before and computed and is_worth_storing(x)

    def _keep_rows(self) -> None:
        computed: dict[Node, _Turn] = {}

        def is_given(x: Tensor) -> bool:
            return x.op == "input" or self._turns[x.node].group == _ONCE

        for turn in sorted(turn for turn in self._work if turn.group != _ONCE):
            roots = [*self._work[turn].outputs.values()]
            earlier = Topology(roots, lambda x: is_given(x) or x.node in computed).given
            wanted = [x for x in earlier if not is_given(x)]
            for x in to_keep(wanted, self._kept, is_given, self._costs):
                self._keep(x, computed[x.node])
            topology = Topology(roots, lambda x: x in self._kept or self._is_value(x))
            self._work[turn].reads = topology.given
            computed.update({n: turn for n in topology.nodes if not is_given(n.outputs[0])})
            for x in filter(self._is_value, topology.given):
                self._keep(x, self._turns[x.node])

    def _keep_values(self) -> None:
        """The last turn first, since it adds to what the earlier ones must keep."""
        for sums in range(max(self._work).sums, -1, -1):
            if work := self._work.get(_Turn(sums, _ONCE)):
                is_earlier = partial(self._is_value, before=sums)
                work.reads = Topology(work.outputs.values(), is_earlier).given
                for x in work.reads:
                    self._keep(x, self._turns[x.node])

    def _entry(self, turn: _Turn) -> tuple[EntryPoint, tuple[str, ...]]:
        """The turn's graph, and the names of the totals and kept tensors that it reads."""
        graph, work, rewrite, carried = self._graph, self._work[turn], Rewrite(), {}
        for x in work.reads:
            carried[self._kept[x]] = graph.input("kept", Type(_held_as(x), x.shape), x.causes)
            rewrite.tensors[x] = cast(carried[self._kept[x]], x.dtype)
        outputs = dict(zip(work.outputs, rewrite.run([*work.outputs.values()]), strict=True))
        outputs |= {name: _widened(outputs[name]) for name in work.keeps}
        read = {node.outputs[0] for node in Topology(outputs.values()).nodes}
        carried |= {name: x for x, name in self._totals.items() if x in read}
        own = {} if turn.group == _ONCE else self._inputs_of(self._chunked.groups[turn.group])
        cut = {name for group in self._chunked.groups for name in group.inputs}
        inputs = {name: x for name, x in self._query.inputs.items() if name not in cut} | carried
        inputs |= {name: x for name, x in own.items() if x in read and x.shape}
        measures = self._measures | {
            atom: Measure(x, axis)
            for name, x in inputs.items()
            if name not in self._query.inputs or name in own
            for axis, dim in enumerate(x.shape)
            if (atom := dims.as_atom(dim)) and not atom.args
        }
        scalars = own | {name: x for name, (x, _) in self._lengths.items()}
        with graph.measuring(measures):
            needed = _inputs_behind(outputs.values())
        inputs |= {name: x for name, x in scalars.items() if x in needed}
        if not needed <= {*inputs.values()}:
            raise Mixed("a length is known in one pass only", [])
        defaults = {name: w for name, w in self._query.defaults.items() if name in inputs}
        return EntryPoint(inputs, outputs, defaults, measures), tuple(carried)

    def _described(self, group: Group, graphs: Sequence[EntryPoint]) -> schema.RowGroup:
        def with_rows(node: Node) -> bool:
            return dims.mentions(dims.product(node.outputs[0].known_shape or ()), group.rows)

        orders = ([*filter(with_rows, in_order(self._graph, entry))] for entry in graphs)
        peak = max((peak_bytes(order, (), self._costs) for order in orders), default=0)
        size = self._costs.value(entries(next(iter(group.inputs.values()))))
        return schema.RowGroup(group.axes, max(peak // max(size, 1), 1))


def _held_as(x: Tensor) -> int:
    """The CPU provider keeps 16-bit intermediates in float32, where they may be larger."""
    return FLOAT if x.dtype in HALVES else x.dtype


def _widened(x: Tensor) -> Tensor:
    return x.source if x.op == "Cast" and x.source.dtype == _held_as(x) else cast(x, _held_as(x))


def _inputs_behind(outputs: Iterable[Tensor]) -> set[Tensor]:
    """Also those from which any length is read, since spelling a view may need it."""
    nodes = Topology(outputs).nodes
    shapes = {x.known_shape or () for node in nodes for x in node.outputs}
    atoms: set[Atom] = {atom for shape in shapes for dim in shape for atom in dims.leaves(dim)}
    measured = Topology(nodes[0].graph.measures[atom].tensor for atom in atoms).nodes
    return {node.outputs[0] for node in (*nodes, *measured) if node.op == "input"}
