"""Computes only the windows of tensors that are read."""

from collections.abc import Sequence

from ..ir import dims, views
from ..ir.flow import backward, restricted
from ..ir.graph import Tensor
from ..ir.marks import Mark
from ..ir.rewrite import Rewrite
from ..ir.topology import Topology
from ..program import Program


def prune(program: Program) -> Program:
    """This leaves queries computing Q, and not K or V, from a fused projection.

    slice(MatMul(x, w), 0:d)  ->  MatMul(x, slice(w, 0:d))
    """
    return program.rewritten(_pruned)


def _pruned(roots: Sequence[Tensor]) -> list[Tensor]:
    topology = Topology(roots)
    narrowed = _narrowed(topology)
    rewrite = Rewrite()

    def fetch(tensor: Tensor, window: Mark) -> Tensor:
        shift = narrowed[tensor].start if tensor in narrowed else 0
        return views.slice_(
            rewrite[tensor], window.between(window.start - shift, window.stop - shift)
        )

    def current(mark: Mark) -> Mark:
        offsets = tuple(dims.substitute(offset, rewrite.lengths) for offset in mark.offsets)
        return Mark(mark.axis, dims.substitute(mark.outer, rewrite.lengths), offsets)

    for node in topology.nodes:
        inputs, output = rewrite.inputs(node), node.outputs[0]
        if output in narrowed:
            marks = backward(output, narrowed[output]) or ()
            for index, mark in enumerate(marks):
                inputs[index] = inputs[index] if mark is None else fetch(node.operand(index), mark)
            rewrite.record(node, restricted(node, inputs, narrowed[output]))
        elif node.op == "slice":
            rewrite.record(node, [fetch(node.operand(0), current(node.attrs["window"]))])
        else:
            rewrite.record(node, rewrite.remake(node))
    return [rewrite[tensor] for tensor in roots]


def _narrowed(topology: Topology) -> dict[Tensor, Mark]:
    """The tensors to compute in part, found from the outputs backwards."""
    wanted: dict[Tensor, Mark | None] = dict.fromkeys(topology.outputs)
    narrowed = {}
    for node in reversed(topology.nodes):
        output, marks = node.outputs[0], None
        window = wanted.get(output)
        if node.op == "slice":
            marks = [node.attrs["window"]]
        elif window and node.output_count == 1 and _has_settled_shape(output):
            marks = backward(output, window)
            if marks:
                narrowed[output] = window
        for tensor, mark in zip(node.inputs, marks or [None] * len(node.inputs), strict=True):
            if tensor is not None:
                wanted[tensor] = _hull(tensor, wanted.get(tensor, mark), mark)
        wanted.update(dict.fromkeys(node.needs))
    return narrowed


def _has_settled_shape(x: Tensor) -> bool:
    """A length that is read off a tensor at run time is renamed when that is built again."""
    return not any(atom.kind == "measured" for atom in dims.leaves(dims.product(x.shape)))


def _hull(x: Tensor, a: Mark | None, b: Mark | None) -> Mark | None:
    if a is None or b is None or a[:2] != b[:2]:
        return None
    starts = [s for s in (a.start, b.start) if all(dims.nonnegative(m.start - s) for m in (a, b))]
    stops = [s for s in (a.stop, b.stop) if all(dims.nonnegative(s - m.stop) for m in (a, b))]
    if not starts or not stops or a.outer * (stops[0] - starts[0]) == x.shape[a.axis]:
        return None
    return a.between(starts[0], stops[0])
