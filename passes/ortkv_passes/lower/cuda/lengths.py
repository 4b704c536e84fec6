"""Keeps lengths where they are needed, so that ONNX Runtime adds no Memcpy node.

It works out shapes on the host. A length that lies in a tensor on the device must come down for
that, and one that a kernel reads as data must go up.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from ...ir import dims, views
from ...ir.build import cast, op, remake
from ...ir.constants import as_list, integers
from ...ir.dims import Atom, Dim
from ...ir.graph import FLOAT, Graph, Measure, Node, Tensor, Type
from ...ir.rewrite import Rewrite
from ...ir.topology import Topology
from ...ops.search.neutral import SEARCHES
from ...ops.tiling.loop import TILES
from ...program import EntryPoint, Program

# For each operator, the first of the operands that its kernel reads on the host.
_READ_ON_HOST = {
    **dict.fromkeys(["Range", "ConstantOfShape", TILES], 0),
    **dict.fromkeys(["Reshape", "Expand", "Tile", "Slice", "Pad", "TopK", "Resize", "Split"], 1),
    **dict.fromkeys(["Squeeze", "Unsqueeze", "Trilu", "CumSum", "OneHot"], 1),
    **dict.fromkeys(SEARCHES, 2),
}


def lengths_as_shapes(program: Program) -> Program:
    """Pass each control and each cached length as the shape of an empty tensor.

    input length: int64[]  ->  input length: float[length, 0]
    """
    graph = program.graph
    measured = {m.tensor for entry in program.graphs.values() for m in entry.measures.values()}
    cached = {
        x: slot for x, slot in program.cache.items() if x in measured and slot.made.op == "integers"
    }
    empties = {
        x: graph.input(x.node.attrs["name"], Type(FLOAT, (None, 0)), x.causes)
        for x in (*program.controls.values(), *cached)
    }
    as_lengths = {
        x: views.reshape(integers(graph, e.shape[0]), x.shape) for x, e in empties.items()
    }
    made = {
        s.name: views.full(graph, 0, FLOAT, (*(as_list(s.made) or ()), 0)) for s in cached.values()
    }

    def change(name: str, entry: EntryPoint) -> EntryPoint:
        if name == "prime":
            return replace(entry, outputs={**entry.outputs, **made})
        measures, rewrite = dict(entry.measures), Rewrite(as_lengths)
        for atom in _counts(program, entry):
            (given,) = rewrite.run([graph.measures[atom].tensor])
            measures[atom] = _where_read(given)
        return replace(
            entry,
            inputs={key: empties.get(x, x) for key, x in entry.inputs.items()},
            defaults={
                key: w for key, w in entry.defaults.items() if entry.inputs[key] not in empties
            },
            measures=measures,
        )

    return replace(
        program.each_graph(change),
        cache={empties.get(x, x): slot for x, slot in program.cache.items()},
        controls={},
        shape_controls={key: empties[x] for key, x in program.controls.items()},
    )


def _counts(program: Program, entry: EntryPoint) -> list[Atom]:
    """The lengths that are read from the value of a control or a cache tensor."""
    sources = {*program.controls.values(), *program.cache} & {*entry.inputs.values()}
    return [
        atom
        for atom, (x, axis) in program.graph.measures.items()
        if axis is None and sources.intersection(Topology([x], lambda t: t.op in _LEAVES).given)
    ]


_LEAVES = ("input", "integers")


def _where_read(count: Tensor) -> Measure:
    atom = dims.as_atom((as_list(count) or [0])[0])
    return count.graph.measures[atom] if atom and not atom.args else Measure(count, None)


def count_on_device(program: Program) -> Program:
    """Range reads its ends on the host and writes on the device, which saves an upload.

    Add(x, integers(n))  ->  Add(x, Range(n, n + 1))
    """

    @cache
    def on_host(x: Tensor) -> bool:
        data = data_operands(x.node)
        if x.op == "integers" or not data:
            return x.op == "integers"
        return any(map(on_host, data)) and all(on_host(t) or t.is_constant for t in data)

    @cache
    def moved(x: Tensor) -> Tensor:
        if x.op != "integers":
            return with_moved_operands(x.node)[x.index]
        entries = views.concat([_counted(x.graph, dim) for dim in as_list(x) or ()], 0)
        return cast(views.reshape(entries, x.shape), x.dtype)

    def with_moved_operands(node: Node) -> Sequence[Tensor]:
        count = _READ_ON_HOST.get(node.op, len(node.inputs))
        data = [moved(x) if x and on_host(x) else x for x in node.inputs[:count]]
        return remake(node, [*data, *node.inputs[count:]])

    def visit(node: Node, remade: Sequence[Tensor]) -> Sequence[Tensor]:
        new = remade[0].node
        if on_host(remade[0]) or new.op != node.op or not any(map(on_host, data_operands(new))):
            return remade
        return with_moved_operands(new)

    return program.rewritten(lambda roots: Rewrite().run(roots, visit))


def data_operands(node: Node) -> list[Tensor]:
    first = 1 if node.op.startswith("Reduce") else _READ_ON_HOST.get(node.op)
    return [x for x in node.inputs[:first] if x]


def _counted(graph: Graph, dim: Dim) -> Tensor:
    if isinstance(dim, int):
        return integers(graph, [dim])
    return views.reshape(op("Range", *(integers(graph, n) for n in (dim, dim + 1, 1))), (1,))
