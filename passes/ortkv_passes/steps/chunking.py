"""Choose each query input's row axis, prove its rows independent, and free a fixed length."""

from __future__ import annotations

from ..core import dims, views
from ..core.dims import Atom, Dim
from ..core.flow import backward, restricted
from ..core.graph import Tensor, Type
from ..core.lengths import QUERIES
from ..core.marks import with_length
from ..core.rewrite import Rewrite
from ..core.topology import Topology
from ..program import Input, Output, Part, Program
from .rows import Mixed, Proof, one_row, prove


def prove_chunking(program: Program) -> None:
    topology = Topology(program.roots, lambda tensor: not tensor.on_queries)
    specs = [spec for spec in program.inputs if spec.queries is not None]
    joins = _joined_axes(program)
    candidates = {spec.name: _candidate_axes(spec, joins) for spec in specs}
    first_failure = None
    while True:
        chosen = [(s, axis) for s in specs if (axis := candidates[s.name][0]) is not None]
        try:
            if not chosen:
                raise Mixed("no query input has an axis of rows", [])
            proof = prove(topology, chosen)
            _describe_outputs(program, proof)
            break
        except Mixed as mixed:
            first_failure = first_failure or mixed
            open_choices = [name for name in mixed.owners if len(candidates[name]) > 1]
            if not open_choices:
                program.unchunkable = first_failure.reason
                _suggest_roles(program, first_failure)
                return
            candidates[open_choices[-1]].pop(0)
    groups = list(dict.fromkeys(proof.group(spec.name) for spec, _ in chosen))
    for spec, axis in chosen:
        spec.axis, spec.group = axis, groups.index(proof.group(spec.name))
    for part in (part for output in program.outputs for part in output.parts):
        if rows := proof.marks.get(part.tensor):
            part.group, part.axis = groups.index(proof.group(rows.owner)), rows.mark.axis
    _free_lengths(program, topology, proof)


def _joined_axes(program: Program) -> set[Dim]:
    """The lengths of query rows that the original graph appends to anchor rows."""
    found: set[Dim] = set()
    for node in Topology(program.original).nodes:
        if node.op == "concat" and any(t.varies and not t.on_queries for t in node.operands):
            found.update(t.shape[node.attrs["axis"]] for t in node.operands if t.on_queries)
    return found


def _candidate_axes(spec: Input, joins: set[Dim]) -> list[int | None]:
    """The likeliest first. None, for a setting that every chunk gets whole, may come last."""
    x = spec.queries
    if spec.axis is not None or x is None or x.known_shape is None:
        return [spec.axis]
    free = [axis for axis, dim in enumerate(x.shape) if x.graph.lengths.varies(dim) & QUERIES]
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


def _describe_outputs(program: Program, proof: Proof) -> None:
    """Chunks are put together by concatenation, so an output's rows must not be interleaved."""
    described = []
    for output in program.outputs:
        whole = output.named
        if whole in proof.stacked:
            if whole.node.attrs["outer"] != 1 or output.axis is not None:
                raise Mixed(f"output {output.name!r} interleaves its rows", [proof.stacked[whole]])
            output = Output(
                output.name, whole, [*map(Part, whole.node.operands)], whole.node.attrs["axis"]
            )
        for part in output.parts:
            rows = proof.marks.get(part.tensor)
            if part.tensor in proof.stacked or (rows and rows.mark.outer != 1):
                owner = rows.owner if rows else proof.stacked[part.tensor]
                raise Mixed(f"output {output.name!r} interleaves its rows", [owner])
        described.append(output)
    program.outputs = described


def _suggest_roles(program: Program, mixed: Mixed) -> None:
    """An anchor input with a row for each query was probably meant to be a query too."""
    lengths = [
        s.queries.known_shape or () for s in program.inputs if s.queries and s.name in mixed.owners
    ]
    tied = {
        dim for shape in lengths for dim in shape[-2:][:1] + shape[1:] if not isinstance(dim, int)
    }
    behind = {node.outputs[0] for node in Topology([mixed.meets] if mixed.meets else []).nodes}
    for spec in program.inputs:
        x = spec.anchors
        if spec.role == "anchor" and x and (x in behind or tied.intersection(x.known_shape or ())):
            program.notes.append(
                f"Input {spec.name!r} shares its rows with {mixed.owners[0]!r}. "
                f"If it changes between calls too, add --query {spec.name}."
            )


def _free_lengths(program: Program, topology: Topology, proof: Proof) -> None:
    """Build the query side again with a symbol for each group's fixed number of rows."""
    graph, rewrite = program.graph, Rewrite()
    counts: dict[str, Dim] = {}
    for spec in program.inputs:
        x = spec.queries
        if (
            x
            and spec.group is not None
            and spec.axis is not None
            and isinstance(x.shape[spec.axis], int)
        ):
            atom = Atom(f"{spec.name}[{spec.axis}] queries")
            count = counts.setdefault(proof.group(spec.name), dims.of(atom))
            kind = Type(x.dtype, with_length(x.shape, spec.axis, count))
            rewrite.tensors[x] = spec.queries = graph.input(spec.name, kind, x.varies)
            graph.lengths.declare(atom, spec.queries, spec.axis, x.varies)
            graph.lengths.of_inputs.append(atom)
            program.sample_lengths[atom] = x.shape[spec.axis]
    if not counts:
        return
    for node in topology.nodes:
        output, inputs = node.outputs[0], rewrite.inputs(node)
        rows = proof.marks.get(output)
        if rows is None or node.op == "input" or proof.group(rows.owner) not in counts:
            rewrite.record(node, rewrite.remake(node))
            continue
        count = counts[proof.group(rows.owner)]
        for index, mark in enumerate(backward(output, rows.mark) or ()):
            tensor: Tensor | None = node.inputs[index]
            if (
                tensor
                and mark
                and tensor not in proof.marks
                and (row := one_row(rewrite[tensor], mark))
            ):
                inputs[index] = views.repeat(row, mark.axis, mark.outer, count)
        all_rows = rows.mark.between(0, rows.mark.start * count)
        rewrite.record(node, restricted(node, inputs, all_rows, rewrite.lengths))
    program.replace_roots([rewrite[tensor] for tensor in program.roots])
