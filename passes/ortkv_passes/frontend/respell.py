"""Rewrites ONNX's many operators that move entries as views. Where a function returns None, the
operator stays.

    Pad(x, [0, 2])  ->  concat(x, repeat(0, 2))
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from onnx import TensorProto, numpy_helper

from ..ir import dims, views
from ..ir.attributes import Note, to_protos
from ..ir.build import build, cast, op, remake
from ..ir.constants import as_integers, as_list, as_static, integers, iota, scalar
from ..ir.dims import Dim
from ..ir.graph import BOOL, FLOAT, FLOATS, INT32, INT64, Node, Tensor
from ..ir.lengths import END
from ..ir.marks import window, with_length
from ..ir.registry import Registry
from ..limits import MAX_LENGTH_TEXT
from .rounding import truncated

Result = Tensor | Sequence[Tensor] | None
_SPELLINGS = Registry[Result]()
spelling = _SPELLINGS.add
_LITERALS = {"value_int": "i8", "value_ints": "i8", "value_float": "f4", "value_floats": "f4"}
_PLAIN = {BOOL, INT32, INT64, *FLOATS, TensorProto.INT8, TensorProto.UINT8}
_SHAPE_ARITHMETIC = ("Cast", "Add", "Sub", "Mul", "Div", "ReduceProd", "reshape", "concat", "slice")


def respell(node: Node) -> Sequence[Tensor] | None:
    if node.op == "Identity":
        return node.operands
    if node.op not in _SPELLINGS:
        return None
    for index, tensor in enumerate(node.operands):
        sequence = index == 0 and tensor.op == "SequenceConstruct"
        ranked = tensor.known_shape is not None or (index == 0 and node.op == "Reshape")
        if not sequence and not (ranked and tensor.dtype in _PLAIN):
            return None
    result = _SPELLINGS[node.op](node)
    return [result] if isinstance(result, Tensor) else result


@spelling("Dropout")
def dropout(node: Node) -> Result:
    if Note.DRAW in node.attrs:
        return None
    x = node.operand(0)
    return [x, views.full(node.graph, True, BOOL, x.shape)][: node.output_count]


@spelling("Cast CastLike")
def conversion(node: Node) -> Result:
    dtype = node.attrs["to"] if node.op == "Cast" else node.operand(1).dtype
    x = node.operand(0)
    rounds = dtype in (INT32, INT64) and x.dtype in FLOATS and node.graph.lengths.of_stream
    if rounds and (length := truncated(x)) is not None:
        return views.reshape(integers(node.graph, length, dtype), x.shape)
    return cast(x, dtype) if dtype in _PLAIN else None


@spelling("Constant")
def constant(node: Node) -> Result:
    (name, value), *_ = node.attrs.items()
    if name == "value":
        array = numpy_helper.to_array(to_protos(node.attrs)[0].t)
        return None if array.dtype == object else views.constant(node.graph, array)
    if name in _LITERALS:
        entries = value if isinstance(value, tuple | int | float) else ()
        return views.constant(node.graph, np.array(entries, _LITERALS[name]))
    return None


@spelling("Shape")
def shape(node: Node) -> Result:
    return integers(
        node.graph, node.operand(0).shape[node.attrs.get("start") : node.attrs.get("end")]
    )


@spelling("Size")
def size(node: Node) -> Result:
    return integers(node.graph, dims.product(node.operand(0).shape))


@spelling("Reshape")
def reshape(node: Node) -> Result:
    x, target = node.operand(0), as_list(_in_int64(node.operand(1)))
    copies = not node.attrs.get("allowzero")
    if target is None or (x.known_shape is None and (-1 in target or 0 in target)):
        return None
    target = [x.shape[axis] if dim == 0 and copies else dim for axis, dim in enumerate(target)]
    if -1 in target:
        rest = dims.product(dim for dim in target if dim != -1)
        if rest == 0:
            return None
        node.graph.lengths.copied_at_zero.update(dims.leaves(rest) if copies else ())
        quotient = node.graph.lengths.quotient(dims.product(x.shape), rest)
        target[target.index(-1)] = quotient
    elif x.known_shape is not None:
        node.graph.lengths.equate(dims.product(x.shape), dims.product(target))
    return None if len(repr(target)) > 4 * MAX_LENGTH_TEXT else views.reshape(x, target)


def _in_int64(x: Tensor, depth: int = 0) -> Tensor:
    """A shape as if int32 never wrapped. Where it does, the original's Reshape fails."""
    if (entries := as_integers(x)) is not None:
        return integers(x.graph, entries)
    is_integer = all(t.dtype in (INT32, INT64) for t in x.node.operands)
    if x.op not in _SHAPE_ARITHMETIC or not is_integer or depth == 6:
        return cast(x, INT64)
    wide = [t and _in_int64(t, depth + 1) for t in x.node.inputs]
    return wide[0] or x if x.op == "Cast" else remake(x.node, wide)[0]


@spelling("Flatten")
def flatten(node: Node) -> Result:
    x, axis = node.operand(0), node.attrs.get("axis", 1)
    return views.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@spelling("Squeeze")
def squeeze(node: Node) -> Result:
    x = node.operand(0)
    lengths = node.graph.lengths
    settled = all(
        isinstance(n, int) or (lengths.of_stream and lengths.ordered(2, n)) for n in x.shape
    )
    ones = [axis for axis, dim in enumerate(x.shape) if dim == 1]
    axes = as_static(node.optional(1)) if node.optional(1) else ones if settled else None
    if axes is None or (node.optional(1) and not axes):
        return None
    dropped = {axis % x.rank for axis in axes}
    for axis in dropped:
        node.graph.lengths.equate(x.shape[axis], 1)
    return views.reshape(x, [dim for axis, dim in enumerate(x.shape) if axis not in dropped])


@spelling("Unsqueeze")
def unsqueeze(node: Node) -> Result:
    x, axes = node.operand(0), as_static(node.operand(1))
    if axes is None:
        return None
    target = list(x.shape)
    for axis in sorted(axis % (x.rank + len(axes)) for axis in axes):
        target.insert(axis, 1)
    return views.reshape(x, target)


@spelling("Transpose")
def transpose(node: Node) -> Result:
    x, perm = node.operand(0), node.attrs.get("perm")
    return views.transpose(x, perm if isinstance(perm, tuple) else range(x.rank)[::-1])


@spelling("Concat")
def concat(node: Node) -> Result:
    rank = node.operand(0).rank
    if any(part.rank != rank for part in node.operands):
        return None
    return views.concat(node.operands, node.attrs["axis"] % rank)


@spelling("Expand")
def expand(node: Node) -> Result:
    x, target = node.operand(0), as_list(node.operand(1))
    if target is None:
        return None
    x = views.with_rank(x, max(x.rank, len(target)))
    target = [1] * (x.rank - len(target)) + target
    for have, want in zip(x.shape, target, strict=True):
        if have != 1 and node.graph.lengths.broadcast(have, want) not in (have, want):
            return None
        if have not in (1, want) and want != 1 and not isinstance(have, int):
            return None  # until the two are known to be equal, x may yet be the one to broadcast
    return views.broadcast(x, tuple(target))


@spelling("ConstantOfShape")
def constant_of_shape(node: Node) -> Result:
    target, given = as_list(node.operand(0)), to_protos(node.attrs)
    if target is None or (given and given[0].t.data_type not in _PLAIN):
        return None
    if not given:
        return views.full(node.graph, 0, FLOAT, tuple(target))
    value = numpy_helper.to_array(given[0].t).reshape(())
    return views.full(node.graph, value, given[0].t.data_type, tuple(target))


@spelling("Tile")
def tile(node: Node) -> Result:
    x, counts = node.operand(0), as_list(node.operand(1))
    for axis, count in enumerate(counts or ()):
        x = views.repeat(x, axis, 1, count)
    return None if counts is None else x


@spelling("Range")
def range_(node: Node) -> Result:
    ends = [_whole_number(tensor) for tensor in node.operands]
    start, limit, step = ends
    if start is None or limit is None or not isinstance(step, int) or step == 0:
        return None
    graph, lengths = node.graph, node.graph.lengths
    distance = lengths.maximum(limit - start if step > 0 else start - limit, 0)
    count = lengths.resolve(dims.floor_divide(distance + abs(step) - 1, abs(step)))
    if step == 1:
        return cast(iota(graph, start, count), node.operand(0).dtype)
    offsets = op("Mul", iota(graph, 0, count), integers(graph, step))
    return cast(op("Add", offsets, integers(graph, start)), node.operand(0).dtype)


def _whole_number(x: Tensor) -> Dim | None:
    if x.dtype in FLOATS and x.fill is not None:
        return int(x.fill) if float(x.fill).is_integer() and abs(x.fill) < 2**24 else None
    entries = as_list(x.source if x.op == "Cast" and x.dtype == FLOAT else x)
    return entries[0] if entries else None


def _is_far(offset: Dim) -> bool:
    """Counting on from such a diagonal could overflow."""
    return isinstance(offset, int) and abs(offset) >= END


def _diagonals(x: Tensor, offset: Dim, comparison: str) -> Tensor:
    rows, columns = x.shape[-2:]
    shifted = views.reshape(iota(x.graph, offset, rows), (rows, 1))
    return op(comparison, views.reshape(iota(x.graph, 0, columns), (1, columns)), shifted)


@spelling("Trilu")
def triangle(node: Node) -> Result:
    x, offset = node.operand(0), as_list(node.optional(1)) if node.optional(1) else [0]
    if not offset or _is_far(offset[0]) or x.dtype in (TensorProto.INT8, TensorProto.BFLOAT16):
        return None
    kept = _diagonals(
        x, offset[0], "GreaterOrEqual" if node.attrs.get("upper", 1) else "LessOrEqual"
    )
    if x.dtype == BOOL:
        return op("And", kept, x)
    return op("Where", kept, x, scalar(node.graph, 0, x.dtype))


@spelling("EyeLike")
def eye(node: Node) -> Result:
    x, offset = node.operand(0), node.attrs.get("k", 0)
    if _is_far(offset):
        return None
    return cast(_diagonals(x, offset, "Equal"), node.attrs.get("dtype", x.dtype))


@spelling("Pad")
def pad(node: Node) -> Result:
    x, pads = node.operand(0), as_list(node.operand(1))
    axes = as_static(node.optional(3)) if node.optional(3) else range(x.rank)
    if pads is None or axes is None or node.attrs.get("mode", b"constant") != b"constant":
        return None
    if not all(isinstance(n, int) or node.graph.lengths.nonnegative(n) for n in pads):
        return None
    given = node.optional(2)
    if given is not None and dims.product(given.shape) != 1:
        return None
    value = views.reshape(given, ()) if given else scalar(node.graph, 0, x.dtype)
    for index, axis in enumerate(axis % x.rank for axis in axes):
        counts = pads[index :: len(axes)]
        cropped = [-n if isinstance(n, int) and n < 0 else 0 for n in counts]
        if not node.graph.lengths.ordered(sum(cropped), x.shape[axis]):
            return None
        x = views.slice_(x, window(axis, cropped[0], x.shape[axis] - cropped[1]))
        counts = [n + crop for n, crop in zip(counts, cropped, strict=True)]
        before, after = (views.broadcast(value, with_length(x.shape, axis, n)) for n in counts)
        x = views.concat([before, x, after], axis) if counts != [0, 0] else x
    return x


def pieces(x: Tensor, axis: int, sizes: Sequence[Dim]) -> list[Tensor]:
    ends = accumulate([0, *sizes], lambda a, b: a + b)
    return [views.slice_(x, window(axis, *pair)) for pair in pairwise(ends)]


@spelling("Split SplitToSequence")
def split(node: Node) -> Result:
    x, given = node.operand(0), node.optional(1)
    axis = node.attrs.get("axis", 0) % x.rank
    length, sizes = x.shape[axis], as_list(given)
    if node.op == "Split" and given is None:
        each = dims.divide(length, node.output_count)
        each = -(-length // node.output_count) if isinstance(length, int) else each
        sizes = None if each is None else [each] * (node.output_count - 1)
        sizes = None if sizes is None else [*sizes, length - dims.total(sizes)]
    elif node.op != "Split" and (given is None or given.rank == 0):
        each = 1 if given is None else (sizes or [0])[0]
        if not isinstance(length, int) or not isinstance(each, int) or each < 1:
            return None
        sizes = [min(each, length - start) for start in range(0, length, each)]
    if not sizes or any(isinstance(size, int) and size < 0 for size in sizes):
        return None
    if node.graph.lengths.equate(dims.total(sizes), length) and dims.total(sizes) != length:
        return None
    parts = pieces(x, axis, sizes)
    if node.op == "Split":
        return parts
    if given is None and not node.attrs.get("keepdims", 1):
        parts = [views.reshape(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]
    return build(node.graph, "SequenceConstruct", parts, {})


@spelling("SequenceAt")
def sequence_item(node: Node) -> Result:
    items, position = node.operand(0).node.operands, as_static(node.operand(1))
    return items[position[0]] if position and -len(items) <= position[0] < len(items) else None


@spelling("ConcatFromSequence")
def concat_sequence(node: Node) -> Result:
    items = node.operand(0).node.operands
    if any(item.known_shape is None or item.dtype not in _PLAIN for item in items):
        return None
    axis = node.attrs["axis"] % (items[0].rank + node.attrs.get("new_axis", 0))
    if node.attrs.get("new_axis"):
        items = [views.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in items]
    return views.concat(items, axis)
