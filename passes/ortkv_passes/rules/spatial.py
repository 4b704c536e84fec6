"""Convolutions, pools and sampling, on `[batch, channels, ...]`."""

from collections.abc import Hashable, Sequence

from ..ir.axes import Axes
from ..ir.dims import Dim
from ..ir.graph import Node
from ..ir.registry import rule
from .labels import mixing, only


def _pointwise(node: Node, kernel: Sequence[Dim]) -> list[Hashable | None]:
    """Labels for the spatial axes: row-wise where the window is one entry and nothing pads."""
    count, attrs = len(kernel), node.attrs

    def plain(axis: int) -> bool:
        pads = attrs.get("pads", (0,) * 2 * count)[axis::count]
        extra = attrs.get("output_padding", (0,) * count)[axis]
        stride = attrs.get("strides", (1,) * count)[axis]
        return (kernel[axis], stride, extra, *pads) == (1, 1, 0, 0, 0)

    return [2 + a if plain(a) and "output_shape" not in attrs else None for a in range(count)]


@rule("Conv ConvTranspose ConvInteger QLinearConv")
def convolution(node: Node) -> Axes:
    weight = node.operand(3 if node.op == "QLinearConv" else 1)
    labels = [0, None, *_pointwise(node, weight.shape[2:])]
    if node.op != "Conv" or node.attrs.get("group", 1) != 1:
        return Axes([labels], [labels])
    return Axes([labels, ["out", *[None] * (weight.rank - 1)], ["out"]], [[0, "out", *labels[2:]]])


@rule("com.microsoft::FusedConv")
def fused_convolution(node: Node) -> Axes:
    labels = [0, None, *_pointwise(node, node.operand(1).shape[2:])]
    return Axes([labels, [], [], labels], [labels])


@rule("com.microsoft::QLinearAveragePool com.microsoft::QLinearGlobalAveragePool")
def quantized_pool(node: Node) -> Axes:
    rank = node.operand(0).rank
    labels = only(rank, 0, rank - 1 if node.attrs.get("channels_last") else 1)
    return Axes([labels], [labels])


@rule("AveragePool LpPool MaxPool")
def pool(node: Node) -> Axes | None:
    if node.output_count > 1:  # MaxPool's indices count through the whole tensor
        return None
    labels = [0, 1, *_pointwise(node, node.attrs["kernel_shape"])]
    return Axes([labels], [labels])


@rule("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def global_pool(node: Node) -> Axes:
    labels = only(node.operand(0).rank, 0, 1)
    return Axes([labels], [labels])


@rule("DepthToSpace SpaceToDepth")
def shuffle(node: Node) -> Axes:
    return Axes([only(4, 0)], [only(4, 0)])


@rule("Col2Im")
def columns_to_image(node: Node) -> Axes | None:
    if not isinstance(count := node.operand(1).shape[0], int):
        return None
    return Axes([only(3, 0)], [only(2 + count, 0)])


@rule("DeformConv")
def deformable(node: Node) -> Axes:
    labels = only(node.operand(0).rank, 0)
    return Axes([labels, [], labels, [], labels], [labels])


@rule("GridSample com.microsoft::GridSample")
def grid_sample(node: Node) -> Axes:
    rank = node.operand(0).rank
    return Axes([only(rank, 0, 1), [0, *range(2, rank), None]], [range(rank)])


@rule("RoiAlign")
def region(node: Node) -> Axes:
    return Axes([only(4, 1), [0, None], [0]], [only(4, 0, 1)])


@rule("MaxRoiPool")
def region_maximum(node: Node) -> Axes:
    return Axes([only(4, 1), [0, None]], [only(4, 0, 1)])


@rule("Resize")
def resize(node: Node) -> Axes | None:
    rank, scales = node.operand(0).rank, node.optional(2)
    cropping = node.attrs.get("coordinate_transformation_mode", b"").startswith(b"tf_")
    if scales is None or scales.value is None or not scales.value.size or cropping:
        return None
    axes = node.attrs.get("axes", range(rank))
    return mixing(node, [a for a, scale in zip(axes, scales.value, strict=True) if scale != 1])
