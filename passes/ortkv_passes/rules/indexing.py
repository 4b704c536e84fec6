"""Gathers, scatters, and the forms of Slice and Pad that are not respelled."""

from collections.abc import Hashable

from ..ir.axes import Axes
from ..ir.build import op
from ..ir.constants import as_list, as_static, integers
from ..ir.graph import Node, Tensor
from ..ir.registry import SIMPLIFIERS, rule
from .labels import all_but, mixing


def _index_labels(count: int) -> list[Hashable | None]:
    return [("index", axis) for axis in range(count)]


@rule("Gather")
def gather(node: Node) -> Axes:
    data, indices = node.operand(0), node.operand(1)
    axis = node.attrs.get("axis", 0) % data.rank
    labels, picked = all_but(data.rank, [axis]), _index_labels(indices.rank)
    return Axes([labels, picked], [[*labels[:axis], *picked, *labels[axis + 1 :]]])


@rule("com.microsoft::GatherBlockQuantized")
def gather_quantized(node: Node) -> Axes:
    rank, picked = node.operand(0).rank, _index_labels(node.operand(1).rank)
    axis = node.attrs.get("gather_axis", 0) % rank
    return Axes([[], picked], [[*[None] * axis, *picked, *[None] * (rank - axis - 1)]])


@rule("Compress")
def compress(node: Node) -> Axes | None:
    return mixing(node, [node.attrs["axis"]]) if "axis" in node.attrs else None


@rule("TensorScatter")
def scatter_rows(node: Node) -> Axes:
    labels = all_but(node.operand(0).rank, [node.attrs.get("axis", -2)])
    return Axes([labels, labels, [0]], [labels])


@rule("CenterCropPad")
def crop_or_pad(node: Node) -> Axes | None:
    axes = node.attrs.get("axes")
    return mixing(node, axes) if isinstance(axes, tuple) else None


@rule("GatherElements")
def gather_elements(node: Node) -> Axes:
    data, indices = node.operand(0), node.operand(1)
    axis = node.attrs.get("axis", 0) % data.rank
    # Indices may be shorter than the data, and then read a row by its position.
    unequal = [a for a in range(data.rank) if a != axis and data.shape[a] != indices.shape[a]]
    picked = all_but(data.rank, unequal)
    return Axes([all_but(data.rank, [axis, *unequal]), picked], [picked])


@rule("GatherND")
def gather_nd(node: Node) -> Axes | None:
    data, indices = node.operand(0), node.operand(1)
    batch, depth = node.attrs.get("batch_dims", 0), indices.shape[-1]
    if not isinstance(depth, int):
        return None
    labels = all_but(data.rank, range(batch, batch + depth))
    picked = [*labels[:batch], *_index_labels(indices.rank - 1 - batch)]
    return Axes([labels, [*picked, None]], [[*picked, *labels[batch + depth :]]])


@rule("ScatterElements")
def scatter_elements(node: Node) -> Axes:
    data, indices = node.operand(0), node.operand(1)
    unequal = [axis for axis in range(data.rank) if data.shape[axis] != indices.shape[axis]]
    labels = all_but(data.rank, [node.attrs.get("axis", 0), *unequal])
    return Axes([labels] * 3, [labels])


@rule("ScatterND")
def scatter_nd(node: Node) -> Axes | None:
    data, indices = node.operand(0), node.operand(1)
    if not isinstance(depth := indices.shape[-1], int):
        return None
    labels = all_but(data.rank, range(depth))
    return Axes([labels, [], [*[None] * (indices.rank - 1), *labels[depth:]]], [labels])


@rule("OneHot")
def one_hot(node: Node) -> Axes:
    labels = all_but(node.operand(0).rank, [])
    axis = node.attrs.get("axis", -1) % (len(labels) + 1)
    return Axes([labels], [[*labels[:axis], None, *labels[axis:]]])


@rule("Slice")
def strided_slice(node: Node) -> Axes | None:
    count = node.operand(1).shape[0]
    default = range(count) if isinstance(count, int) else None
    return mixing(node, as_static(node.optional(3)) if node.optional(3) else default)


@SIMPLIFIERS.add("Slice")
def _with_plain_ends(node: Node) -> Tensor | None:
    """To ONNX Runtime the largest end means "to the end" backwards too. To ONNX it does not."""
    starts, stops, axes, steps = (as_list(node.optional(index)) for index in range(1, 5))
    axes = axes if node.optional(3) else [*range(len(starts or ()))]
    if not (starts and stops and axes and steps) or len(stops) != len(steps):
        return None
    plain = [
        -(2**63) if stop in (2**31 - 1, 2**63 - 1) and isinstance(step, int) and step < 0 else stop
        for stop, step in zip(stops, steps, strict=True)
    ]
    if plain == stops:
        return None
    bounds = starts, plain, axes, steps
    return op("Slice", node.operand(0), *(integers(node.graph, values) for values in bounds))


@rule("Split")
def split(node: Node) -> Axes | None:
    return mixing(node, [node.attrs.get("axis", 0)])


@rule("Pad")
def pad(node: Node) -> Axes | None:
    rank, pads = node.operand(0).rank, as_list(node.operand(1))
    axes = as_static(node.optional(3)) if node.optional(3) else range(rank)
    if axes is None:
        return None
    changed = [a for i, a in enumerate(axes) if pads is None or pads[i :: len(axes)] != [0, 0]]
    return mixing(node, changed)
