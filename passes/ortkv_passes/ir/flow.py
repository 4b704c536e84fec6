"""Maps rows of a node's operands to rows of its outputs and back, from its axis rule.

rows 0:A on axis 1 of x  <->  rows 0:A on axis 1 of MatMul(x, w)
"""

from collections.abc import Mapping, Sequence

from .build import carriers, remake, row_labels
from .dims import Atom, Dim, divide, exact, substitute
from .graph import Node, Tensor
from .marks import Mark, refold, with_length
from .views import repeat, repeat_mark, reshape

_ALONG_ONE_AXIS = ("slice", "concat", "repeat")


def own_axis(node: Node) -> int:
    """The axis that a slice, concat or repeat acts on."""
    return node.attrs["window"].axis if node.op == "slice" else node.attrs["axis"]


def forward(node: Node, index: int, mark: Mark) -> list[Mark] | None:
    """Where a mark on an operand lies on each output. None if the node mixes that axis."""
    if node.op == "reshape":
        moved = refold(mark, node.operand(0).shape, node.outputs[0].shape)
        return [moved] if moved else None
    if node.op == "transpose":
        return [mark.on(node.attrs["perm"].index(mark.axis))]
    if node.op == "repeat" and mark.axis == own_axis(node):
        moved = _through_copies(node, mark, 1, node.attrs["count"])
        return [moved] if moved else None
    if node.op in _ALONG_ONE_AXIS:
        return None if mark.axis == own_axis(node) else [mark]
    labels = node.axes.of_input(index) if node.axes else ()
    if node.axes is None or mark.axis >= len(labels) or labels[mark.axis] not in row_labels(node):
        return None
    marks = [mark.on(list(output).index(labels[mark.axis])) for output in node.axes.outputs]
    same = node.outputs[0].shape[marks[0].axis] == node.operand(index).shape[mark.axis]
    return marks if same else None


def backward(tensor: Tensor, mark: Mark) -> list[Mark | None] | None:
    """Where a mark on an output lies on each operand; None for one that is needed whole.

    Returns None if the node mixes that axis.
    """
    node, length = tensor.node, tensor.shape[mark.axis]
    if node.op == "reshape":
        known = tensor.source.known_shape
        moved = None if known is None else refold(mark, tensor.shape, known)
        return [moved] if moved else None
    if node.op == "transpose":
        return [mark.on(node.attrs["perm"][mark.axis])]
    if node.op == "repeat" and mark.axis == own_axis(node):
        moved = _through_copies(node, mark, node.attrs["count"], 1)
        return [moved] if moved else None
    if node.op in _ALONG_ONE_AXIS:
        aligned = all(part.shape[mark.axis] == length for part in node.operands)
        return [mark] * len(node.inputs) if aligned and mark.axis != own_axis(node) else None
    if node.axes is None:
        return None
    label = node.axes.outputs[tensor.index][mark.axis]
    if label not in row_labels(node):
        return None
    marks: list[Mark | None] = [None] * len(node.inputs)
    for index, axis in carriers(node, label):
        if node.operand(index).shape[axis] == length:
            marks[index] = mark.on(axis)
        elif node.operand(index).shape[axis] != 1:
            return None
    return marks


def _through_copies(node: Node, mark: Mark, before: Dim, after: Dim) -> Mark | None:
    """A repeat is row-wise along its own axis if it repeats each row in place, or whole periods."""
    if (periods := _in_place(node, mark, before)) is not None:
        period = repeat_mark(node.outputs[0]).start
        return mark._replace(offsets=tuple(n * period * after for n in periods))
    each = divide(mark.outer, node.attrs["outer"] * before)
    return None if each is None else mark._replace(outer=each * node.attrs["outer"] * after)


def _in_place(node: Node, mark: Mark, copies: Dim) -> list[Dim] | None:
    """The mark's offsets in the repeat's periods, if none lies inside one."""
    period = repeat_mark(node.outputs[0]).start
    periods = [divide(offset, period * copies) for offset in mark.offsets]
    if divide(node.attrs["outer"], mark.outer) is None or None in periods:
        return None
    return [n for n in periods if n is not None]


def restricted(
    node: Node,
    inputs: Sequence[Tensor | None],
    window: Mark,
    values: Mapping[Atom, Dim] | None = None,
) -> tuple[Tensor, ...]:
    """The node's outputs within a window, from operands already cut as `backward` says."""
    if node.op == "reshape" and inputs[0] is not None:
        shape = with_length(node.outputs[0].shape, window.axis, window.outer * window.size)
        return (reshape(inputs[0], [substitute(dim, values or {}) for dim in shape]),)
    if node.op == "repeat" and window.axis == own_axis(node) and inputs[0] is not None:
        period, outer, count = (
            substitute(d, values or {})
            for d in (repeat_mark(node.outputs[0]).start, node.attrs["outer"], node.attrs["count"])
        )
        if _in_place(node, window, node.attrs["count"]) is not None:
            outer = exact(inputs[0].shape[window.axis], period)
        return (repeat(inputs[0], window.axis, outer, count),)
    return remake(node, inputs, values)
