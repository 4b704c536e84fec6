"""Makes every step of one shape launch the same kernels, so that a CUDA graph can replay it."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...ir import dims, views
from ...ir.attributes import Note
from ...ir.build import cast, op
from ...ir.constants import as_list, integers, iota
from ...ir.dims import Atom, Dim
from ...ir.graph import FLOATS, INT64, Node, Tensor, Type
from ...ir.rewrite import Rewrite
from ...ir.stage import Stage, known_at
from ...ir.topology import Topology
from ...ops.experts import CHOSEN_MATMUL
from ...program import Program
from ..windows import KEPT
from .lengths import data_operands

_COMPOUNDS = {"min": "Min", "max": "Max", "div": "Div"}


class _NeedsLength(Exception):
    """Some shape has to follow the rows so far."""


def free_of_length(program: Program) -> Program:
    """Compute masks over the buffers' capacity, and positions from a count on the device.

    Pad(Less(iota(0, length), iota(length, rows)))  ->  Less(iota(0, capacity), iota(0, rows) + n)

    A graph that does more with its old rows than to treat each alone stays as it is. So does one
    with carried state, which lies elsewhere in each step.
    """
    buffers = {x: slot for x, slot in program.cache.items() if slot.rows}
    if program.carried or not buffers or not all(slot.in_place for slot in buffers.values()):
        return program
    entry, graph = program.graphs["query"], program.graph
    rows = {"length": program.rows.old, "kept": dims.of(KEPT)}
    counts = {
        key: graph.input(key, Type(INT64, ()), known_at(Stage.BATCH))
        for key in rows
        if key in program.shape_controls
    }
    capacities: dict[Dim, list[Dim]] = {}
    for x, slot in buffers.items():
        used = rows["kept" if slot.window else "length"]
        capacities.setdefault(used, []).append(x.shape[slot.axis])
    rewrite = _Freeing({rows[key]: count for key, count in counts.items()}, capacities)
    try:
        with graph.measuring(entry.measures):
            outputs = dict(zip(entry.outputs, rewrite.run([*entry.outputs.values()]), strict=True))
    except _NeedsLength:
        return program
    unread, names = {program.shape_controls[key] for key in counts}, program.unused_names()
    inputs = {name: x for name, x in entry.inputs.items() if x not in unread}
    inputs |= {names.plain(f"{key}_value"): count for key, count in counts.items()}
    graphs = {**program.graphs, "query": replace(entry, inputs=inputs, outputs=outputs)}
    unread -= {x for each in graphs.values() for x in each.inputs.values()}
    shapes = {key: x for key, x in program.shape_controls.items() if x not in unread}
    return replace(program, graphs=graphs, controls=counts, shape_controls=shapes, replayable=True)


class _Freeing(Rewrite):
    """Rows in use become their buffers' capacity where they are a shape, and a count as a value."""

    def __init__(
        self, counts: Mapping[Dim, Tensor], capacities: Mapping[Dim, Sequence[Dim]]
    ) -> None:
        super().__init__()
        self._counts, self._capacities = counts, capacities
        self._graph = next(iter(counts.values())).graph
        for used, alike in capacities.items():
            self.lengths |= {dims.leaves(dim)[0]: alike[0] for dim in (used, *alike)}

    def remake(self, node: Node) -> Sequence[Tensor]:
        x, attrs, node.graph.origin = node.outputs[0], node.attrs, node.origin
        if self._pads_to_capacity(node):
            return [self[x.source]]
        lengths = (dim for t in node.outputs for dim in t.known_shape or ())
        if any(self._follows(dim) and dim not in self._capacities for dim in lengths):
            raise _NeedsLength
        if node.op == "integers" and any(map(self._follows, attrs["entries"])):
            entries = views.concat([self._value(dim) for dim in attrs["entries"]], 0)
            return [cast(views.reshape(entries, x.shape), x.dtype)]
        if node.op == "iota" and self._follows(attrs["start"]):
            return [self._positions(attrs["start"], attrs["count"])]
        if node.op == "slice" and any(map(self._follows, attrs["window"].offsets)):
            return [self._window(node)]
        follows_values = Note.CAPTURES in attrs or node.op == CHOSEN_MATMUL
        if follows_values or not self._treats_old_rows_apart(node):
            raise _NeedsLength
        on_host = {*node.operands} - {*data_operands(node)}
        if any(
            self._follows(dim) for n in Topology(on_host).nodes for dim in map(dims.of, n.atoms)
        ):
            raise _NeedsLength
        return super().remake(node)

    def _follows(self, dim: Dim) -> bool:
        return any(dims.mentions(dim, used) for used in self._counts)

    def _pads_to_capacity(self, node: Node) -> bool:
        pads = as_list(node.operand(1)) if node.op == "Pad" else None
        spare = (each - used for used, alike in self._capacities.items() for each in alike)
        return pads is not None and pads[-1] in spare

    def _treats_old_rows_apart(self, node: Node) -> bool:
        """Spare rows then reach no other row. Nor may their values make the node fail."""
        result = node.outputs[0]
        if not any(self._follows(d) for x in node.operands for d in x.known_shape or ()):
            return True
        if node.op == "reshape":
            return [n for n in result.source.shape if n != 1] == [n for n in result.shape if n != 1]
        if node.op in ("transpose", "slice", "repeat", "concat"):
            before, after = ([*filter(self._follows, x.shape)] for x in (result.source, result))
            return bool(after) and Counter(before) == Counter(after)
        may_fail = (
            node.op in ("Div", "Mod")
            and result.dtype not in FLOATS
            and not node.operand(1).is_constant
        )
        return bool(node.axes and node.axes.mutual) and not may_fail

    def _window(self, node: Node) -> Tensor:
        """All of a buffer, or the rows of a table or a buffer that the position picks."""
        source, rows = node.operand(0), node.attrs["window"]
        length = source.shape[rows.axis]
        if rows[1:] == (1, (0, rows.stop)) and length in self._capacities.get(rows.stop, ()):
            return self[source]
        is_sized = rows.size == dims.of(KEPT) or not self._follows(rows.size)
        if rows.outer != 1 or not is_sized or self._follows(length):
            raise _NeedsLength
        last = integers(node.graph, dims.substitute(length, self.lengths) - 1)
        # Past the end a guard fails, and must be the one to say so.
        positions = op("Min", self._positions(rows.start, rows.size), last)
        return op("Gather", self[source], positions, axis=rows.axis)

    def _positions(self, start: Dim, count: Dim) -> Tensor:
        count = dims.substitute(count, self.lengths)
        return op("Add", iota(self._graph, 0, count), self._value(start))

    def _value(self, dim: Dim) -> Tensor:
        """As a vector of one."""
        graph = self._graph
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
            return views.reshape(self._counts[dims.of(atom)], (1,))
        if atom.kind not in _COMPOUNDS:
            raise _NeedsLength
        return op(_COMPOUNDS[atom.kind], *map(self._value, atom.args))
