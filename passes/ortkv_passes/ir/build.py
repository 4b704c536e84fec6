"""Building operators, and building a node again on other operands."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from . import bounds, dims, fold, views
from .attributes import Note
from .constants import integers, iota, scalar
from .dims import Atom, Dim
from .graph import INT64, PRIMITIVES, Graph, Node, Tensor
from .infer import infer, label_lengths
from .marks import Mark
from .registry import SIMPLIFIERS, axes_of
from .stage import RANDOM

Operands = Sequence[Tensor | None]


def op(name: str, *inputs: Tensor | None, **attrs: Any) -> Tensor:
    graph = next(tensor.graph for tensor in inputs if tensor is not None)
    return build(graph, name, inputs, attrs)[0]


def cast(x: Tensor, dtype: int) -> Tensor:
    return x if x.dtype == dtype else op("Cast", x, to=dtype)


def reduce(name: str, x: Tensor, axes: Sequence[int], keepdims: int) -> Tensor:
    if name == "ReduceSum" or x.graph.opset >= 18:
        return op(name, x, integers(x.graph, list(axes)), keepdims=keepdims)
    return op(name, x, axes=tuple(axes), keepdims=keepdims)


def build(
    graph: Graph, name: str, inputs: Operands, attrs: dict[str, Any], output_count: int = 1
) -> tuple[Tensor, ...]:
    """The outputs of a node, or simpler tensors equal to them."""
    operands = list(inputs)
    while operands and operands[-1] is None:
        operands.pop()
    node = Node(graph, name, tuple(operands), attrs, output_count)
    if Note.DRAW in attrs:  # its value tells two draws apart
        if node.key not in graph.built:
            graph.built[node.key] = graph.add(node, infer(node), frozenset([RANDOM]))
    elif node.key not in graph.built:
        node.axes = axes_of(node)
        simpler = SIMPLIFIERS[name](node) if name in SIMPLIFIERS else None
        graph.built[node.key] = (simpler,) if simpler else _before_repeats(node) or _simplest(node)
    return graph.built[node.key]


def _simplest(node: Node) -> tuple[Tensor, ...]:
    types = infer(node)
    if node.output_count == 1:
        if simpler := fold.fold_integers(node, types[0]):
            return (simpler,)
        shape = tuple(dim for dim in types[0].shape or () if dim is not None)
        if node.axes and shape == types[0].shape and (simpler := bounds.decide(node, shape)):
            return (simpler,)
    if folded := fold.fold_constants(node, types):
        return tuple(folded)
    outputs = node.graph.add(node, types)
    outputs[0].bounds = bounds.integer_bounds(node)
    return outputs


def carriers(node: Node, label: Hashable) -> list[tuple[int, int]]:
    """The operands that have a label, as (input, axis)."""
    return [
        (index, list(labels).index(label))
        for index, tensor in enumerate(node.inputs)
        if tensor is not None and node.axes and label in (labels := node.axes.of_input(index))
    ]


def row_labels(node: Node) -> list[Hashable]:
    outputs = node.axes.outputs if node.axes else [()]
    return [x for x in outputs[0] if x is not None and all(x in labels for labels in outputs)]


def _before_repeats(node: Node) -> tuple[Tensor, ...] | None:
    """Compute a row-wise operator once and repeat its result, or leave the repeat to broadcast."""
    axes = node.axes
    if axes is None or not any(tensor.op == "repeat" for tensor in node.operands):
        return None
    lengths = label_lengths(node)
    for label in row_labels(node):
        long = [(i, axis) for i, axis in carriers(node, label) if node.operand(i).shape[axis] != 1]
        found = {i: f for i, axis in long if (f := views.unrepeat(node.operand(i), axis))}
        if not found or any(node.operand(i).shape[axis] != lengths[label] for i, axis in long):
            continue
        of_stream = node.graph.lengths.of_stream
        if any(of_stream.intersection(dims.leaves(outer)) for _, outer, _ in found.values()):
            continue  # Rows that a stream repeats may yet attend to each other.
        inputs = list(node.inputs)
        if len(found) == len(long) and len({f[1:] for f in found.values()}) == 1:
            for index, (source, _, _) in found.items():
                inputs[index] = source
            _, outer, count = next(iter(found.values()))
            outputs = remake(node, inputs)
            places = [list(labels).index(label) for labels in axes.outputs]
            return tuple(
                views.repeat(*pair, outer, count) for pair in zip(outputs, places, strict=True)
            )
        if axes.mutual:
            for index, axis in long:
                inputs[index] = views.unbroadcast(node.operand(index), axis)
            if tuple(inputs) != node.inputs:
                return remake(node, inputs)
    return None


def remake(
    node: Node, inputs: Operands, values: Mapping[Atom, Dim] | None = None
) -> tuple[Tensor, ...]:
    """The same operator on other operands, with `values` put in for lengths that it mentions."""
    graph, attrs = node.graph, node.attrs
    if node.op not in PRIMITIVES:  # only those mention lengths
        if tuple(inputs) == node.inputs and node.outputs:
            return node.outputs
        return build(graph, node.op, inputs, attrs, node.output_count)
    put: Callable[[Dim], Dim] = lambda dim: dims.substitute(dim, values or {})  # noqa: E731
    given = [tensor for tensor in inputs if tensor is not None]
    match node.op:
        case "input" | "constant":
            return node.outputs
        case "integers":
            entries = np.array([put(entry) for entry in attrs["entries"]], object)
            result = integers(graph, entries.reshape(attrs["dims"]), node.outputs[0].dtype)
        case "iota":
            result = iota(graph, put(attrs["start"]), put(attrs["count"]))
        case "reshape":
            result = views.reshape(given[0], [put(dim) for dim in attrs["dims"]])
        case "transpose":
            result = views.transpose(given[0], attrs["perm"])
        case "slice":
            axis, outer, offsets = attrs["window"]
            result = views.slice_(given[0], Mark(axis, put(outer), tuple(map(put, offsets))))
        case "concat":
            result = views.concat(given, attrs["axis"], put(attrs["outer"]))
        case "repeat":
            result = views.repeat(given[0], attrs["axis"], put(attrs["outer"]), put(attrs["count"]))
        case "barrier":
            result = graph.view("barrier", given, given[0].dtype, given[0].shape)
    return (result,)


def all_true(x: Tensor) -> Tensor:
    """A boolean scalar. Counting failures is right for an empty tensor too."""
    failures = cast(op("Not", x), INT64)
    if x.known_shape != ():
        flat = op("Reshape", failures, views.constant(x.graph, np.array([-1])))
        if dims.static(x.known_shape) is None:  # CUDA refuses to sum no entries
            flat = op("Concat", flat, integers(x.graph, [0]), axis=0)
        failures = reduce("ReduceSum", flat, [0], keepdims=0)
    return op("Equal", failures, scalar(x.graph, 0, INT64))
