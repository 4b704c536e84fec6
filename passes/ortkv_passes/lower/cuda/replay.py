"""Makes every step of one shape launch the same kernels, so that a CUDA graph can replay it."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from ...ir import dims, views
from ...ir.attributes import Note
from ...ir.build import cast, op
from ...ir.constants import as_list, integers, iota
from ...ir.dims import Atom, Dim
from ...ir.graph import FLOATS, INT64, Node, Tensor, Type
from ...ir.marks import window
from ...ir.rewrite import Rewrite
from ...ir.stage import Stage, known_at
from ...ir.topology import Topology
from ...program import Program
from .lengths import data_operands

_COMPOUNDS = {"min": "Min", "max": "Max", "div": "Div"}


class _NeedsLength(Exception):
    """Some shape has to follow the rows so far."""


def free_of_length(program: Program) -> Program:
    """Compute masks over the buffers' capacity, and positions from a count on the device.

    Pad(Less(iota(0, length), iota(length, rows)))  ->  Less(iota(0, capacity), iota(0, rows) + n)

    A graph that does more with its old rows than to treat each alone stays as it is.
    """
    buffers = {x: slot for x, slot in program.cache.items() if slot.rows}
    if not buffers or not all(slot.in_place for slot in buffers.values()):
        return program
    entry, graph = program.graphs["query"], program.graph
    capacities = [x.shape[slot.axis] for x, slot in buffers.items()]
    count = graph.input("length", Type(INT64, ()), known_at(Stage.BATCH))
    rewrite = _Freeing(program.rows.old, capacities, count)
    try:
        with graph.measuring(entry.measures):
            outputs = dict(zip(entry.outputs, rewrite.run([*entry.outputs.values()]), strict=True))
    except _NeedsLength:
        return program
    shape = program.shape_controls["length"]
    inputs = {name: x for name, x in entry.inputs.items() if x is not shape}
    inputs[program.unused_names().plain("length_value")] = count
    graphs = {**program.graphs, "query": replace(entry, inputs=inputs, outputs=outputs)}
    is_passed = any(shape in e.inputs.values() for e in graphs.values())
    shapes = {key: x for key, x in program.shape_controls.items() if x is not shape or is_passed}
    return replace(
        program, graphs=graphs, controls={"length": count}, shape_controls=shapes, replayable=True
    )


class _Freeing(Rewrite):
    """The rows so far become the capacity where they are a shape, and `count` where a value."""

    def __init__(self, old: Dim, capacities: Sequence[Dim], count: Tensor) -> None:
        super().__init__()
        self._old, self._capacities, self._count = old, capacities, count
        self.lengths |= {dims.leaves(dim)[0]: capacities[0] for dim in (old, *capacities)}

    def remake(self, node: Node) -> Sequence[Tensor]:
        x, attrs, node.graph.origin = node.outputs[0], node.attrs, node.origin
        if self._pads_to_capacity(node):
            return [self[x.source]]
        if any(
            self._follows(d) and d != self._old for t in node.outputs for d in t.known_shape or ()
        ):
            raise _NeedsLength
        if node.op == "integers" and any(map(self._follows, attrs["entries"])):
            entries = views.concat([self._value(dim) for dim in attrs["entries"]], 0)
            return [cast(views.reshape(entries, x.shape), x.dtype)]
        if node.op == "iota" and self._follows(attrs["start"]):
            return [self._positions(attrs["start"], attrs["count"])]
        if node.op == "slice" and any(map(self._follows, attrs["window"].offsets)):
            return [self._window(node)]
        if not self._treats_old_rows_apart(node) or Note.CAPTURES in attrs:
            raise _NeedsLength
        on_host = {*node.operands} - {*data_operands(node)}
        if any(
            self._follows(dim) for n in Topology(on_host).nodes for dim in map(dims.of, n.atoms)
        ):
            raise _NeedsLength
        return super().remake(node)

    def _follows(self, dim: Dim) -> bool:
        return dims.mentions(dim, self._old)

    def _pads_to_capacity(self, node: Node) -> bool:
        pads = as_list(node.operand(1)) if node.op == "Pad" else None
        return pads is not None and any(pads[-1] == c - self._old for c in self._capacities)

    def _treats_old_rows_apart(self, node: Node) -> bool:
        """Spare rows then reach no other row. Nor may their values make the node fail."""
        result = node.outputs[0]
        if not any(self._follows(d) for x in node.operands for d in x.known_shape or ()):
            return True
        if node.op == "reshape":
            return [n for n in result.source.shape if n != 1] == [n for n in result.shape if n != 1]
        if node.op in ("transpose", "slice", "repeat", "concat"):
            return self._old in result.shape and result.shape.count(
                self._old
            ) == result.source.shape.count(self._old)
        may_fail = (
            node.op in ("Div", "Mod")
            and result.dtype not in FLOATS
            and not node.operand(1).is_constant
        )
        return bool(node.axes and node.axes.mutual) and not may_fail

    def _window(self, node: Node) -> Tensor:
        """All of a buffer, or rows of a table that the position picks."""
        source, rows = node.operand(0), node.attrs["window"]
        length = source.shape[rows.axis]
        if rows == window(rows.axis, 0, self._old) and length in self._capacities:
            return self[source]
        if rows.outer != 1 or self._follows(rows.size) or self._follows(length):
            raise _NeedsLength
        last = integers(node.graph, dims.substitute(length, self.lengths) - 1)
        # Past the end a guard fails, and must be the one to say so.
        positions = op("Min", self._positions(rows.start, rows.size), last)
        return op("Gather", self[source], positions, axis=rows.axis)

    def _positions(self, start: Dim, count: Dim) -> Tensor:
        count = dims.substitute(count, self.lengths)
        return op("Add", iota(self._count.graph, 0, count), self._value(start))

    def _value(self, dim: Dim) -> Tensor:
        """As a vector of one."""
        graph = self._count.graph
        moving = [
            term for term in dims.terms(dim) if any(self._follows(dims.of(a)) for a in term[0])
        ]
        rest = dim - dims.total(c * dims.product(map(dims.of, atoms)) for atoms, c in moving)
        result = integers(graph, [dims.substitute(rest, self.lengths)])
        for atoms, coefficient in moving:
            factors = [integers(graph, [coefficient]), *map(self._atom, atoms)]
            result = op("Add", functools.reduce(lambda a, b: op("Mul", a, b), factors), result)
        return result

    def _atom(self, atom: Atom) -> Tensor:
        if not self._follows(dims.of(atom)):
            return self._value(dims.of(atom))
        if not atom.args:
            return views.reshape(self._count, (1,))
        if atom.kind not in _COMPOUNDS:
            raise _NeedsLength
        return op(_COMPOUNDS[atom.kind], *map(self._value, atom.args))
