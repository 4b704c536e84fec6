"""The query graph for one chunk of each group's rows: what it adds to sums, and what it gives."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...ir import dims, views
from ...ir.build import all_true
from ...ir.constants import iota
from ...ir.dims import Atom, Dim
from ...ir.graph import INT64, Graph, Measure, Tensor, Type
from ...ir.marks import with_length
from ...ir.rewrite import Rewrite
from ...ir.stage import Causes
from ...ir.topology import Topology
from ...program import Program
from ..chunking import Chosen
from ..rows import Mixed, Proof, at_inputs, recount
from . import meetings  # noqa: F401  (it registers rules)
from .pool import Pool, Share, Sum


class Group(NamedTuple):
    """Inputs that are cut together, as a chunk of them, and where in all the rows that lies."""

    inputs: dict[str, Tensor]
    axes: dict[str, int]
    total: Dim
    rows: Dim
    first: Dim


@dataclass(frozen=True)
class ChunkedQuery:
    groups: Sequence[Group]
    sums: dict[Sum, list[Sequence[Tensor]]]  # and what each of its shares adds
    results: dict[str, tuple[list[Tensor], int | None]]  # pieces, and the axis that joins them
    guards: list[tuple[str, Tensor]]


def in_chunks(program: Program, chosen: Chosen) -> ChunkedQuery:
    """Raises `Mixed` if rows meet in another way than through sums."""
    query, pool = program.graphs["query"], Pool(proof := at_inputs(chosen))
    parts = {p.name: None for o in program.outputs for p in o.parts if p.name in query.outputs}
    roots = {name: query.outputs[name] for name in parts}
    for guard in program.guards:
        checked = query.outputs[guard.name]
        roots[guard.name] = guard.holds if checked.on_queries else checked
    pooled = dict(zip(roots, pool.run([*roots.values()]), strict=True))
    topology, sums = pool.needed([*pooled.values()])
    groups, rewrite = _groups(proof, chosen), Rewrite()
    for spec, _ in chosen:
        rewrite.tensors[spec.tensors[-1]] = groups[proof.group(spec.name)].inputs[spec.name]
    for node in topology.nodes:
        if node.op == "iota" and (rows := proof.marks.get(node.outputs[0])):
            group = groups[proof.group(rows.owner)]
            start = node.attrs["start"] + group.first
            rewrite.tensors[node.outputs[0]] = iota(program.graph, start, group.rows)
        if owners := [
            proof.marks[x].owner for x in node.needs if x.op != "input" and x in proof.marks
        ]:
            raise Mixed(f"{node.origin} reads a length that only the rows show", owners)
    recount(topology, proof, {key: group.rows for key, group in groups.items()}, rewrite)

    def chunk_of(share: Share) -> list[Tensor]:
        operands = [rewrite[x] for x in share.operands]
        for index, mark in share.fillers.items():
            count = groups[proof.group(share.owner or "")].rows
            operands[index] = views.repeat(operands[index], mark.axis, mark.outer, count)
        return operands

    def added(each: Sum) -> Iterator[Sequence[Tensor]]:
        """A graph adds to a sum once, so shares of one group go together."""
        program.graph.origin, by_group = each.origin, defaultdict(list)
        for share in each.shares:
            by_group[share.owner and proof.group(share.owner)].append(chunk_of(share))
        for shares in by_group.values():
            pairs = zip(zip(*shares, strict=True), each.axes, strict=True)
            yield each.partial(*(x[0] if a is None else views.concat(x, a) for x, a in pairs))

    pieces = {name: [rewrite[x] for x in _pieces(proof, pooled[name])] for name in roots}
    once = [x for name in parts for x in _pieces(proof, pooled[name]) if x not in proof.marks]
    once += [x for each in sums for s in each.shares if not s.owner for x in s.operands]
    _require_no_chunk([rewrite[x] for x in once], groups.values())
    return ChunkedQuery(
        [*groups.values()],
        {each: [*added(each)] for each in sums},
        {name: (pieces[name], _joining_axis(pool, name, pooled[name])) for name in parts},
        [(guard.name, all_true(x)) for guard in program.guards for x in pieces[guard.name]],
    )


def _require_no_chunk(tensors: Sequence[Tensor], groups: Iterable[Group]) -> None:
    """One that read even a length off a chunk would be given, or added, once for each chunk."""
    chunks = {x.node for group in groups for x in group.inputs.values()}
    if not chunks.isdisjoint(Topology(tensors).nodes):
        raise Mixed("a length is known only from a chunk's rows", [])


def scalar_input(graph: Graph, causes: Causes) -> Measure:
    return Measure(graph.input("length", Type(INT64, ()), causes), None)


def _groups(proof: Proof, chosen: Chosen) -> dict[str, Group]:
    groups: dict[str, Group] = {}
    for spec, axis in chosen:
        x, key = spec.tensors[-1], proof.group(spec.name)
        graph, total = x.graph, x.shape[axis]
        if key not in groups:
            atoms = [Atom(f"{what} of a chunk of {key}[{axis}]") for what in ("rows", "first row")]
            counts = [graph.declare(a, scalar_input(graph, x.causes), x.causes) for a in atoms]
            groups[key] = Group({}, {}, total, *counts)
        group = groups[key]
        if total != group.total or not (isinstance(total, int) or dims.as_atom(total)):
            raise Mixed(f"{spec.name!r} and {key!r} have different numbers of rows", [spec.name])
        kind = Type(x.dtype, with_length(x.shape, axis, group.rows))
        group.inputs[spec.name], group.axes[spec.name] = (
            graph.input(spec.name, kind, x.causes),
            axis,
        )
    return groups


def _pieces(proof: Proof, x: Tensor) -> Iterator[Tensor]:
    for piece in x.node.operands if x in proof.stacked else ():
        yield from _pieces(proof, piece)
    if x not in proof.stacked:
        yield x


def _joining_axis(pool: Pool, name: str, x: Tensor) -> int | None:
    """Chunks are put together by concatenation, so an output's rows must not be interleaved."""
    proof = pool.proof
    marks = [proof.marks[piece].mark for piece in _pieces(proof, x) if piece in proof.marks]
    marks += [views.concat_mark(x)] if x in proof.stacked else []
    if any(mark[:2] != (pool.axis(x), 1) for mark in marks):
        raise Mixed(f"output {name!r} interleaves its rows", [])
    return pool.axis(x)
