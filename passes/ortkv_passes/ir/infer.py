"""Types and symbolic shapes of an ONNX operator's outputs.

Row-wise lengths come from the axis rule, and the rest from ONNX's inference, one node at a time.
A model's own shape annotations are never believed: they go stale, and reuse symbols.
"""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import onnx
from onnx import TypeProto, helper, numpy_helper

from ..errors import ShapeError
from ..limits import MAX_LENGTH_TEXT, MAX_TRACKED_INTEGERS
from . import dims
from .attributes import Note, model_of, node_proto
from .constants import as_list, as_static
from .dims import Dim
from .graph import INT32, INT64, Node, Tensor, Type
from .lengths import END
from .registry import RESULTS
from .windows import STREAM_LENGTHS, frames_of


def label_lengths(node: Node) -> dict[Hashable, Dim]:
    """The length behind each label. Lengths that must agree are tied on the way."""
    lengths, axes = node.graph.lengths, node.axes
    found: dict[Hashable, Dim] = {}
    for index, tensor in enumerate(node.inputs):
        if tensor is None or axes is None:
            continue
        for label, length in zip(axes.of_input(index), tensor.shape, strict=False):
            if label is None or found.setdefault(label, length) == length:
                continue
            summed = label not in axes.outputs[0] and 1 not in (found[label], length)
            combine = lengths.broadcast if axes.broadcasts and not summed else lengths.equate
            found[label] = combine(found[label], length)
    return found


def infer(node: Node) -> list[Type]:
    lengths = label_lengths(node)
    if node.op in RESULTS and (result := RESULTS[node.op](node)):
        return result if isinstance(result, list) else [result] * node.output_count
    types = []
    for index, kind in enumerate(_frames(node) or node.attrs.get(Note.TYPES) or _from_onnx(node)):
        if node.axes is not None:
            labels = node.axes.outputs[index]
            same_rank = kind.shape is not None and len(kind.shape) == len(labels)
            rest = kind.shape if kind.shape is not None and same_rank else (None,) * len(labels)
            shape = [lengths.get(label, dim) for label, dim in zip(labels, rest, strict=True)]
            kind = kind._replace(shape=tuple(shape))
        if kind.shape is not None:
            computed = _COMPUTED[node.op](node) if node.axes and node.op in _COMPUTED else {}
            is_ranked = all(tensor.known_shape is not None for tensor in node.operands)
            if node.graph.lengths.of_stream and is_ranked and node.op in STREAM_LENGTHS:
                computed = STREAM_LENGTHS[node.op](node)
            shape = [computed.get(a) if dim is None else dim for a, dim in enumerate(kind.shape)]
            short = [None if len(repr(dim)) > MAX_LENGTH_TEXT else dim for dim in shape]
            kind = kind._replace(shape=tuple(short))
        types.append(kind)
    return types


def _frames(node: Node) -> list[Type] | None:
    """ONNX Runtime's STFT also takes a signal with no last axis, of which ONNX infers nothing."""
    if node.op != "STFT" or not node.axes or not (window := frames_of(node)):
        return None
    bins = window.span // 2 + 1 if node.attrs.get("onesided", 1) else window.span
    frames = window.rows if isinstance(window.rows, int) else None
    return [Type(node.operand(0).dtype, (None, frames, bins, 2))]


def _from_onnx(node: Node) -> list[Type]:
    symbols: dict[Dim, str] = {}

    def symbol(dim: Dim) -> int | str:
        return dim if isinstance(dim, int) else symbols.setdefault(dim, f"{len(symbols)}?")

    def describe(tensor: Tensor | None) -> tuple[Any, ...] | None:
        if tensor is None:
            return None
        shape = None if tensor.known_shape is None else tuple(map(symbol, tensor.shape))
        value, data = tensor.value, None
        matters = tensor.dtype in (INT32, INT64) or node.op in _READS_FLOATS
        if matters and value is not None and value.size <= MAX_TRACKED_INTEGERS and value.ndim <= 1:
            data = numpy_helper.from_array(value).SerializeToString()
        return tensor.dtype, shape, tensor.type_proto, data

    captures = node.attrs.get(Note.CAPTURES, ())
    inputs = tuple(map(describe, node.inputs))
    opsets = tuple(node.graph.opsets.items())
    attrs = tuple(sorted(node.attrs.items()))
    types = _ask_onnx(node.op, attrs, inputs, captures, node.output_count, opsets)
    known: dict[Any, Dim] = {text: dim for dim, text in symbols.items()}
    return [
        Type(
            dtype, shape and tuple(d if isinstance(d, int) else known.get(d) for d in shape), proto
        )
        for dtype, shape, proto in types
    ]


_READS_FLOATS = {"Resize", "Range", "OneHot"}


@lru_cache(1 << 12)
def _ask_onnx(
    op: str,
    attrs: tuple[tuple[str, Any], ...],
    inputs: tuple[Any, ...],
    captures: tuple[str, ...],
    output_count: int,
    opsets: tuple[tuple[str, int], ...],
) -> list[tuple[int, Any, bytes]]:
    own = ["" if kind is None else f"ortkv input {i}" for i, kind in enumerate(inputs)]
    own = own[: len(own) - len(captures)]
    outputs = [f"ortkv output {index}" for index in range(output_count)]
    model = model_of(node_proto(op, own, outputs, dict(attrs)), dict(opsets))
    graph = model.graph
    for label, kind in zip([*own, *captures], inputs, strict=True):
        if kind is not None:
            dtype, shape, serialised, data = kind
            described = TypeProto.FromString(serialised) if serialised else TypeProto()
            if dtype:
                described = helper.make_tensor_type_proto(dtype, shape)
            graph.input.append(helper.make_value_info(label, described))
            if data is not None:
                graph.initializer.add().ParseFromString(data)
                graph.initializer[-1].name = label
    try:
        inferred = onnx.shape_inference.infer_shapes(model).graph.output
    except onnx.shape_inference.InferenceError as error:
        raise ShapeError(str(error)) from error
    return [describe_type(output.type) for output in inferred]


def describe_type(kind: TypeProto) -> tuple[int, tuple[int | str | None, ...] | None, bytes]:
    """The dtype, the lengths or their symbols, and the serialised type if it is not a tensor's."""
    if not kind.HasField("tensor_type"):
        return 0, None, kind.SerializeToString()
    tensor = kind.tensor_type
    if not tensor.HasField("shape"):
        return tensor.elem_type, None, b""
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    return tensor.elem_type, shape, b""


def _convolved(node: Node) -> dict[int, Dim]:
    """A convolution that keeps a symbolic length, or pads it by a constant."""
    kernel = dims.static(node.operand(1).shape[2:])
    if kernel is None or node.attrs.get("auto_pad", b"NOTSET") != b"NOTSET":
        return {}
    count, found = len(kernel), {}
    for axis in range(count):
        if node.attrs.get("strides", (1,) * count)[axis] == 1:
            reach = node.attrs.get("dilations", (1,) * count)[axis] * (kernel[axis] - 1)
            padding = sum(node.attrs.get("pads", (0,) * 2 * count)[axis::count])
            found[2 + axis] = node.operand(0).shape[2 + axis] + padding - reach
    return found


def _top(node: Node) -> dict[int, Dim]:
    count = as_list(node.operand(1))
    return {node.attrs.get("axis", -1) % node.operand(0).rank: count[0]} if count else {}


def _padded(node: Node) -> dict[int, Dim]:
    x, pads = node.operand(0), as_list(node.operand(1))
    axes = as_static(node.optional(3)) if node.optional(3) else range(x.rank)
    if pads is None or axes is None:
        return {}
    return {a % x.rank: x.shape[a] + dims.total(pads[i :: len(axes)]) for i, a in enumerate(axes)}


def _strided(node: Node) -> dict[int, Dim]:
    x, lengths, found = node.operand(0), node.graph.lengths, {}
    starts, stops, axes, steps = (as_static(node.optional(index)) for index in range(1, 5))
    if not (starts and stops and axes and steps):
        return {}
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        length = x.shape[axis]
        if (start, step) == (-1, -1) and stop <= -END:
            found[axis % x.rank] = length
        first, last = (lengths.clamped(end, length) if step > 0 else None for end in (start, stop))
        if first is not None and last is not None:
            span = lengths.maximum(last - first, 0)
            found[axis % x.rank] = lengths.resolve(dims.floor_divide(span + step - 1, step))
    return found


# Symbolic lengths that ONNX's inference has no arithmetic for.
_COMPUTED = {"Conv": _convolved, "TopK": _top, "Pad": _padded, "Slice": _strided}
