"""ONNX's `Scan`. Its body is written out as it came, and is read once for its shapes and axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..ir import dims
from ..ir.attributes import Note
from ..ir.axes import Axes
from ..ir.constants import as_list
from ..ir.dims import Atom, Dim
from ..ir.flow import backward, forward
from ..ir.graph import Node, Tensor, Type
from ..ir.marks import Mark, window
from ..ir.registry import RESULTS, rule
from ..ir.topology import Topology


class Layout(NamedTuple):
    """A Scan's operands are its first states, those that it takes a row of, and its captures."""

    states: int
    rows: dict[int, int]  # the axis of time, by operand
    results: dict[int, int]  # and by output, as given: it may count from the end

    @classmethod
    def of(cls, node: Node) -> "Layout":
        own, scanned = len(node.inputs) - len(node.attrs.get(Note.CAPTURES, ())), "num_scan_inputs"
        states = own - node.attrs[scanned]
        given = node.attrs.get("scan_input_axes", (0,) * (own - states))
        made = node.attrs.get("scan_output_axes", (0,) * (node.output_count - states))
        rows = {i: axis % node.operand(i).rank for i, axis in enumerate(given, states)}
        return cls(states, rows, dict(zip(range(states, node.output_count), made, strict=False)))


@dataclass(frozen=True, eq=False, repr=False)
class Body:
    """One turn of the Scan as it was read. That node's operands may since have been cut."""

    node: Node
    inputs: Sequence[Tensor]  # one for each operand: stand-ins, and then the captures themselves
    outputs: Sequence[Tensor]
    batches: Sequence[Atom]  # the lengths along which a turn treats entries alike and apart

    @classmethod
    def of(cls, node: Node, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> "Body":
        lengths = dict.fromkeys(filter(None, map(dims.as_atom, outputs[0].shape)))
        apart = [atom for atom in lengths if _keeps_apart(inputs, outputs, dims.of(atom))]
        return cls(node, inputs, outputs, apart)

    def __repr__(self) -> str:
        return "..."


def stand_ins(node: Node) -> list[Tensor]:
    """The inputs of a turn."""
    layout, found = Layout.of(node), []
    for index in range(layout.states + len(layout.rows)):
        x = node.operand(index)
        shape = tuple(n for axis, n in enumerate(x.shape) if axis != layout.rows.get(index))
        found.append(node.graph.input("turn", Type(x.dtype, shape), x.causes))
    return found


def _keeps_apart(inputs: Sequence[Tensor], outputs: Sequence[Tensor], length: Dim) -> bool:
    """And whether the body would run on any number of them: no shape of it may be given."""

    def own(x: Tensor) -> Mark | None:
        axes = [axis for axis, n in enumerate(x.shape) if dims.mentions(n, length)]
        return window(axes[0], 0, length) if [x.shape[a] for a in axes] == [length] else None

    for x in inputs:
        counts = any(dims.mentions(n, length) for n in as_list(x) or ())
        if counts or (not own(x) and dims.mentions(dims.product(x.shape), length)):
            return False
    marks = {x: mark for x in inputs if (mark := own(x))}
    for node in Topology(outputs, set(inputs).__contains__).nodes:
        given = [x and marks.get(x) for x in node.inputs]
        is_counted = any(dims.of(atom) == length for atom in node.atoms)
        if not any(given) and not is_counted:
            continue
        moved = next((forward(node, i, mark) for i, mark in enumerate(given) if mark), None)
        if not moved or backward(node.outputs[0], moved[0]) != given:
            return False
        if is_counted and node.op != "reshape":
            return False
        marks.update(zip(node.outputs, moved, strict=True))
    return all(x in marks and marks[x] == own(x) for x in outputs)


def _with_time(entries: Sequence[object], axis: int | None, time: object) -> list:
    at = None if axis is None else axis % (len(entries) + 1)
    return [*entries] if at is None else [*entries[:at], time, *entries[at:]]


@rule("Scan")
def scan(node: Node) -> Axes | None:
    if (body := node.attrs.get(Note.BODY)) is None or not body.batches:
        return None
    layout = Layout.of(node)

    def labels(tensors: Sequence[Tensor], time: dict[int, int]) -> list[list[Atom | None]]:
        atoms = ([*map(dims.as_atom, x.shape)] for x in tensors)
        named = ([atom if atom in body.batches else None for atom in each] for each in atoms)
        return [_with_time(each, time.get(index), None) for index, each in enumerate(named)]

    outputs = labels(body.outputs[: node.output_count], layout.results)
    return Axes(labels(body.inputs, layout.rows), outputs)


@RESULTS.add("Scan")
def _results(node: Node) -> list[Type] | None:
    """A state keeps its shape. A row's lengths follow the operands that had them."""
    body = node.attrs.get(Note.BODY)
    if body is None or any(x.known_shape is None for x in node.operands):
        return None
    layout, now = Layout.of(node), dict[Atom, Dim]()
    for index, (first, x) in enumerate(zip(body.node.operands, node.operands, strict=True)):
        for axis, (before, length) in enumerate(zip(first.shape, x.shape, strict=True)):
            if axis != layout.rows.get(index) and (atom := dims.as_atom(before)):
                now.setdefault(atom, length)
    turns = [node.operand(index).shape[axis] for index, axis in layout.rows.items()]
    for other in turns[1:]:
        turns[0] = node.graph.lengths.equate(turns[0], other)
    types = [Type(x.dtype, x.shape) for x in node.operands[: layout.states]]
    for index, axis in layout.results.items():
        row = body.outputs[index]
        shape = [
            dims.substitute(n, now) if {*dims.leaves(n)} <= now.keys() else None for n in row.shape
        ]
        types.append(Type(row.dtype, tuple(_with_time(shape, axis, turns[0]))))
    return types[: node.output_count]
