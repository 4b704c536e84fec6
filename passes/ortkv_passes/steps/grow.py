"""Close the split into a loop: old rows come from buffers, to which each step's rows are added."""

from __future__ import annotations

from ..core import dims, views
from ..core.build import cast, op
from ..core.constants import integers
from ..core.dims import Atom, Dim
from ..core.graph import FLOAT, HALVES, INT64, Graph, Node, Tensor, Type
from ..core.lengths import ANCHORS, OLD_ROWS, STEP_LENGTHS
from ..core.marks import window, with_length
from ..core.rewrite import Rewrite
from ..core.topology import Topology
from ..errors import CompileError
from ..program import Program
from .cost import is_product
from .cut import STORABLE, Cut, Slot


def close_loop(program: Program, cut: Cut) -> None:
    program.unchunkable = "the rows of a step attend to each other; feed them as several steps"
    # The growth is proven. From here on a step has at least one row, which settles `x[:, -1]`.
    program.graph.lengths.presumed_nonempty.insert(0, dims.leaves(program.rows[1]))
    first = min(
        (s for s in program.inputs if s.role == "grow"), key=lambda s: s.columns is not None
    )
    if first.anchors and first.queries:
        program.grown.setdefault(first.anchors, (first.queries, first.axis or 0))
    buffers, rewrite = {}, Rewrite()
    for rows, (appended, axis) in program.grown.items():
        if _can_grow(program, rows, axis):
            buffer = _buffer(rows, axis)
            buffers[buffer] = rows, appended, axis
            rewrite.tensors[rows] = cast(
                views.slice_(buffer, window(axis, 0, program.rows[0])), rows.dtype
            )
    program.replace_roots(rewrite.run(program.roots))
    fresh = program.roots
    seen: set[Node] = set()
    while fresh:
        nodes = Topology(fresh, lambda tensor: tensor.node in seen).nodes
        seen.update(nodes)
        reached = [node.outputs[0] for node in nodes if node.outputs[0] in buffers]
        if not reached and not cut.slots:  # one buffer at least, to count the rows so far
            reached = [buffer for buffer, (rows, _, _) in buffers.items() if rows is first.anchors]
        fresh = rewrite.run([buffers[buffer][1] for buffer in reached])
        for buffer, appended in zip(reached, fresh, strict=True):
            cut.slots[buffer] = Slot(
                _empty(buffer, buffers[buffer][2]), cast(appended, buffer.dtype), buffers[buffer][2]
            )
    read = {tensor for node in seen for tensor in node.operands}
    for spec in program.inputs:
        if spec.role == "grow" and spec.anchors and (spec.anchors in read or not cut.slots):
            raise CompileError(
                f"Each step needs all earlier rows of {spec.name!r}, and they cannot be kept in a "
                "growing cache. Try --split."
            )
    for node in sorted(seen, key=lambda node: node.id):
        if (
            is_product(node)
            and not node.outputs[0].on_queries
            and node.outputs[0].varies & OLD_ROWS
        ):
            program.notes.append(f"Each step computes {node.origin} again for the rows so far.")
            break
    _add_controls(program, cut)


def _can_grow(program: Program, rows: Tensor, axis: int) -> bool:
    """The runtime must be able to size the buffer from the step's inputs."""
    bound = {
        dim for spec in program.inputs if spec.queries for dim in spec.queries.known_shape or ()
    }
    others = [dim for other, dim in enumerate(rows.shape) if other != axis]
    terms = [dims.terms(dim) for dim in others]
    known = all(len(t) == 1 and all(dims.of(atom) in bound for atom in t[0][0]) for t in terms)
    return known and rows.dtype in STORABLE and rows.op not in ("repeat", "iota")


def _buffer(rows: Tensor, axis: int) -> Tensor:
    shape = (*rows.shape[:axis], None, *rows.shape[axis + 1 :])  # it may have spare rows
    dtype = FLOAT if rows.dtype in HALVES else rows.dtype
    return rows.graph.input("cache", Type(dtype, shape), OLD_ROWS)


def _empty(buffer: Tensor, axis: int) -> Tensor:
    lengths = buffer.graph.lengths
    shape = with_length(buffer.shape, axis, 0)
    unknown = [
        a for dim in shape for a in dims.leaves(dim) if lengths.varies(dims.of(a)) != ANCHORS
    ]
    shape = tuple(dims.substitute(dim, dict.fromkeys(unknown, 1)) for dim in shape)
    return views.full(buffer.graph, 0, buffer.dtype, shape)


def control(graph: Graph, cut: Cut, name: str, default: Dim) -> Tensor:
    """An optional scalar input. Its stored default is -1, which stands for `default`."""
    given = cut.controls[name] = graph.input(name, Type(INT64, ()), STEP_LENGTHS)
    return op("Where", op("Less", given, integers(graph, 0)), integers(graph, default), given)


def _add_controls(program: Program, cut: Cut) -> None:
    graph, (old, new) = program.graph, program.rows
    buffer, slot = min(cut.slots.items(), key=lambda pair: pair[0].rank)
    length = control(graph, cut, "length", buffer.shape[slot.axis])
    cut.length_sources[dims.leaves(old)[0]] = length, None
    tail = op("Min", control(graph, cut, "tail", new), integers(graph, new))
    graph.lengths.declare(last := Atom("the last rows"), tail, None, tail.varies)
    for output in program.outputs:
        if output.axis is not None:
            rows = views.slice_(output.named, window(output.axis, new - dims.of(last), new))
            output.named = output.parts[-1].tensor = rows
