"""Finds the original's nodes that hold something for each pair of rows, as in a neighbour search.

Like the rest of the check it shares nothing with the compiler's passes. Axes count from the end,
as broadcasting aligns them.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx
from onnx import numpy_helper

Node = onnx.NodeProto
Place = tuple[int, int]  # a node's index, and one of its inputs
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Neg", "Abs", "Sqrt", "Reciprocal"),
    *("Exp", "Log", "Tanh", "Sigmoid", "Relu", "Clip", "Cast", "Identity", "IsNaN", "Where"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "Not", "And", "Or"),
}


class _Axes(NamedTuple):
    rows: int
    columns: int | None  # None once they are reduced


class Pairs(NamedTuple):
    nodes: list[int]
    sliced: dict[Place, int]  # the operands from outside that may have rows, and on which axis
    results: dict[str, int]  # and their rows' axes
    columns: str  # a tensor with an entry or more for each column


class PairFinder:
    def __init__(
        self,
        graph: onnx.GraphProto,
        types: Mapping[str, onnx.TypeProto.Tensor],
        readers: Mapping[str, Sequence[int]],
    ) -> None:
        self._nodes, self._readers = list(graph.node), readers
        self._makers = {name: i for i, node in enumerate(graph.node) for name in node.output}
        self._shapes = {
            name: [dim.dim_value for dim in kind.shape.dim]
            for name, kind in types.items()
            if kind.HasField("shape")
        }
        self._constants = {t.name: t for t in graph.initializer if not t.external_data}
        constants = (n for n in graph.node if n.op_type == "Constant" and n.attribute[0].t.dims)
        self._constants |= {node.output[0]: node.attribute[0].t for node in constants}
        self._weights = {tensor.name for tensor in graph.initializer}

    def starting_at(self, index: int) -> Pairs | None:
        """From a node that pairs its operands' rows, to where one of those axes is reduced."""
        return next(filter(None, (self._grown(index, *s) for s in self._starts(index))), None)

    def _starts(self, index: int) -> Iterator[tuple[_Axes, str]]:
        node = self._nodes[index]
        if node.domain or len(node.input) != 2 or not self._shapes.keys() >= {*node.input}:
            return
        a, b = node.input
        if node.op_type == "MatMul" and self._weights.isdisjoint(node.input):
            yield _Axes(-2, -1), b
        elif node.op_type in _ELEMENTWISE:
            for x, y in ((a, b), (b, a)):
                for rows in self._only_in(x, y)[-1:]:
                    yield from ((_Axes(rows, columns), y) for columns in self._only_in(y, x)[-1:])

    def _is_long(self, name: str, axis: int | None) -> bool:
        shape = self._shapes.get(name, [])
        return axis is not None and -axis <= len(shape) and shape[axis] != 1

    def _only_in(self, x: str, y: str) -> list[int]:
        axes = range(-len(self._shapes[x]), 0)
        return [axis for axis in axes if self._is_long(x, axis) and not self._is_long(y, axis)]

    def _holds_pairs(self, name: str, axes: _Axes) -> bool:
        maker = self._nodes[self._makers[name]].op_type if name in self._makers else ""
        return maker in _ELEMENTWISE and all(self._is_long(name, axis) for axis in axes)

    def _grown(self, first: int, start: _Axes, columns: str) -> Pairs | None:
        inside, results = {first: start}, {}  # each node has the axes of its operands
        sliced: dict[Place, int] = {}
        pending, made = [first], {}
        while pending:
            index = pending.pop()
            node, axes = self._nodes[index], inside[index]
            if node.domain or (after := self._after(node, axes, index == first)) is None:
                return None
            read = node.input if node.op_type in _ELEMENTWISE else node.input[:1]
            sliced |= {(index, slot): axes.rows for slot, name in enumerate(read) if name}
            makers = (
                self._makers[x] for x in read if index != first and self._holds_pairs(x, axes)
            )
            found = [i for i in dict.fromkeys(makers) if i not in inside]
            inside |= dict.fromkeys(found, axes)
            for name in node.output:
                made[name] = after.rows
                if after.columns is None:
                    results[name] = after.rows
                    continue
                if -1 in self._readers[name]:
                    return None
                found += (new := [i for i in dict.fromkeys(self._readers[name]) if i not in inside])
                inside |= dict.fromkeys(new, after)
            pending += found
        for index in inside:  # What is made in a block must be read as one.
            for slot, name in enumerate(self._nodes[index].input):
                if name in results or (name in made and sliced.pop((index, slot), 0) != made[name]):
                    return None
        is_read_early = any(0 <= i < max(inside) for name in results for i in self._readers[name])
        return (
            Pairs(sorted(inside), sliced, results, columns)
            if results and not is_read_early
            else None
        )

    def _after(self, node: Node, axes: _Axes, is_first: bool) -> _Axes | None:
        """Where the rows and columns lie in a node's results. None if it mixes rows."""
        name, given = node.op_type, {a.name: a for a in node.attribute}
        if name in _ELEMENTWISE:
            return axes
        if name == "MatMul":
            is_plain = axes.rows == -2 and len(self._shapes.get(node.input[1], [])) > 1
            return (
                (axes if is_first else _Axes(-2, None)) if is_plain and axes.columns == -1 else None
            )
        if name in ("TopK", "Softmax", "ArgMin", "ArgMax"):
            mixed = [given["axis"].i if "axis" in given else 0 if name.startswith("Arg") else -1]
        elif name.startswith("Reduce") and "axes" in given:
            mixed = list(given["axes"].ints)
        elif name.startswith("Reduce") and node.input[-1] in self._constants:
            mixed = numpy_helper.to_array(self._constants[node.input[-1]]).ravel().tolist()
        else:
            return None
        rank = len(self._shapes.get(node.input[0], []))
        mixed = [axis - rank if axis >= 0 else axis for axis in mixed]
        if not rank or not mixed or axes.rows in mixed:
            return None
        if name == "Softmax":
            return axes
        dropped = mixed if "keepdims" in given and not given["keepdims"].i else []
        rows, columns = (
            axis + sum(axis < other for other in dropped) for axis in (axes.rows, axes.columns or 0)
        )
        return _Axes(rows, None if axes.columns in mixed else columns)
