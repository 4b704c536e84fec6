"""Decides whether the queries may be run in chunks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ..ir import dims
from ..ir.dims import Atom, Dim
from ..ir.graph import Measure, Type
from ..ir.marks import with_length
from ..ir.rewrite import Rewrite
from ..ir.topology import Topology
from ..ops import quantisers
from ..program import Input, Output, Part, Program
from .rows import Mixed, Proof, prove, recount

Chosen = Sequence[tuple[Input, int]]
Result = TypeVar("Result")


def prove_chunking(program: Program) -> Program:
    """Choose each query input's row axis, and prove that no row affects another, or say why not.

    A fixed number of rows is then freed: `points[1, 2048, 3]  ->  points[1, Q, 3]`.
    """
    if program.grows:
        reason = "the rows of a step attend to each other; feed them as several steps"
        return replace(program, unchunkable=reason)
    topology = Topology(program.roots, lambda tensor: not tensor.on_queries)

    def attempt(chosen: Chosen) -> tuple[Chosen, Proof, list[Output]]:
        proof = prove(topology, chosen)
        return chosen, proof, [_by_parts(output, proof) for output in program.outputs]

    found = with_first_axes(program, candidate_axes(program), attempt)
    if isinstance(found, Mixed):
        notes = [*program.notes, *_suggested_roles(program, found)]
        return replace(program, unchunkable=found.reason, notes=notes)
    chosen, proof, outputs = found
    groups = list(dict.fromkeys(proof.group(spec.name) for spec, _ in chosen))

    def grouped(item: Any, owner: str, axis: int) -> Any:
        return replace(item, group=groups.index(proof.group(owner)), axis=axis)

    def described(part: Part) -> Part:
        rows = proof.marks.get(part.tensor)
        return grouped(part, rows.owner, rows.mark.axis) if rows else part

    chunked = {spec.name: grouped(spec, spec.name, axis) for spec, axis in chosen}
    inputs = [chunked.get(spec.name, spec) for spec in program.inputs]
    outputs = [replace(output, parts=[*map(described, output.parts)]) for output in outputs]
    return _with_free_lengths(replace(program, inputs=inputs, outputs=outputs), topology, proof)


def candidate_axes(program: Program) -> dict[str, list[int | None]]:
    """For each query input, the axes that may hold its rows."""
    joins = _joined_axes(program)
    return {spec.name: _candidate_axes(spec, joins) for spec in program.inputs if spec.queries}


def with_first_axes(
    program: Program,
    candidates: Mapping[str, list[int | None]],
    attempt: Callable[[Chosen], Result],
) -> Result | Mixed:
    """The result of the first choice of axes that works, or else why the likeliest failed."""
    left, first_failure = {name: list(axes) for name, axes in candidates.items()}, None
    specs = [spec for spec in program.inputs if spec.name in left]
    while True:
        chosen = [(s, axis) for s in specs if (axis := left[s.name][0]) is not None]
        try:
            if not chosen:
                raise Mixed("no query input has an axis of rows", [])
            return attempt(chosen)
        except Mixed as mixed:
            first_failure = first_failure or mixed.with_traceback(None)  # or it is a cycle
            open_choices = [name for name in mixed.owners if len(left[name]) > 1]
            if not open_choices:
                return first_failure
            left[open_choices[-1]].pop(0)


def _joined_axes(program: Program) -> set[Dim]:
    """The lengths of query rows that the original graph appends to anchor rows."""
    found: set[Dim] = set()
    for node in Topology(program.original).nodes:
        if node.op == "concat" and any(not (t.is_constant or t.on_queries) for t in node.operands):
            found.update(t.shape[node.attrs["axis"]] for t in node.operands if t.on_queries)
    return found


def _candidate_axes(spec: Input, joins: set[Dim]) -> list[int | None]:
    """The likeliest first. None, for a setting that every chunk gets whole, may come last."""
    x = spec.queries
    if spec.axis is not None or x is None or x.known_shape is None:
        return [spec.axis]
    free = [axis for axis, dim in enumerate(x.shape) if x.graph.lengths.on_queries(dim)]
    fixed = [axis for axis, dim in enumerate(x.shape) if isinstance(dim, int) and dim > 1]
    # Before the last axis, which usually holds features, and after the first, usually a batch.
    axes = sorted(
        free or fixed,
        key=lambda a: (x.shape[a] not in joins, a == x.rank - 1, a == 0 and x.rank > 2),
    )
    if x.rank > 2 and any(axis > 0 and x.shape[axis] in joins for axis in axes):
        axes = [axis for axis in axes if axis > 0]  # to chunk the batch instead would surprise
    if free or len(fixed) > 1:
        return [*axes]
    single = [x.rank - 2] if x.rank > 1 and x.shape[-2] == 1 and 1 in joins else []
    return [*single, *axes, None]


def _by_parts(output: Output, proof: Proof) -> Output:
    """Chunks are put together by concatenation, so an output's rows must not be interleaved."""
    whole, interleaved = output.named, f"output {output.name!r} interleaves its rows"
    if whole in proof.stacked:
        if whole.node.attrs["outer"] != 1 or output.axis is not None:
            raise Mixed(interleaved, [proof.stacked[whole]])
        parts = [*map(Part, whole.node.operands)]
        output = Output(output.name, whole, parts, whole.node.attrs["axis"])
    for part in output.parts:
        rows = proof.marks.get(part.tensor)
        if part.tensor in proof.stacked or (rows and rows.mark.outer != 1):
            raise Mixed(interleaved, [rows.owner if rows else proof.stacked[part.tensor]])
    return output


def _suggested_roles(program: Program, mixed: Mixed) -> Iterator[str]:
    """An anchor input with a row for each query was probably meant to be a query too."""
    lengths = [
        s.queries.known_shape or () for s in program.inputs if s.queries and s.name in mixed.owners
    ]
    tied = {
        dim for shape in lengths for dim in shape[-2:][:1] + shape[1:] if not isinstance(dim, int)
    }
    shapes = [x.known_shape or () for spec in program.inputs for x in spec.tensors]
    tied = {dim for dim in tied if any(shape[:1] != (dim,) for shape in shapes)}  # or it is a batch
    meets = [mixed.meets] if mixed.meets else []
    if quantisers.stopped(program):  # They meet for that reason, whatever their roles are.
        meets = []
        yield quantisers.ADVICE
    behind = {node.outputs[0] for node in Topology(meets).nodes}
    for spec in program.inputs:
        x = spec.anchors
        if spec.role == "anchor" and x and (x in behind or tied.intersection(x.known_shape or ())):
            yield (
                f"Input {spec.name!r} shares its rows with {mixed.owners[0]!r}. "
                f"If it changes between calls too, add --query {spec.name}."
            )


def _with_free_lengths(program: Program, topology: Topology, proof: Proof) -> Program:
    """Build the query side again with a symbol for each group's fixed number of rows."""
    graph, rewrite, seen = program.graph, Rewrite(), dict(program.sample_lengths)
    counts: dict[str, Dim] = {}
    for spec in program.inputs:
        if (x := spec.queries) and spec.axis is not None and isinstance(spec.chunked_rows, int):
            atom = Atom(f"{spec.name}[{spec.axis}] queries")
            count = counts.setdefault(proof.group(spec.name), dims.of(atom))
            kind = Type(x.dtype, with_length(x.shape, spec.axis, count))
            rewrite.tensors[x] = graph.input(spec.name, kind, x.causes)
            graph.declare(atom, Measure(rewrite[x], spec.axis), x.causes)
            graph.lengths.of_inputs.append(atom)
            seen[atom] = spec.chunked_rows
    if not counts:
        return program
    recount(topology, proof, counts, rewrite)
    specs = [
        replace(spec, queries=spec.queries and rewrite[spec.queries]) for spec in program.inputs
    ]
    program = program.rewritten(lambda roots: [rewrite[tensor] for tensor in roots])
    return replace(program, inputs=specs, sample_lengths=seen)
