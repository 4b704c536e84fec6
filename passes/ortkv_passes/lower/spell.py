"""Spells primitives, and symbolic lengths, as standard ONNX nodes.

slice(x, 0:A on axis 1)  ->  Slice(x, [0], Gather(Shape(anchors), [1]), [1])
"""

from collections.abc import Callable, Collection, Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from ..ir import dims
from ..ir.dims import Atom, Dim, Shape
from ..ir.graph import INT64, Graph, Node, Tensor
from ..ir.marks import with_length
from ..ir.names import Names
from ..ir.protos import all_nodes
from ..ir.weights import Weight
from .length_table import BINARY, LengthTable

_END = np.iinfo(np.int64).max


class Speller:
    """Appends to `nodes`. Values are names here, and asking for one twice gives the first."""

    def __init__(
        self, names: Names, name_of: Callable[[Tensor], str], graph: Graph, tabulates: bool
    ) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, Weight] = {}
        self._names, self._name_of, self._measures = names, name_of, graph.measures
        self._known: dict[Any, str] = {}
        self._table = LengthTable(graph.measures) if tabulates else None

    def node(self, op: str, *inputs: str, **attrs: Any) -> str:
        key = op, inputs, repr(attrs)
        if key not in self._known:
            name = self._known[key] = self._names.numbered(op.lower())
            self.nodes.append(helper.make_node(op, inputs, [name], name, **attrs))
        return self._known[key]

    def constant(self, value: Weight | Sequence[int] | int) -> str:
        weight = value if isinstance(value, Weight) else Weight.of(np.array(value, np.int64))
        key = weight.dtype, weight.shape, weight.identity
        if key not in self._known:
            self._known[key] = self._names.numbered("constant")
            self.constants[self._known[key]] = weight
        return self._known[key]

    def vector(self, lengths: Sequence[Dim]) -> str:
        if (known := dims.static(lengths)) is not None:
            return self.constant(known)
        if self._table and (sums := self._table.sums(lengths)):
            if (key := ("lengths", *lengths)) not in self._known:
                self._known[key] = self._names.numbered("lengths")
                self._table.wanted[self._known[key]] = sums
            return self._known[key]
        parts = [self._length(dim) for dim in lengths]
        return parts[0] if len(parts) == 1 else self.node("Concat", *parts, axis=0)

    def put_table_first(self, results: Collection[str | None]) -> None:
        """Once all else is spelled."""
        if not (table := self._table):
            return
        read = {*results, *(name for node in all_nodes(self.nodes) for name in node.input)}
        table.wanted = {name: sums for name, sums in table.wanted.items() if name in read}
        if table.wanted:
            split = table.spell(self._name_of, self.node, self.constant)
            needed = set(split.input)
            for node in reversed(self.nodes):
                needed.update(node.input if needed.intersection(node.output) else ())
            self.nodes.sort(key=lambda node: needed.isdisjoint(node.output))
            self.nodes.insert(sum(not needed.isdisjoint(n.output) for n in self.nodes), split)

    def _scalar(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return self.constant(dim)
        if (atom := dims.as_atom(dim)) and not atom.args:
            source, axis = self._measures[atom]
            if axis is None and source.known_shape == ():
                return self._name_of(source)
        return self.node("Squeeze", self.vector([dim]), self.constant([0]))

    def _length(self, dim: Dim) -> str:
        """As a vector of one."""
        terms = []
        for monomial, coefficient in dims.terms(dim) or [((), 0)]:
            factors = [self._atom(atom) for atom in monomial]
            factors += [self.constant([coefficient])] if coefficient != 1 or not factors else []
            terms.append(reduce(lambda a, b: self.node("Mul", a, b), factors))
        return reduce(lambda a, b: self.node("Add", a, b), terms)

    def _atom(self, atom: Atom) -> str:
        if atom.args:
            a, b = map(self._length, atom.args)
            if atom.kind == "broadcast":
                return self.node("Where", self.node("Equal", a, self.constant([1])), b, a)
            return self.node(BINARY[atom.kind], a, b)
        source, axis = self._measures[atom]
        if axis is None:
            return self._reshape(self._name_of(source), source.shape, (1,))
        return self.node("Gather", self.node("Shape", self._name_of(source)), self.constant([axis]))

    def spell(self, node: Node) -> str:
        attrs, result = node.attrs, node.outputs[0]
        inputs = [self._name_of(tensor) for tensor in node.operands]
        match node.op:
            case "barrier":
                return inputs[0]
            case "transpose" if _moves_only_ones(result):
                return self._reshape(inputs[0], result.source.shape, result.shape)
            case "transpose":
                return self.node("Transpose", inputs[0], perm=attrs["perm"])
            case "reshape":
                return self._reshape(inputs[0], result.source.known_shape, result.shape)
            case "iota":
                ends = attrs["start"], attrs["start"] + attrs["count"], 1
                return self.node("Range", *map(self._scalar, ends))
            case "integers":
                entries = attrs["entries"]
                name = self._scalar(entries[0]) if not result.rank else self.vector(entries)
                name = self._reshape(name, (len(entries),), result.shape) if result.rank else name
                return name if result.dtype == INT64 else self.node("Cast", name, to=result.dtype)
            case "repeat":
                return self._repeat(inputs[0], result)
        axis, outer = attrs["window"][:2] if node.op == "slice" else (attrs["axis"], attrs["outer"])
        shapes = [_unfolded(tensor.shape, axis, outer) for tensor in (*node.operands, result)]
        inputs = [
            self._reshape(name, tensor.shape, shape)
            for name, tensor, shape in zip(inputs, node.operands, shapes, strict=False)
        ]
        axis += outer != 1
        if node.op == "concat":
            return self._reshape(self.node("Concat", *inputs, axis=axis), shapes[-1], result.shape)
        start, stop = (_index(end, shapes[0][axis]) for end in attrs["window"].offsets)
        sliced = self.node(
            "Slice", inputs[0], self.vector([start]), self.vector([stop]), self.constant([axis])
        )
        return self._reshape(sliced, shapes[-1], result.shape)

    def _repeat(self, name: str, result: Tensor) -> str:
        axis, outer, count = (result.node.attrs[key] for key in ("axis", "outer", "count"))
        source = spread = result.source.shape
        if count == 0:  # ONNX Runtime removes an Expand whose constant shape has nothing above 1
            return self.node("Slice", name, *map(self.constant, ([0], [0], [axis])))
        if source[axis] != 1:
            inner = dims.exact(source[axis], outer)
            spread, axis = (*source[:axis], outer, 1, inner, *source[axis + 1 :]), axis + 1
        counts = self.vector(with_length((1,) * len(spread), axis, count))
        expanded = self.node("Expand", self._reshape(name, source, spread), counts)
        return self._reshape(expanded, with_length(spread, axis, count), result.shape)

    def _reshape(self, name: str, source: Shape | None, target: Shape) -> str:
        """With a constant shape wherever 0 and -1, or adding and dropping ones, can say it."""
        if source == target:
            return name
        symbolic = [axis for axis, dim in enumerate(target) if not isinstance(dim, int)]
        if source is not None and symbolic and 0 not in target:
            if len(symbolic) == 1:
                return self.node("Reshape", name, self.vector(with_length(target, symbolic[0], -1)))
            if all(source[axis : axis + 1] == target[axis : axis + 1] for axis in symbolic):
                copied = [dim if isinstance(dim, int) else 0 for dim in target]
                return self.node("Reshape", name, self.constant(copied))
            if added := _extra_ones(source, target):
                return self.node("Unsqueeze", name, self.constant(added))
            if dropped := _extra_ones(target, source):
                return self.node("Squeeze", name, self.constant(dropped))
        exact = {"allowzero": 1} if symbolic or 0 in target else {}
        return self.node("Reshape", name, self.vector(target), **exact)


def _unfolded(shape: Shape, axis: int, outer: Dim) -> Shape:
    if outer == 1:
        return shape
    return (*shape[:axis], outer, dims.exact(shape[axis], outer), *shape[axis + 1 :])


def _index(offset: Dim, length: Dim) -> Dim:
    """Counted from the end where that makes it a constant."""
    from_end = offset - length
    if isinstance(offset, int) or not isinstance(from_end, int):
        return offset
    return from_end or _END


def _extra_ones(short: Shape, long: Shape) -> list[int]:
    rest, extra = list(short), []
    for axis, dim in enumerate(long):
        if rest and rest[0] == dim:
            rest.pop(0)
        elif dim == 1:
            extra.append(axis)
        else:
            return []
    return [] if rest else extra


def _moves_only_ones(x: Tensor) -> bool:
    moving = [axis for axis in x.node.attrs["perm"] if x.source.shape[axis] != 1]
    return moving == sorted(moving)
