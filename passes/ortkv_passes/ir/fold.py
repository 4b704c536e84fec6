"""Evaluating small constants, and arithmetic on lengths, while the graph is built."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from ..limits import MAX_FOLDED, MAX_LENGTH_TEXT, MAX_TRACKED_INTEGERS
from . import dims, periodic, views
from .attributes import model_of, node_proto, split_op
from .bounds import COMPARISONS, compared
from .constants import as_integers, integers
from .dims import Dim
from .graph import BOOL, INT32, INT64, Node, Tensor, Type
from .lengths import Lengths
from .overflow import fits

# A folded DequantizeLinear would take a weight out of its QDQ group.
# A recurrent layer on no rows would abort the process.
_KEPT = {"DequantizeLinear", "Loop", "Scan", "If", "GRU", "LSTM", "RNN"}


def quiet_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return options


def fold_constants(node: Node, types: Sequence[Type]) -> list[Tensor] | None:
    """Run a node with small constant operands and results, in the engine that would run it."""
    domain, name = split_op(node.op)
    if domain or name in _KEPT or any(t.value is None for t in node.operands):
        return None
    for shape in [kind.shape for kind in types] + [tensor.shape for tensor in node.operands]:
        if (known := dims.static(shape)) is None or math.prod(known) > MAX_FOLDED:
            return None
    names = ["" if tensor is None else f"x{index}" for index, tensor in enumerate(node.inputs)]
    results = [f"y{index}" for index in range(len(types))]
    constants = [
        numpy_helper.from_array(tensor.value, name)
        for name, tensor in zip(names, node.inputs, strict=True)
        if tensor is not None and tensor.value is not None
    ]
    proto = node_proto(node.op, names, results, node.attrs)
    model = model_of(proto, {"": node.graph.opset}, initializer=constants)
    if (values := _run(model.SerializeToString())) is None:
        return None
    wanted = [helper.tensor_dtype_to_np_dtype(kind.dtype) if kind.dtype else None for kind in types]
    if any(v.dtype != w or v.dtype.kind not in "biuf" for v, w in zip(values, wanted, strict=True)):
        return None
    return [views.constant(node.graph, value) for value in values]


@lru_cache(256)  # a graph is read several times, and a session takes a millisecond to open
def _run(model: bytes) -> list[np.ndarray] | None:
    try:
        session = InferenceSession(model, quiet_options(), ["CPUExecutionProvider"])
        return session.run(None, {})
    except Exception:  # no kernel, or an error that belongs to run time: leave the node
        return None


def _quotient(lengths: Lengths, a: Dim, b: Dim) -> Dim | None:
    """Div rounds towards zero, so it is a floor only where no sign is in doubt."""
    if b == 0 or not (lengths.nonnegative(a) and dims.nonnegative(b)):
        return None
    return lengths.resolve(dims.floor_divide(a, b))


def _remainder(lengths: Lengths, a: Dim, b: Dim) -> Dim | None:
    quotient = _quotient(lengths, a, b)
    return None if quotient is None else a - b * quotient


def _modulus(lengths: Lengths, a: Dim, b: Dim) -> Dim | None:
    """Of a negative number too, as in the padding `-n % 4`."""
    positive = isinstance(b, int) and b > 0
    return a - b * periodic.floor_divide(a, b) if positive else _remainder(lengths, a, b)


def _comparison(name: str) -> Callable[..., bool | None]:
    def compare(lengths: Lengths, a: Dim, b: Dim) -> bool | None:
        return compared(name, lengths.range(a - b), (0, 0))

    return compare


_ARITHMETIC: dict[str, Callable[..., Dim | None]] = {
    "Add": lambda lengths, a, b: a + b,
    "Sub": lambda lengths, a, b: a - b,
    "Mul": lambda lengths, a, b: a * b,
    "Neg": lambda lengths, a: -a,
    "Abs": lambda lengths, a: a if lengths.nonnegative(a) else None,
    "Cast": lambda lengths, a: a,
    "Div": _quotient,
    "Mod": _remainder,
    "Min": lambda lengths, *values: reduce(lengths.minimum, values),
    "Max": lambda lengths, *values: reduce(lengths.maximum, values),
    **{name: _comparison(name) for name in COMPARISONS},
    "Where": lambda lengths, condition, a, b: a if condition else b,
}


def fold_integers(node: Node, kind: Type) -> Tensor | None:
    """Arithmetic on small tensors of symbolic lengths."""
    if kind.dtype not in (INT32, INT64, BOOL) or (shape := dims.static(kind.shape)) is None:
        return None
    if not 0 < math.prod(shape) <= MAX_TRACKED_INTEGERS:
        return None
    operands = [t.value if t.dtype == BOOL else as_integers(t) for t in node.operands]
    arrays = [array for array in operands if array is not None]
    if not arrays or len(arrays) < len(operands):
        return None
    result = _evaluate(node, arrays, kind.dtype)
    if result is None or any(e is None or len(repr(e)) > MAX_LENGTH_TEXT for e in result.flat):
        return None
    result = result.reshape(shape)
    if kind.dtype == BOOL:
        return views.constant(node.graph, result.astype(bool))
    if not all(fits(entry, kind.dtype) for entry in result.flat):
        return None
    return integers(node.graph, result, kind.dtype)


def _evaluate(node: Node, arrays: list[np.ndarray], dtype: int) -> np.ndarray | None:
    first = arrays[0]
    if node.op == "Gather" and dims.static(arrays[1].flat) is not None:
        axis, indices = node.attrs.get("axis", 0), arrays[1].astype(np.int64)
        inside = (-first.shape[axis] <= indices) & (indices < first.shape[axis])
        return np.array(np.take(first, indices, axis), object) if inside.all() else None
    if node.op == "OneHot" and dims.static([*first.flat, *arrays[1].flat]) is not None:
        depth, (off, on) = arrays[1].item(), arrays[2]
        hot = [[on if n in (i, i + depth) else off for n in range(depth)] for i in first.flat]
        result = np.array(hot, object).reshape(*first.shape, depth)
        return np.moveaxis(result, -1, node.attrs.get("axis", -1))
    if node.op == "Slice" and len(arrays) == 5 and dims.static(np.concatenate(arrays[1:])):
        for start, stop, axis, step in zip(*arrays[1:], strict=True):
            start = max(start, -first.shape[axis])  # backwards, Python would then take nothing
            first = first[(slice(None),) * (axis % first.ndim) + (slice(start, stop, step),)]
        return first
    if node.op in ("ReduceProd", "ReduceSum") and first.ndim == 1 and node.axes:
        combine = operator.mul if node.op == "ReduceProd" else operator.add
        return np.array(reduce(combine, first), object) if node.axes.inputs[0][0] is None else None
    boolean_cast = node.op == "Cast" and BOOL in (dtype, node.operand(0).dtype)
    if node.op not in _ARITHMETIC or boolean_cast or (first.dtype == bool) != (node.op == "Where"):
        return None
    function, lengths = _ARITHMETIC[node.op], node.graph.lengths
    if lengths.of_stream and node.op == "Mod" and not node.attrs.get("fmod"):
        function = _modulus
    entries = np.frompyfunc(lambda *values: function(lengths, *values), len(arrays), 1)(*arrays)
    return np.array(entries, object)
