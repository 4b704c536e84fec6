"""Operators that slide a window: convolutions, pools, frames, resampling and overlap-add.

Each becomes padding, and then `Flows.sliding` with the same operator unpadded.
"""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np
from onnx import helper

from ..ir import dims, periodic, views
from ..ir.build import op
from ..ir.constants import as_list
from ..ir.dims import Dim
from ..ir.graph import FLOATS, Tensor
from ..ir.marks import window
from ..ir.windows import CONVOLUTIONS, POOLS, Window, frames_of, scales_of, window_of
from .flows import Flows, along_time, on_rows
from .padding import extended, padded

_ZERO_POINTS = ("ConvInteger", "QLinearConv")  # both have it as their third operand


def _windows(flows: Flows, x: Tensor) -> tuple[int, Window, list[Dim]] | None:
    """The axis of time, its window, and the attribute `pads` with none on that axis."""
    axis, node = flows.of(x.source).axis, x.node
    flows.require_steady(x, *node.inputs[1:])
    found = [w for other in range(2, x.rank) if (w := window_of(node, other))]
    if axis < 2 or len(found) < x.rank - 2 or node.output_count > 1:
        return None
    own = found[axis - 2]._replace(before=periodic.constant(found[axis - 2].before))
    found[axis - 2] = own._replace(before=0, after=0)
    pads = [*(w.before for w in found), *(w.after for w in found)]
    return (axis, own, pads) if dims.static([own.before, *pads]) is not None else None


@along_time(*CONVOLUTIONS, *POOLS)
def _slid(flows: Flows, x: Tensor) -> Tensor | None:
    if not (found := _windows(flows, x)):
        return None
    (axis, own, pads), node, lengths = found, x.node, flows.graph.lengths
    length, explicit = x.source.shape[axis], own.after
    if node.attrs.get("ceil_mode"):  # The last window may overhang the padding.
        needed = (own.rows - 1) * own.stride + own.span - own.before - length
        own = own._replace(after=lengths.maximum(needed, explicit))

    def slid(rows: Tensor, apply: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
        whole = flows.sliding(rows, own.span, own.stride, 1, apply, like)
        return views.slice_(whole, window(flows.of(whole).axis, 0, own.rows))

    value: Tensor | float = (node.op in _ZERO_POINTS and node.optional(2)) or 0
    if node.op == "MaxPool":
        dtype = helper.tensor_dtype_to_np_dtype(x.dtype)
        value = -math.inf if x.dtype in FLOATS else np.iinfo(dtype).min
    plain = on_rows(x, pads=tuple(pads), auto_pad=b"NOTSET")
    result = slid(padded(x.source, axis, own.before, own.after, value), plain, x)
    counted = (own.before, explicit) if node.attrs.get("count_include_pad") else (0, 0)
    if node.op != "AveragePool" or counted == (own.before, own.after):
        return result
    # The share of each window that counts.
    ones = views.full(x.graph, 1, x.dtype, (1, 1, counted[0] + length + counted[1]))
    ones = padded(ones, 2, own.before - counted[0], own.after - counted[1])
    names = [name for name in ("kernel_shape", "strides", "dilations") if name in node.attrs]
    attrs = {name: node.attrs[name][axis - 2 : axis - 1] for name in names}
    share = slid(ones, lambda rows: op("AveragePool", rows, **attrs), ones)
    return op("Div", result, views.reshape(share, (own.rows, *[1] * (x.rank - axis - 1))))


@along_time("ConvTranspose")
def _spread(flows: Flows, x: Tensor) -> Tensor | None:
    """A row is final once no later input reaches it. The inputs that overlap it are the state."""
    if not (found := _windows(flows, x)):
        return None
    (axis, own, pads), count = found, x.rank - 2
    earlier = -(-own.span // own.stride) - 1
    extras = [max(-after, 0) for after in dims.static(pads[count:]) or ()]
    pads[count:] = [after + extra for after, extra in zip(pads[count:], extras, strict=True)]
    pads[axis - 2], pads[count + axis - 2] = earlier * own.stride, max(own.span - own.stride, 0)
    extras[axis - 2] = max(own.stride - own.span, 0)
    plain = on_rows(x, pads=tuple(pads), output_padding=tuple(extras), auto_pad=b"NOTSET")
    overhang = own.before + own.rows - own.stride * x.source.shape[axis]
    later = dims.maximum(periodic.floor_divide(overhang + own.stride - 1, own.stride), 0)
    rows = padded(x.source, axis, earlier, later)
    whole = flows.sliding(rows, earlier + 1, 1, own.stride, plain, x)
    return views.slice_(whole, window(axis, own.before, own.before + own.rows))


@along_time("STFT")
def _framed(flows: Flows, x: Tensor) -> Tensor | None:
    flows.require_steady(x, *x.node.inputs[1:])
    own = frames_of(x.node) if flows.of(x.source).axis == 1 else None
    return own and flows.sliding(x.source, own.span, own.stride, 1, on_rows(x), x)


@along_time("DepthToSpace", "SpaceToDepth")
def _shuffled(flows: Flows, x: Tensor) -> Tensor | None:
    size, source = x.node.attrs["blocksize"], flows.of(x.source)
    if source.axis < 2:
        return None
    if x.op == "DepthToSpace":
        return flows.sliding(x.source, 1, 1, size, on_rows(x), x)
    flows.require_equal(source.length, size * x.shape[source.axis])

    def of_whole_blocks(rows: Tensor) -> Tensor:
        whole = size * periodic.floor_divide(source.rows_of(rows), size)
        return on_rows(x)(views.slice_(rows, source.window(0, whole)))

    return flows.sliding(x.source, size, size, 1, of_whole_blocks, x)


@along_time("Col2Im")
def _overlap_added(flows: Flows, x: Tensor) -> Tensor | None:
    """`fold` along one axis is a transposed convolution whose kernel is the identity."""
    node, (axis,) = x.node, flows.time_axes(x)
    block, count, own = dims.static(as_list(node.operand(2))), x.rank - 2, axis - 2
    pads, channels = node.attrs.get("pads", (0,) * 2 * count), x.shape[1]
    if block is None or own < 0 or not isinstance(channels, int) or x.dtype not in FLOATS:
        return None
    if dims.product(x.shape[2:]) != x.shape[axis] or sum(pads) != sum(pads[own::count]):
        return None
    size, names = block[own], [name for name in ("strides", "dilations") if name in node.attrs]
    identity = np.eye(size, dtype=helper.tensor_dtype_to_np_dtype(x.dtype))[:, None]
    kernel = views.constant(x.graph, np.tile(identity, (channels, 1, 1)))
    attrs = {name: node.attrs[name][own : own + 1] for name in names}
    added = op("ConvTranspose", x.source, kernel, group=channels, **attrs)
    before, rows = pads[own], x.shape[axis]
    added = padded(added, 2, 0, x.graph.lengths.maximum(before + rows - added.shape[2], 0))
    return views.reshape(views.slice_(added, window(2, before, before + rows)), x.shape)


@along_time("Resize")
def _resampled(flows: Flows, x: Tensor) -> Tensor | None:
    node, source, scales = x.node, flows.of(x.source), scales_of(x.node) or []
    attrs, axis = {name: v for name, v in node.attrs.items() if name != "axes"}, source.axis
    mapping = attrs.get("coordinate_transformation_mode", b"half_pixel")
    known = [scale for scale in scales if scale]
    centred = mapping in (b"half_pixel", b"pytorch_half_pixel")
    if len(known) < x.rank or not (centred or mapping == b"asymmetric"):
        return None
    if attrs.get("exclude_outside") or attrs.get("antialias"):
        return None
    others = [i for i, scale in enumerate(known) if i != axis and scale != 1]
    if any(Fraction(float(np.float32(known[i]))) != known[i] for i in others):
        return None
    if mapping == b"pytorch_half_pixel":  # It differs for a single row, which a step may give.
        if any(x.shape[other] == 1 for other in others):
            return None
        attrs["coordinate_transformation_mode"] = b"half_pixel"
        x.graph.lengths.require_rows(x.shape[axis] - 1)
    up, down = known[axis].numerator, known[axis].denominator
    factors = views.constant(x.graph, np.array(known, np.float32))
    places = [
        (phase + Fraction(centred, 2)) * down / up - Fraction(centred, 2) for phase in range(up)
    ]
    reads = [_rows_read(place, attrs) for place in places]
    # A block of `up` rows reads `down` rows and some around them. Blocks start where that rises.
    left = max(-reads[0][0], 0)
    lead = sum(high < reads[-1][1] for _, high in reads) if down == 1 else 0
    before = down * -(-left // down) + bool(lead)
    span = max(before + reads[-1][1] + 1 - bool(lead), before + down)
    skipped = up * (before // down) - (up - lead) * bool(lead)

    def resized(rows: Tensor) -> Tensor:
        whole = op("Resize", rows, None, factors, **attrs)
        return views.slice_(whole, window(axis, skipped, whole.shape[axis]))

    after = span - before - down + bool(lead) + (down - 1) * (up > 1)
    if not (rows := extended(flows, x.source, before, after, b"edge")):
        return None
    first = (up - lead) * bool(lead)
    whole = flows.sliding(rows, span, down, up, resized, x)
    return views.slice_(whole, window(axis, first, first + x.shape[axis]))


def _rows_read(place: Fraction, attrs: dict[str, object]) -> tuple[int, int]:
    """The first and the last, for a result at that place among the input's rows."""
    low, half = math.floor(place), Fraction(1, 2)
    if (mode := attrs.get("mode", b"nearest")) != b"nearest":
        return (low, low + 1) if mode == b"linear" else (low - 1, low + 2)
    nearest = {
        b"floor": low,
        b"ceil": math.ceil(place),
        b"round_prefer_ceil": math.floor(place + half),
    }.get(attrs.get("nearest_mode"), math.ceil(place - half))  # type: ignore[call-overload]
    return nearest, nearest
