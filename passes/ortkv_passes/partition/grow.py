"""Makes a growing cache out of the rows that earlier steps computed."""

from dataclasses import replace

from ..errors import CompileError
from ..ir import dims, views
from ..ir.build import cast, op
from ..ir.constants import integers
from ..ir.dims import Atom, Dim
from ..ir.graph import INT64, Graph, Measure, Node, Tensor, Type
from ..ir.marks import window, with_length
from ..ir.rewrite import Rewrite
from ..ir.stage import Stage, known_at
from ..ir.topology import Topology
from ..program import Carried, Output, Part, Program, Slot
from ..rules.cost import is_product
from ..rules.recurrences import RECURRENCES
from .carried import before_the_batch
from .cut import STORABLE

TAIL = Atom("the last rows")  # of a step, whose outputs are wanted


def close_loop(program: Program) -> Program:
    """Read old rows from buffers, and return the new rows that a step adds to each.

    concat(keys(old), keys(new))  ->  concat(slice(buffer, 0:length), keys(new))

    A recurrence's state after the old rows is read too, and each step returns its next value.
    """
    growing = [s for s in program.inputs if s.anchors and s.anchors.stage is Stage.OLD_ROWS]
    if not growing or program.stream:
        return program
    # The growth is proven. From here on a step has at least one row, which settles `x[:, -1]`.
    program.graph.lengths.presumed_nonempty.insert(0, dims.leaves(program.rows.new))
    first, grown = min(growing, key=lambda spec: spec.columns is not None), dict(program.grown)
    grown.setdefault(first.tensors[0], (first.tensors[1], first.axis or 0))
    buffers, rewrite = {}, Rewrite()
    for rows, (appended, axis) in grown.items():
        if _can_grow(program, rows, axis):
            buffer = _buffer(program, rows, axis)
            buffers[buffer] = rows, appended, axis
            in_use = views.slice_(buffer, window(axis, 0, program.rows.old))
            rewrite.tensors[rows] = cast(in_use, rows.dtype)
    states = {}
    for old, each in program.recurring.items():
        kind = Type(old.dtype, old.shape)
        rewrite.tensors[old] = program.graph.input("state", kind, known_at(Stage.OLD_ROWS))
        states[rewrite[old]] = each
    program = program.rewritten(rewrite.run)
    fresh, seen, cache, carried = program.roots, set[Node](), dict[Tensor, Slot](), {}
    while fresh:  # a buffer's new rows, or a state's next value, may read further ones
        nodes = Topology(fresh, lambda tensor: tensor.node in seen).nodes
        seen.update(nodes)
        reached = [node.outputs[0] for node in nodes if node.outputs[0] in buffers]
        resumed = [node.outputs[0] for node in nodes if node.outputs[0] in states]
        if not (reached or resumed or cache):  # one buffer at least, to count the rows so far
            reached = [buffer for buffer, (rows, _, _) in buffers.items() if rows is first.anchors]
        fresh = rewrite.run([*(buffers[x][1] for x in reached), *(states[x].next for x in resumed)])
        for buffer in reached:
            _, appended, axis = buffers[buffer]
            cache[buffer] = Slot(_empty(buffer, axis), cast(rewrite[appended], buffer.dtype), axis)
        for x in resumed:
            carried[x] = Carried(before_the_batch(states[x].first), rewrite[states[x].next])
    read = {tensor for node in seen for tensor in node.operands}
    for spec in growing:
        if spec.anchors in read or not cache:
            raise CompileError(
                f"Each step needs all earlier rows of {spec.name!r}, and they cannot be kept in a "
                "growing cache. Try --split."
            )
    costly = [node for node in seen if is_product(node) or node.op in RECURRENCES]
    repeated = [node.origin for node in costly if node.outputs[0].stage is Stage.OLD_ROWS]
    notes = [f"Each step computes {o} again for the rows so far." for o in sorted(repeated)[:1]]
    program = replace(program, cache=cache, carried=carried, notes=[*program.notes, *notes])
    return _with_controls(program)


def _can_grow(program: Program, rows: Tensor, axis: int) -> bool:
    """The runtime must be able to size the buffer from the step's inputs."""
    bound = {
        dim for spec in program.inputs if spec.queries for dim in spec.queries.known_shape or ()
    }
    others = [dim for other, dim in enumerate(rows.shape) if other != axis]
    terms = [dims.terms(dim) for dim in others]
    known = all(len(t) == 1 and all(dims.of(atom) in bound for atom in t[0][0]) for t in terms)
    return known and rows.dtype in STORABLE and rows.op not in ("repeat", "iota")


def _buffer(program: Program, rows: Tensor, axis: int) -> Tensor:
    shape = (*rows.shape[:axis], None, *rows.shape[axis + 1 :])  # it may have spare rows
    dtype = program.target.cache_types.get(rows.dtype, rows.dtype)
    return rows.graph.input("cache", Type(dtype, shape), known_at(Stage.OLD_ROWS))


def _empty(buffer: Tensor, axis: int) -> Tensor:
    lengths = buffer.graph.lengths
    shape = with_length(buffer.shape, axis, 0)
    unknown = [
        a for dim in shape for a in dims.leaves(dim) if lengths.stage(dims.of(a)) > Stage.ANCHORS
    ]
    shape = tuple(dims.substitute(dim, dict.fromkeys(unknown, 1)) for dim in shape)
    return views.full(buffer.graph, 0, buffer.dtype, shape)


def control(graph: Graph, name: str, default: Dim) -> tuple[Tensor, Tensor]:
    """An optional scalar input, and its value: `default` where it is left `UNSET`."""
    given = graph.input(name, Type(INT64, ()), known_at(Stage.BATCH))
    unset = op("Less", given, integers(graph, 0))
    return given, op("Where", unset, integers(graph, default), given)


def _with_controls(program: Program) -> Program:
    """`length` counts the buffers' rows in use, and `tail` trims the outputs to the last rows."""
    graph, (old, new), controls = program.graph, program.rows, {}
    buffer, slot = min(program.cache.items(), key=lambda pair: pair[0].rank)
    controls["length"], length = control(graph, "length", buffer.shape[slot.axis])
    controls["tail"], tail = control(graph, "tail", new)
    tail = op("Min", tail, integers(graph, new))
    last = graph.declare(TAIL, Measure(tail, None), tail.causes)

    def trimmed(output: Output) -> Output:
        if output.step_rows is None:
            return output
        rows = views.slice_(output.named, output.step_rows.between(new - last, new))
        return replace(output, named=rows, parts=[*output.parts[:-1], Part(rows)])

    outputs = [*map(trimmed, program.outputs)]
    measures = {dims.leaves(old)[0]: Measure(length, None)}
    return replace(program, outputs=outputs, controls=controls, measures=measures)
