"""Describes a program in the records of the bundle format."""

from collections.abc import Mapping
from typing import Any

from onnx import helper

from ortkv_format import manifest as schema
from ortkv_format.manifest import ANY_RANK, FORMAT, Length, Manifest

from ..ir import dims
from ..ir.dims import Dim
from ..ir.graph import Graph, Tensor
from ..ir.infer import describe_type
from ..ir.stage import Stage
from ..lower.compressed import TOKEN_AXIS
from ..partition.batch import find_batch
from ..partition.cut import in_prime
from ..partition.work import estimated_work, typical_lengths
from ..program import Carried, Output, Program, Slot
from ..rules.cost import Costs

_MAX_STOPS = 50


def describe(program: Program) -> Manifest:
    """The manifest of a finished program, but for the digests of its files."""
    boundary, splits = program.reading.boundary, any(s.role == "split" for s in program.inputs)
    names = {x: name for entry in program.graphs.values() for name, x in entry.inputs.items()}
    return Manifest(
        format=FORMAT,
        fingerprint="",
        files={},
        target=program.target.name,
        graphs={name: f"{name}.onnx" for name in (*program.graphs, "whole")},
        inputs=describe_inputs(program),
        cache=(
            *(_cache_tensor(program, x, slot) for x, slot in program.cache.items()),
            *(_carried_tensor(x, each) for x, each in program.carried.items()),
        ),
        outputs=tuple(_output(program, output) for output in program.outputs),
        chunking=schema.Chunking(
            not program.unchunkable, program.unchunkable, program.bytes_per_row, program.needs_rows
        ),
        boundary=schema.Boundary(None, *boundary)
        if isinstance(boundary, tuple)
        else None
        if boundary is None
        else schema.Boundary(boundary),
        anchors=program.anchors if splits else None,
        guards=tuple(schema.Guard(g.name, g.origin.name, g.assumes) for g in program.guards),
        controls={key: names[x] for key, x in program.controls.items() if key != "kept"},
        kept=names[program.controls["kept"]] if "kept" in program.controls else None,
        shape_controls={key: names[x] for key, x in program.shape_controls.items()},
        replayable=program.replayable,
        precision=_coarsest(program),
        attention=tuple(program.attention),
        passes=program.passes,
        stream=program.stream,
        editing=_editing(program),
        report=_report(program),
    )


def describe_inputs(program: Program) -> tuple[schema.Input, ...]:
    def taken(x: Tensor | None, columns: int | None) -> schema.Shape | None:
        if x is None:
            return None
        return ANY_RANK if x.known_shape is None else _shape(x, {columns: None})

    def limit(dim: Dim | None) -> int | str | None:
        length = None if dim is None else _length(program.graph, dim)
        return None if isinstance(length, tuple) else length

    return tuple(
        schema.Input(
            spec.name,
            dtype_name(spec.dtype),
            spec.declared,
            spec.role,
            taken(spec.anchors, spec.columns),
            taken(spec.queries, spec.columns),
            spec.axis,
            spec.group,
            spec.columns,
            optional=spec.name in program.source.optional_inputs,
            index_limit=limit(spec.index_limit),
        )
        for spec in program.inputs
    )


def token_tensors(program: Program) -> set[str]:
    """The cache tensors that compression may shorten, so that their token axis is left free."""
    return {name for pair in program.attention for name in (pair.keys, pair.values)}


def dtype_name(dtype: int) -> str | None:
    return helper.tensor_dtype_to_np_dtype(dtype).name if dtype else None


def _length(graph: Graph, dim: Dim) -> Length:
    """An integer, a symbol or a product. None for what only the graph can work out."""
    if isinstance(dim, int):
        return dim
    (monomial, coefficient), *others = dim.terms
    if others or any(atom not in graph.lengths.of_inputs for atom in monomial):
        return None
    factors: list[int | str] = [atom.text for atom in monomial]
    factors += [coefficient] * (coefficient != 1)
    return factors[0] if len(factors) == 1 else tuple(factors)


def _shape(x: Tensor, instead: Mapping[int | None, Length]) -> schema.Shape:
    return tuple(instead.get(axis, _length(x.graph, dim)) for axis, dim in enumerate(x.shape))


def _cache_tensor(program: Program, x: Tensor, slot: Slot) -> schema.CacheTensor:
    lengths: dict[int | None, Length] = {}
    if slot.rows:
        lengths[slot.axis] = None if slot.window else _length(x.graph, program.rows.old)
    if slot.name in token_tensors(program):
        lengths[TOKEN_AXIS] = None
    return schema.CacheTensor(
        slot.name,
        None if x.known_shape is None else _shape(x, lengths),
        "write" if slot.in_place else "append" if slot.rows else "fixed",
        schema.Encoding(dtype_name(x.dtype)),
        schema.Growth(slot.axis, slot.rows_name, slot.window) if slot.rows else None,
    )


def _carried_tensor(x: Tensor, each: Carried) -> schema.CacheTensor:
    encoding = schema.Encoding(dtype_name(x.dtype))
    return schema.CacheTensor(each.name, _shape(x, {}), "replace", encoding, next=each.next_name)


def _output(program: Program, output: Output) -> schema.Output:
    declared = next(o for o in program.source.proto.graph.output if o.name == output.name)
    (dtype, shape, _), rows = describe_type(declared.type), output.step_rows
    parts = tuple(
        schema.Part(
            "prime" if in_prime(p.tensor) else "query", p.name, p.group, p.axis, p.anchor_rows
        )
        for p in output.parts
    )
    return schema.Output(
        output.name,
        dtype_name(dtype or output.named.dtype),
        shape,
        parts,
        output.axis,
        random=any(part.tensor.is_random for part in output.parts),
        layout=schema.RowLayout(rows.axis, _length(program.graph, rows.outer)) if rows else None,
    )


def _editing(program: Program) -> schema.Editing:
    batch, graph = find_batch(program), program.graph
    symbol, axes, reason = None, {}, batch if isinstance(batch, str) else None
    if not isinstance(batch, str):
        symbol = dims.leaves(batch.size)[0].text
        for name, mark in batch.marks.items():
            axes[name] = schema.BatchAxis(mark.axis, _length(graph, mark.outer))
    if any(place.periods is None for place in axes.values()):
        symbol, axes, reason = None, {}, "the batch is folded under a length that varies"
    guesses = any(guard.guess is not None and guard.holds.fill is None for guard in program.guards)
    causal = not guesses and all(spec.columns is None for spec in program.inputs)
    return schema.Editing(symbol, reason, axes, causal, all(map(_joins, program.outputs)))


def _joins(output: Output) -> bool:
    """An attention map does not: it has a column for each row too."""
    x, rows = output.named, output.step_rows
    others = [dim for axis, dim in enumerate(x.shape) if axis != rows.axis] if rows else []
    stages = map(x.graph.lengths.stage, [*others, rows.outer] if rows else [])
    return not x.is_random and all(stage < Stage.OLD_ROWS for stage in stages)


def _coarsest(program: Program) -> schema.Precision | None:
    if not isinstance(program.precision, Mapping):
        return program.precision
    used = (precision for precision, _ in program.layers.values())
    return max(used, key=program.target.precisions.index, default=None)


def _report(program: Program) -> dict[str, Any]:
    """What `explain` shows: the work moved into `prime`, the cache, and what stopped the split."""
    lengths, notes = typical_lengths(program), list(dict.fromkeys(program.notes))
    costs = Costs(lengths)
    for buffer, slot in program.cache.items():
        if slot.rows:
            rows = costs.value(program.rows.old)
            lengths[dims.leaves(buffer.shape[slot.axis])[0]] = min(rows, slot.window or rows)
    if len(program.stops) > _MAX_STOPS:
        notes.append(f"{len(program.stops) - _MAX_STOPS} more nodes stopped the split.")
    shapes = [x.known_shape or () for spec in program.inputs for x in spec.tensors]
    used = {atom for shape in shapes for dim in shape for atom in dims.leaves(dim)}
    layers = {
        "precisions": {name: precision for name, (precision, _) in program.layers.items()},
        "layer_flops": {name: flops for name, (_, flops) in program.layers.items()},
    }
    return {
        "flops": dict(program.flops),
        "work": estimated_work(program),
        "lengths": {atom.text: costs.value(dims.of(atom)) for atom in sorted(used)},
        "cache_bytes": {slot.name: Costs(lengths).bytes(x) for x, slot in program.cache.items()}
        | {
            each.name: each.most_bytes if program.stream else costs.bytes(x)
            for x, each in program.carried.items()
        },
        "stops": [
            {"node": origin.name, "op": origin.op, "reason": reason}
            for origin, reason in program.stops[:_MAX_STOPS]
        ],
        "notes": notes,
    } | (layers if program.layers else {})
