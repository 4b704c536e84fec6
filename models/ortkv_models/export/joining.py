"""Joins graphs that were traced on the two sides of a branch on a length.

They share every node that they can, so an If holds only what differs:

    Relu(Mul(x, 2)), Relu(Neg(x))  ->  Relu(If(condition, Mul(x, 2), Neg(x)))
"""

import functools
import hashlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx
import onnx_ir as ir
import sympy
from onnx import TensorProto, helper

from ortkv_models.result import ExportError

_ARITHMETIC = {name: name for name in ("Add", "Mul", "Pow", "Min", "Max", "Mod")} | {
    "PythonMod": "Mod",
    "PowByNatural": "Pow",
}
_LOGIC = {
    "Equality": "Equal",
    "StrictLessThan": "Less",
    "LessThan": "LessOrEqual",
    "StrictGreaterThan": "Greater",
    "GreaterThan": "GreaterOrEqual",
    **{name: name for name in ("And", "Or", "Not")},
}


class Value(NamedTuple):
    term: int
    output: int = 0


@dataclass(frozen=True)
class _Term:
    node: onnx.NodeProto
    """With no inputs. An input or weight of the graph has no operator, and is named."""
    inputs: Sequence[Value | None]
    needs: int
    """A bit for each term that runs whenever this one does."""


class Joiner:
    """Holds each distinct node of several graphs once, in an order in which they can run."""

    def __init__(self, first: ir.Model) -> None:
        self.frame = ir.to_proto(first)
        self.terms: list[_Term] = []
        self.known: dict[tuple, int] = {}
        self.weights: dict[str, TensorProto] = {}
        self.types: dict[Value | None, tuple[int, int | None]] = {}

    def read(self, model: ir.Model) -> list[Value]:
        """The outputs of a graph with the inputs of the first."""
        graph = ir.to_proto(model).graph
        values = {value.name: self._named(value.name) for value in graph.input}
        for tensor in graph.initializer:
            name, tensor.name = tensor.name, ""
            tensor.name = f"weight_{hashlib.sha256(tensor.SerializeToString()).hexdigest()[:24]}"
            self.weights[tensor.name], values[name] = tensor, self._named(tensor.name)
            self.types[values[name]] = tensor.data_type, len(tensor.dims)
        for node in graph.node:
            if any(attribute.HasField("g") for attribute in node.attribute):
                raise ExportError("a graph with torch.cond cannot be joined with another")
            bare = helper.make_node(node.op_type, [], [""] * len(node.output), domain=node.domain)
            bare.attribute.extend(node.attribute)
            term = self._add(bare, [values.get(name) for name in node.input]).term
            values |= {name: Value(term, i) for i, name in enumerate(node.output) if name}
        for info in [*graph.input, *graph.value_info, *graph.output]:
            kind = info.type.tensor_type
            if info.name in values:
                rank = len(kind.shape.dim) if kind.HasField("shape") else None
                self.types[values[info.name]] = kind.elem_type, rank
        return [values[value.name] for value in graph.output]

    def choose(self, condition: sympy.Basic, then: Value, otherwise: Value) -> Value:
        """A value that is `then` where the condition on the inputs' lengths holds."""
        test = self._expression(condition)
        parts: dict[tuple[Value, Value], list | None] = {}
        waiting = [(then, otherwise)]
        while waiting:
            if (pair := waiting.pop()) not in parts:
                parts[pair] = self._input_pairs(*pair)
                waiting += [(a, b) for a, b in parts[pair] or () if a != b]
        joined: dict[tuple, Value] = {}
        for (a, b), pairs in sorted(parts.items()):
            if a == b:
                return a
            if pairs is None:
                joined[a, b] = self._operator("If", test, a, b)
            else:
                inputs = [joined.get(pair, pair[0]) for pair in pairs]
                joined[a, b] = Value(self._add(self.terms[a.term].node, inputs).term, a.output)
            self.types[joined[a, b]] = self.types.get(a, (TensorProto.UNDEFINED, None))
        return joined[then, otherwise]

    def model(self, outputs: Sequence[Value]) -> ir.Model:
        frame = self.frame.graph
        results = [helper.make_value_info(value.name, value.type) for value in frame.output]
        for result in results:  # A length that was inferred on one side may not hold on the other.
            for length in result.type.tensor_type.shape.dim:
                length.Clear()
        given = {Value(i): t.node.name for i, t in enumerate(self.terms) if not t.node.op_type}
        nodes = self._nodes(outputs, [value.name for value in results], given, itertools.count())
        graph = helper.make_graph(nodes, frame.name, frame.input, results, [*self.weights.values()])
        versions = {"opset_imports": self.frame.opset_import, "ir_version": self.frame.ir_version}
        return ir.from_proto(helper.make_model(graph, **versions))

    def _input_pairs(self, a: Value, b: Value) -> list | None:
        """The inputs side by side, if one node could compute both values."""
        first, second = self.terms[a.term], self.terms[b.term]
        if (first.node, a.output, len(first.inputs)) != (second.node, b.output, len(second.inputs)):
            return None
        pairs = list(zip(first.inputs, second.inputs, strict=True))
        alike = (x == y or self.types.get(x, False) == self.types.get(y) for x, y in pairs)
        return pairs if all(alike) else None

    def _nodes(
        self, results: Sequence[Value], labels: Sequence[str], outer: dict, counter: Iterator[int]
    ) -> list[onnx.NodeProto]:
        names, nodes, needs = dict(outer), [], self._needs(results)
        for index, term in enumerate(self.terms):
            if not needs >> index & 1 or Value(index) in names:
                continue
            nodes.append(node := onnx.NodeProto())
            node.CopyFrom(term.node)
            inputs = term.inputs[:1] if node.op_type == "If" else term.inputs
            node.input.extend(names.get(value, "") for value in inputs)
            arms = zip(("then_branch", "else_branch"), term.inputs[len(inputs) :], strict=False)
            for side, value in arms:
                assert value is not None
                label = f"joined_{next(counter)}"
                result = helper.make_empty_tensor_value_info(label)
                body = self._nodes([value], [label], names, counter)
                graph = helper.make_graph(body, side, [], [result])
                node.attribute.append(helper.make_attribute(side, graph))
            for output in range(len(node.output)):
                node.output[output] = names[Value(index, output)] = f"joined_{next(counter)}"
        pairs = zip(results, labels, strict=True)
        return nodes + [helper.make_node("Identity", [names[v]], [label]) for v, label in pairs]

    def _expression(self, expression: sympy.Basic) -> Value:
        if expression.is_Integer:
            return self._operator("Constant", value_int=int(str(expression)))
        if expression.is_Symbol:
            name, axis = next(
                (value.name, axis)
                for value in self.frame.graph.input
                for axis, length in enumerate(value.type.tensor_type.shape.dim)
                if length.dim_param == str(expression)
            )
            shape = self._operator("Shape", self._named(name))
            return self._operator("Gather", shape, self._expression(sympy.Integer(axis)))
        kind, parts = type(expression).__name__, [self._expression(a) for a in expression.args]
        if kind == "Unequality":
            return self._operator("Not", self._operator("Equal", *parts))
        if kind in ("FloorDiv", "CleanDiv"):  # ONNX's Div rounds towards zero.
            whole = self._operator("Sub", parts[0], self._operator("Mod", *parts))
            return self._operator("Div", whole, parts[1])
        if (op := (_ARITHMETIC | _LOGIC).get(kind)) is None:
            raise ExportError(f"the condition {expression} is not one on integers")
        if op == "Not":
            return self._operator(op, *parts)
        return functools.reduce(lambda left, right: self._operator(op, left, right), parts)

    def _named(self, name: str) -> Value:
        return self._add(onnx.NodeProto(name=name), [])

    def _operator(self, op: str, *inputs: Value, **attributes: int) -> Value:
        return self._add(
            helper.make_node(op, [], [""], None, None, None, None, **attributes), inputs
        )

    def _add(self, node: onnx.NodeProto, inputs: Sequence[Value | None]) -> Value:
        index = self.known.setdefault((node.SerializeToString(), *inputs), len(self.terms))
        if index == len(self.terms):
            needs = self._needs(inputs)
            if node.op_type == "If":
                test, then, otherwise = (self._needs([value]) for value in inputs)
                needs = test | then & otherwise
            self.terms.append(_Term(node, inputs, needs | 1 << index))
        return Value(index)

    def _needs(self, values: Iterable[Value | None]) -> int:
        return functools.reduce(operator.or_, (self.terms[v.term].needs for v in values if v), 0)
