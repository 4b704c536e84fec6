"""Prove that no query row affects another, which is what makes chunking exact.

The proof follows each query input's row axis through the same rules that sinking uses. It marks
every tensor with where its rows lie, which is also what it takes to change their number.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..ir import dims, views
from ..ir.attributes import Note
from ..ir.dims import Dim
from ..ir.flow import backward, forward, restricted
from ..ir.graph import Node, Tensor
from ..ir.marks import Mark
from ..ir.registry import RULES
from ..ir.rewrite import Rewrite
from ..ir.topology import Topology
from ..ops.attention.neutral import ATTENTION
from ..program import Input

_DRAWS_BY_ROW = ("Bernoulli", "Dropout", "Multinomial", "RandomNormalLike", "RandomUniformLike")


class Rows(NamedTuple):
    owner: str  # an input of the group
    mark: Mark  # its offsets are the length of one row, and of them all


class Mixed(Exception):
    def __init__(self, reason: str, owners: Sequence[str], meets: Tensor | None = None) -> None:
        self.reason, self.owners, self.meets = reason, owners, meets


@dataclass
class Proof:
    counts: dict[str, Dim]  # of rows, by input
    marks: dict[Tensor, Rows] = field(default_factory=dict)
    stacked: dict[Tensor, str] = field(default_factory=dict)  # Concats along a row axis
    # Repeats of one row. They take the rows of whatever they meet, however those are folded.
    uniform: set[Tensor] = field(default_factory=set)
    _leaders: dict[str, str] = field(default_factory=dict)

    def group(self, owner: str) -> str:
        while owner in self._leaders:
            owner = self._leaders[owner]
        return owner

    def unite(self, a: str, b: str) -> None:
        if self.group(a) != self.group(b):
            self._leaders[self.group(b)] = self.group(a)

    def owners_of(self, dim: Dim) -> list[str]:
        """The inputs whose number of rows a length mentions."""
        return [name for name, count in self.counts.items() if dims.mentions(dim, count)]


def prove(topology: Topology, chosen: Sequence[tuple[Input, int]]) -> Proof:
    """Raises `Mixed` at the first node where one row may affect another."""
    proof = at_inputs(chosen)
    for node in topology.nodes:
        follow(proof, node)
    return proof


def at_inputs(chosen: Sequence[tuple[Input, int]]) -> Proof:
    """A proof that has marked these inputs, each along its axis."""
    proof = Proof({spec.name: spec.queries.shape[axis] for spec, axis in chosen if spec.queries})
    for spec, axis in chosen:
        count = proof.counts[spec.name]
        if spec.queries is not None:
            proof.marks[spec.queries] = Rows(spec.name, Mark(axis, 1, (1, count)))
        for other in proof.owners_of(count):
            proof.unite(other, spec.name)
        if not isinstance(count, int) and not spec.tensors[0].graph.lengths.on_queries(count):
            raise Mixed(f"the length of {spec.name!r} is tied to an anchor's, {count}", [spec.name])
    return proof


def follow(proof: Proof, node: Node) -> None:
    """Mark the rows of a node's outputs, or raise `Mixed`."""
    _follow(proof, node)
    for output in node.outputs:
        _check_shape(proof, output)


def _follow(proof: Proof, node: Node) -> None:
    carried = [(i, proof.marks[t]) for i, t in enumerate(node.inputs) if t in proof.marks]
    carried = [pair for pair in carried if node.inputs[pair[0]] not in proof.uniform] or carried
    owners = [rows.owner for _, rows in carried]
    if stacked := [proof.stacked[t] for t in node.operands if t in proof.stacked]:
        raise Mixed(f"{node.origin} mixes query rows", stacked)
    if Note.DRAW in node.attrs:
        _follow_draw(proof, node)
        return
    counted = [owner for atom in node.atoms for owner in proof.owners_of(dims.of(atom))]
    repeats = counted and node.op == "repeat" and not carried
    if repeats and dims.divide(node.attrs["count"], proof.counts[counted[0]]) is not None:
        copies = views.repeat_mark(node.outputs[0])
        one = dims.exact(copies.stop, proof.counts[counted[0]])
        proof.marks[node.outputs[0]] = Rows(counted[0], copies.between(one, copies.stop))
        proof.uniform.add(node.outputs[0])
        return
    if counted and not (node.op in ("reshape", "repeat") and carried):
        raise Mixed(f"{node.origin} reads the number of queries, or their positions", counted)
    if not carried:
        return
    if node.op == "concat" and all(rows.mark.axis == node.attrs["axis"] for _, rows in carried):
        proof.stacked[node.outputs[0]] = owners[0]
        return
    if node.op in RULES and any(tensor.known_shape is None for tensor in node.operands):
        raise Mixed(f"{node.origin} reads a value of unknown rank, so it may mix rows", owners)
    moved = [forward(node, index, rows.mark) for index, rows in carried]
    if moved[0] is None or any(marks != moved[0] for marks in moved):
        what = (
            "lets query rows attend to each other" if node.op == ATTENTION else "mixes query rows"
        )
        raise Mixed(f"{node.origin} {what}", owners)
    sources = backward(node.outputs[0], moved[0][0])
    if sources is None:
        raise Mixed(f"{node.origin} may broadcast along the query rows", owners)
    for index, (tensor, mark) in enumerate(zip(node.inputs, sources, strict=True)):
        if tensor is None or index in dict(carried) or (mark is None and tensor not in proof.marks):
            continue
        if mark is None or one_row(tensor, mark) is None:
            reason = f"{node.origin} gives each query row a value by its position"
            raise Mixed(reason, owners, tensor)
    if node.op == "repeat" and node.operand(0) in proof.uniform:
        proof.uniform.add(node.outputs[0])
    for owner in owners[1:]:
        proof.unite(owners[0], owner)
    for output, rows in zip(node.outputs, moved[0], strict=True):
        proof.marks[output] = Rows(owners[0], rows)


def _follow_draw(proof: Proof, node: Node) -> None:
    """Values that are drawn for each row are as independent in chunks as they were together."""
    rows = [proof.marks.get(tensor) for tensor in node.operands]
    axes = (0,) if node.op == "Multinomial" else range(len(node.outputs[0].known_shape or ()))
    first = rows[0] if node.op in _DRAWS_BY_ROW and not any(rows[1:]) else None
    if first is None or first.mark.axis not in axes:
        raise Mixed(f"{node.origin} is random, and each chunk would draw again", [])
    proof.marks.update(dict.fromkeys(node.outputs, first))


def _check_shape(proof: Proof, x: Tensor) -> None:
    if x in proof.stacked or x.known_shape is None:
        return
    mark = proof.marks[x].mark if x in proof.marks else None
    rest = [dim for axis, dim in enumerate(x.shape) if mark is None or axis != mark.axis]
    rest += [mark.outer, mark.start] if mark else []
    if owners := [owner for dim in rest for owner in proof.owners_of(dim)]:
        raise Mixed(f"{x.node.origin} has a second axis as long as the query rows", owners)


def one_row(x: Tensor, mark: Mark) -> Tensor | None:
    """What x holds for a single row, if it holds the same for all."""
    if mark.start == mark.stop:
        return x
    if x.value is not None and x.rank == 1 and (x.value == x.value[:1]).all():
        x = views.full(x.graph, x.value[0], x.dtype, x.shape)
    found = views.unrepeat(x, mark.axis)
    if found is None:
        return None
    source, outer, _ = found
    if source.shape[mark.axis] == 1:
        return views.repeat(source, mark.axis, 1, mark.outer * mark.start)
    copies = dims.divide(mark.outer * mark.start, source.shape[mark.axis])
    return (
        views.repeat(source, mark.axis, outer, copies) if copies and outer == mark.outer else None
    )


def recount(topology: Topology, proof: Proof, counts: Mapping[str, Dim], rewrite: Rewrite) -> None:
    """Build the nodes again with other numbers of rows, by group. `rewrite` has the new inputs."""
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
        all_rows, atom = rows.mark.between(0, rows.mark.start * count), proof.counts[rows.owner]
        lengths = rewrite.lengths | dict.fromkeys(dims.leaves(atom), count)
        rewrite.record(node, restricted(node, inputs, all_rows, lengths))
