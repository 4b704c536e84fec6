"""ONNX's `Scan`. Its body is written out as it came, and is read once for its shapes and axes.

One that has been read has time as the first axis of its rows and its results.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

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


def counts(node: Node) -> tuple[int, int]:
    """Its operands are so many first states, so many that it takes a row of, and its captures."""
    own = len(node.inputs) - len(node.attrs.get(Note.CAPTURES, ()))
    return own - node.attrs["num_scan_inputs"], node.attrs["num_scan_inputs"]


@dataclass(frozen=True, eq=False, repr=False)
class Body:
    """One turn of the Scan as it was read. Its operands may since have been cut."""

    inputs: Sequence[Tensor]  # one for each operand: stand-ins, and then the captures themselves
    outputs: Sequence[Tensor]
    batches: Sequence[Atom]  # the lengths along which a turn treats entries alike and apart

    @classmethod
    def of(cls, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> "Body":
        lengths = dict.fromkeys(filter(None, map(dims.as_atom, outputs[0].shape)))
        apart = [atom for atom in lengths if _keeps_apart(inputs, outputs, dims.of(atom))]
        return cls(inputs, outputs, apart)

    def __repr__(self) -> str:
        return "..."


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


@rule("Scan")
def scan(node: Node) -> Axes | None:
    if (body := node.attrs.get(Note.BODY)) is None or not body.batches:
        return None
    states, rows = counts(node)

    def labels(x: Tensor, has_time: bool) -> list[Atom | None]:
        atoms = [None] * has_time + [*map(dims.as_atom, x.shape)]
        return [atom if atom in body.batches else None for atom in atoms]

    inputs = [labels(x, states <= index < states + rows) for index, x in enumerate(body.inputs)]
    outputs = [labels(x, index >= states) for index, x in enumerate(body.outputs)]
    return Axes(inputs, outputs[: node.output_count])


@RESULTS.add("Scan")
def _results(node: Node) -> list[Type] | None:
    """A state keeps its shape. A row's lengths follow the operands that had them."""
    body = node.attrs.get(Note.BODY)
    if body is None or any(x.known_shape is None for x in node.operands):
        return None
    (states, rows), now = counts(node), dict[Atom, Dim]()
    for first, x in zip(body.inputs, node.operands, strict=True):
        for before, length in zip(first.shape, x.shape[x.rank - first.rank :], strict=True):
            if atom := dims.as_atom(before):
                now.setdefault(atom, length)
    times = [x.shape[0] for x in node.operands[states : states + rows]]
    turns = functools.reduce(node.graph.lengths.equate, times)
    types = [Type(x.dtype, x.shape) for x in node.operands[:states]]
    for row in body.outputs[states:]:
        shape = [
            dims.substitute(n, now) if {*dims.leaves(n)} <= now.keys() else None for n in row.shape
        ]
        types.append(Type(row.dtype, (turns, *shape)))
    return types[: node.output_count]
