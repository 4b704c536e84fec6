"""How operators that slide a window pad an axis, and how long their results are.

Only a stream's lengths are followed through these. Any other graph reads them at run time, where
they are also right for an input that is shorter than its window.
"""

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from . import dims
from .constants import as_list, as_static
from .dims import Dim
from .graph import Node
from .periodic import floor_divide

CONVOLUTIONS = ("Conv", "ConvInteger", "QLinearConv", "com.microsoft::FusedConv")
POOLS = ("AveragePool", "LpPool", "MaxPool")


class Window(NamedTuple):
    """Along one axis. A transposed convolution crops its result by `before` and `after`."""

    span: int  # with the dilation
    stride: int
    before: Dim
    after: Dim
    rows: Dim  # of the result


def window_of(node: Node, axis: int) -> Window | None:
    """For a convolution or a pool. `axis` counts all the input's axes."""
    x, attrs, own = node.operand(0), node.attrs, axis - 2
    count, length = x.rank - 2, x.shape[axis]
    weight = node.optional(3 if node.op == "QLinearConv" else 1)
    size = weight.shape[axis] if weight else attrs["kernel_shape"][own]
    if not isinstance(size, int) or "output_shape" in attrs:
        return None
    span = (size - 1) * attrs.get("dilations", (1,) * count)[own] + 1
    stride, mode = attrs.get("strides", (1,) * count)[own], attrs.get("auto_pad", b"NOTSET")
    pads: tuple[Dim, ...] = attrs.get("pads", (0,) * 2 * count)[own::count]
    before, after = (0, 0) if mode == b"VALID" else pads
    if node.op == "ConvTranspose":
        extra = attrs.get("output_padding", (0,) * count)[own]
        if mode.startswith(b"SAME"):
            before, after = _halves(mode, max(span + extra - stride, 0))
        rows = stride * (length - 1) + span + extra - before - after
        return Window(span, stride, before, after - extra, rows)
    if mode.startswith(b"SAME"):
        rows = floor_divide(length + stride - 1, stride)
        total = (rows - 1) * stride + span - length
        if span < stride or span != size:  # ONNX Runtime's operators disagree on these
            return None
        return Window(span, stride, *_halves(mode, total), rows)
    rows = floor_divide(length + before + after - span, stride) + 1
    if attrs.get("ceil_mode"):  # but no window starts in the padding
        rounded = floor_divide(length + before + after - span + stride - 1, stride) + 1
        rows = x.graph.lengths.minimum(rounded, floor_divide(length + before + stride - 1, stride))
    return Window(span, stride, before, after, rows)


def _halves(mode: bytes, total: Dim) -> tuple[Dim, Dim]:
    smaller = floor_divide(total, 2)
    return (smaller, total - smaller) if mode == b"SAME_UPPER" else (total - smaller, smaller)


def frames_of(node: Node) -> Window | None:
    """For an STFT."""
    step, window, size = as_static(node.operand(1)), node.optional(2), as_static(node.optional(3))
    span = size[0] if size else window.shape[0] if window else None
    if not step or not isinstance(span, int):
        return None
    return Window(span, step[0], 0, 0, floor_divide(node.operand(0).shape[1] - span, step[0]) + 1)


def scales_of(node: Node) -> list[Fraction | None] | None:
    """For a Resize, each axis's factor. None for one that is no simple ratio."""
    x, scales, sizes = node.operand(0), node.optional(2), as_list(node.optional(3))
    found: list[Fraction | None] = [Fraction(1)] * x.rank
    axes = node.attrs.get("axes", range(x.rank))
    if node.attrs.get("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        return None
    if sizes:
        for axis, size in zip(axes, sizes, strict=True):
            found[axis] = _ratio(size, x.shape[axis])
    elif scales is not None and scales.value is not None:
        for axis, scale in zip(axes, scales.value.tolist(), strict=True):
            found[axis] = Fraction(scale) if Fraction(scale).denominator <= 1024 else None
    else:
        return None
    return found


def _ratio(a: Dim, b: Dim) -> Fraction | None:
    if isinstance(a, int) and isinstance(b, int):
        return Fraction(a, b) if b else None
    return Fraction(times) if isinstance(times := dims.divide(a, b), int) else None


def _of_windows(node: Node) -> dict[int, Dim]:
    windows = {axis: window_of(node, axis) for axis in range(2, node.operand(0).rank)}
    return {axis: _valid(node, window) for axis, window in windows.items() if window}


def _valid(node: Node, window: Window) -> Dim:
    node.graph.lengths.require_rows(window.rows)
    if node.op == "ConvTranspose":
        for length in node.operand(0).shape[2:]:
            node.graph.lengths.require_rows(length)
    return window.rows


def _of_frames(node: Node) -> dict[int, Dim]:
    return {1: _valid(node, window)} if (window := frames_of(node)) else {}


def _of_resize(node: Node) -> dict[int, Dim]:
    x, sizes = node.operand(0), as_list(node.optional(3))
    if sizes and scales_of(node):
        return {
            a % x.rank: n for a, n in zip(node.attrs.get("axes", range(x.rank)), sizes, strict=True)
        }
    scales = enumerate(scales_of(node) or ())
    return {a: floor_divide(x.shape[a] * s.numerator, s.denominator) for a, s in scales if s}


def _of_image(node: Node) -> dict[int, Dim]:
    x, image, block = node.operand(0), as_list(node.operand(1)), as_list(node.operand(2))
    if image is None or block is None:
        return {}
    return {1: floor_divide(x.shape[1], dims.product(block))} | dict(enumerate(image, 2))


def _of_shuffle(node: Node) -> dict[int, Dim]:
    shape, size = node.operand(0).shape, node.attrs["blocksize"]
    if node.op == "DepthToSpace":
        return {1: floor_divide(shape[1], size * size), 2: shape[2] * size, 3: shape[3] * size}
    return {1: shape[1] * size * size} | {axis: floor_divide(shape[axis], size) for axis in (2, 3)}


STREAM_LENGTHS: dict[str, Callable[[Node], dict[int, Dim]]] = {
    **dict.fromkeys((*CONVOLUTIONS, *POOLS, "ConvTranspose"), _of_windows),
    "STFT": _of_frames,
    "Resize": _of_resize,
    "Col2Im": _of_image,
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _of_shuffle),
}
