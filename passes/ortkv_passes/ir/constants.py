"""Tensors with no operands: constants, symbolic integers and ranges."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from ..limits import MAX_FOLDED, MAX_TRACKED_INTEGERS
from . import dims
from .dims import Dim
from .graph import INT32, INT64, Graph, Node, Tensor, Type
from .weights import Weight


def stored(graph: Graph, weight: Weight) -> Tensor:
    key = ("constant", weight.dtype, weight.shape, weight.identity)
    if key not in graph.built:
        node = Node(graph, "constant", (), {}, weight=weight)
        graph.built[key] = graph.add(node, [Type(weight.dtype, weight.shape)])
        set_value(graph.built[key][0], weight.value)
    return graph.built[key][0]


def set_value(tensor: Tensor, value: np.ndarray | None) -> None:
    tensor.value = value
    if value is None or not 0 < value.size <= MAX_FOLDED:
        return
    if value.size == 1:
        tensor.fill = value.reshape(())
    if tensor.dtype in (INT32, INT64):
        tensor.bounds = int(value.min()), int(value.max())


def scalar(graph: Graph, value: Any, dtype: int) -> Tensor:
    return stored(graph, Weight.of(np.array(value, helper.tensor_dtype_to_np_dtype(dtype))))


def integers(graph: Graph, values: Dim | Sequence[Dim] | np.ndarray, dtype: int = INT64) -> Tensor:
    """A small tensor of lengths, or of arithmetic on them."""
    array = np.array(values, object)
    entries = tuple(array.flat)
    if dims.static(entries) is not None:
        return stored(graph, Weight.of(array.astype(helper.tensor_dtype_to_np_dtype(dtype))))
    tensor = graph.view("integers", (), dtype, array.shape, entries=entries, dims=array.shape)
    if len(set(entries)) == 1:
        tensor.bounds = entries[0], entries[0]
    return tensor


def as_integers(tensor: Tensor | None) -> np.ndarray | None:
    """The entries of a small integer tensor, as an object array of lengths."""
    if tensor is None or tensor.dtype not in (INT32, INT64):
        return None
    if tensor.op == "integers":
        return np.array(tensor.node.attrs["entries"], object).reshape(tensor.node.attrs["dims"])
    if tensor.value is not None and tensor.value.size <= MAX_TRACKED_INTEGERS:
        return tensor.value.astype(object)
    shape = dims.static(tensor.known_shape)
    if shape is None or math.prod(shape) > MAX_TRACKED_INTEGERS:
        return None
    if tensor.bounds is not None and tensor.bounds[0] == tensor.bounds[1]:
        return np.full(shape, tensor.bounds[0], object)
    if tensor.op == "repeat" and (once := as_integers(tensor.source)) is not None:
        axis, outer, count = (tensor.node.attrs[name] for name in ("axis", "outer", "count"))
        return np.repeat(once.reshape(*shape[:axis], outer, -1), count, axis).reshape(shape)
    return None


def as_list(tensor: Tensor | None) -> list[Dim] | None:
    entries = as_integers(tensor)
    return None if entries is None else list(entries.flat)


def as_static(tensor: Tensor | None) -> tuple[int, ...] | None:
    return dims.static(as_list(tensor))


def iota(graph: Graph, start: Dim, count: Dim) -> Tensor:
    """The int64 vector start, start + 1, ..."""
    if count == 1:
        return integers(graph, [start])
    tensor = graph.view("iota", (), INT64, (count,), start=start, count=count)
    if isinstance(start, int) and isinstance(count, int) and 0 <= count <= MAX_FOLDED:
        tensor.value = np.arange(start, start + count)
    tensor.bounds = start, start + count - 1
    return tensor
