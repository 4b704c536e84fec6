"""Proves that the entries of a batch never meet, and finds them in each tensor that a cache holds.

It is the proof of `rows.py`, along the batch. State is taken to hold the batch in some way, and
what a step adds to it must then hold it in the same.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..ir import dims
from ..ir.dims import Dim
from ..ir.flow import own_axis
from ..ir.graph import BOOL, Node, Tensor
from ..ir.marks import Mark
from ..ir.stage import Stage
from ..ir.topology import Topology
from ..program import Program
from .cut import in_prime
from .rows import Mixed, Proof, Rows, follow

_OWNER = "the batch"


class Batch(NamedTuple):
    size: Dim
    marks: Mapping[str, Mark]  # by the name of a cache tensor or a part. Others lack the batch


def find_batch(program: Program) -> Batch | str:
    """The batch of a finished program, or else the reason why its entries cannot be told apart."""
    size = next(_free_lengths(program), None)
    if size is None:
        return "the graph has no batch axis of free length"
    reasons = []
    for is_innermost in (False, True):  # as in `[B * heads]`, and then `[heads * B]`
        try:
            return _proven(program, size, is_innermost)
        except _Unproven as error:
            reasons.append(str(error))
    return reasons[0]


class _Unproven(Exception):
    pass


def _free_lengths(program: Program) -> Iterator[Dim]:
    """The lengths of a call's inputs that its cache fixes."""
    stage = program.graph.lengths.stage
    for spec in sorted(program.inputs, key=lambda spec: not spec.is_joined):
        for dim in spec.queries.known_shape or () if spec.queries else ():
            if dims.as_atom(dim) and stage(dim) in (Stage.ANCHORS, Stage.BATCH):
                yield dim


def _proven(program: Program, size: Dim, is_innermost: bool) -> Batch:
    def presumed(x: Tensor) -> Mark | None:
        axes = [axis for axis, dim in enumerate(x.known_shape or ()) if dims.mentions(dim, size)]
        if not axes:
            return None
        if len(axes) > 1 or (rest := dims.divide(x.shape[axes[0]], size)) is None:
            raise _Unproven(f"a tensor of shape {list(x.shape)} has no single axis for the batch")
        outer, inner = (rest, 1) if is_innermost else (1, rest)
        return Mark(axes[0], outer, (inner, inner * size))

    parts = [part for output in program.outputs for part in output.parts]
    stepped = {slot.name: slot.rows for slot in program.cache.values() if slot.rows}
    stepped |= {each.name: each.next for each in program.carried.values()}
    held = _fixed(program) | {p.name: p.tensor for p in parts if in_prime(p.tensor)} | stepped
    # The first value of state is for any batch, unless it comes from the anchors.
    firsts = {e.first: x for x, e in program.carried.items() if e.first.stage is Stage.ANCHORS}
    results = [output.named for output in program.outputs]
    proof = Proof({_OWNER: size})
    for node in Topology([*held.values(), *firsts, *results]).nodes:
        if node.op != "input":
            _follow(proof, node)
        elif mark := presumed(node.outputs[0]):
            proof.marks[node.outputs[0]] = Rows(_OWNER, mark)
    for x, like in [*((x, x) for x in stepped.values()), *firsts.items()]:
        if x in proof.marks and x not in proof.uniform and proof.marks[x].mark != presumed(like):
            raise _Unproven(f"{x.node.origin} folds the batch in a way that cannot be followed")
    marks = {name: proof.marks[x].mark for name, x in held.items() if x in proof.marks}
    marks |= {name: mark for name, x in stepped.items() if (mark := presumed(x))}
    for name, x in held.items():
        if x in proof.stacked or (name not in marks and x.known_shape is None):
            raise _Unproven(f"the batch cannot be found in the result of {x.node.origin}")
    return Batch(size, marks)


def _fixed(program: Program) -> dict[str, Tensor]:
    """But for a target's verdict on all the anchors, which holds for any of them too."""
    fixed = {slot.name: slot.made for slot in program.cache.values() if not slot.rows}
    flags = {name for name, x in fixed.items() if x.dtype == BOOL and x.known_shape == ()}
    of_the_model = set(Topology(program.roots).nodes) if flags else set()
    return {name: x for name, x in fixed.items() if name not in flags or x.node in of_the_model}


def _follow(proof: Proof, node: Node) -> None:
    try:
        if mark := _within_entries(proof, node) or _past_reshape(proof, node):
            proof.marks[node.outputs[0]] = Rows(_OWNER, mark)
        else:
            follow(proof, node)
    except Mixed:
        raise _Unproven(f"{node.origin} may not treat each entry alike and apart") from None


def _past_reshape(proof: Proof, node: Node) -> Mark | None:
    """Axes up to the batch's that stay as they are keep it, whatever becomes of the others."""
    if node.op != "reshape" or node.operand(0) not in proof.marks:
        return None
    x, y, size = node.operand(0), node.outputs[0], proof.counts[_OWNER]
    mark = proof.marks[x].mark
    rest = y.shape[mark.axis + 1 :]
    stays = x not in proof.uniform and x.shape[: mark.axis + 1] == y.shape[: mark.axis + 1]
    return mark if stays and not any(dims.mentions(dim, size) for dim in rest) else None


def _within_entries(proof: Proof, node: Node) -> Mark | None:
    """A slice or concat of rows that are folded under the batch, as in `[B * T]`, keeps it."""
    if node.op not in ("slice", "concat"):
        return None
    size, axis = proof.counts[_OWNER], own_axis(node)
    runs = node.attrs["window"].outer if node.op == "slice" else node.attrs["outer"]
    marks = [proof.marks[x].mark for x in node.operands if x in proof.marks]
    if len(marks) < len(node.operands) or {mark[:2] for mark in marks} != {(axis, marks[0].outer)}:
        return None
    outer = marks[0].outer
    offsets = node.attrs["window"].offsets if node.op == "slice" else ()
    if dims.divide(runs, outer * size) is None or any(dims.mentions(n, size) for n in offsets):
        return None
    length = dims.exact(node.outputs[0].shape[axis], outer)
    return Mark(axis, outer, (dims.exact(length, size), length))
