"""Writes ONNX graphs as Python expressions. onnxscript would add seconds to the first call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import onnx

OPSET = 18
FLOAT, INT8, INT32, INT64, BOOL, FLOAT16, DOUBLE = 1, 3, 6, 7, 9, 10, 11  # TensorProto.DataType
Signature = tuple[int, int]
"""An element type and a rank."""


def _binary(name: str, swapped: bool = False) -> Callable[[Value, Any], Value]:
    return lambda x, y: x.op.node(name, *((y, x) if swapped else (x, y)))[0]


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph being built. Types must match: write `x * 2.0` for a float32 x."""

    op: Builder
    name: str

    __add__, __radd__ = _binary("Add"), _binary("Add", True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", True)
    __lt__, __gt__, __matmul__ = _binary("Less"), _binary("Greater"), _binary("MatMul")
    __and__, __or__ = _binary("And"), _binary("Or")

    def __neg__(self) -> Value:
        return self.op.Neg(self)

    def __invert__(self) -> Value:
        return self.op.Not(self)


class Builder:
    """`op.Name(*inputs, **attributes)` adds that operator of opset 18, and returns its output.

    An input may be an array, a number or a list: integers become int64, and floats float32.
    A string names a tensor of an existing graph, and "" leaves an input out. New names start
    with `prefix`. End with `model` for a whole graph, or `take` for nodes to put into another.
    """

    def __init__(self, prefix: str = "built/") -> None:
        import onnx

        self._onnx = onnx
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: dict[str, Signature] = {}
        self._constants: dict[tuple[Any, ...], onnx.TensorProto] = {}
        self._functions: dict[tuple[str, str], onnx.FunctionProto] = {}
        self._names = (f"{prefix}{number}" for number in itertools.count())

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if not name[0].isupper():
            raise AttributeError(name)
        return partial(self._first_output, name)

    def node(
        self, name: str, *inputs: Any, outputs: int | Sequence[str] = 1, **attributes: Any
    ) -> list[Value]:
        """Add an operator. `outputs` is their number, or their names."""
        if isinstance(outputs, int):
            outputs = [next(self._names) for _ in range(outputs)]
        names = [self._name(x) for x in inputs]
        self.add(self._onnx.helper.make_node(name, names, outputs, **attributes))
        return [Value(self, output) for output in outputs]

    def call(self, function: onnx.FunctionProto, *inputs: Any) -> list[Value]:
        """Add a node that calls `function`, whose body `model` will include."""
        self._functions[function.domain, function.name] = function
        outputs = len(function.output)
        return self.node(function.name, *inputs, outputs=outputs, domain=function.domain)

    def add(self, *nodes: onnx.NodeProto) -> None:
        """Add existing nodes as they are."""
        self._nodes += nodes

    def input(self, name: str, dtype: int, rank: int) -> Value:
        self._inputs[name] = dtype, rank
        return Value(self, name)

    def length(self, x: Value, axis: int) -> Value:
        """One entry of x's shape, as a tensor of shape [1]."""
        return self.Shape(x, start=axis, end=axis + 1)

    def shape(self, *lengths: Value | int) -> Value:
        return self.Concat(*([n] if isinstance(n, int) else n for n in lengths), axis=0)

    def count_to(self, length: Value) -> Value:
        return self.Range(0, self.Squeeze(length), 1)

    def on_device(self, length: Value) -> Value:
        """The same length, for arithmetic with tensors. Used as it is, it needs a Memcpy node.

        Range reads its bounds on the host, and writes on the device.
        """
        return self.Range(start := self.Squeeze(length), start + 1, 1)

    def rows(self, x: Value, rows: Value) -> Value:
        """`x[b, h, rows[b, h]]` for x of rank 4."""
        return self.GatherND(x, self.Unsqueeze(rows, [3]), batch_dims=2)

    def top(self, x: Value, count: Value, largest: bool = True) -> list[Value]:
        """The extreme values on the last axis and their indices. A tie goes to the lower index."""
        return self.node("TopK", x, count, outputs=2, axis=-1, largest=int(largest))

    def loop(
        self,
        count: Value,
        body: Callable[..., Sequence[Value]],
        carried: Sequence[tuple[Value, Signature | onnx.TypeProto]] = (),
        stacked: Sequence[Signature] = (),
    ) -> list[Value]:
        """`body(index, *carried)` returns the next carried values, and then those to stack."""
        outer, self._nodes = self._nodes, []
        kinds = [kind for _, kind in carried]
        index, going, *state = (self._fresh() for _ in range(2 + len(carried)))
        results = [self.Identity(x) for x in (going, *body(index, *state))]
        inputs = zip((index, going, *state), [(INT64, 0), (BOOL, 0), *kinds], strict=True)
        outputs = zip(results, [(BOOL, 0), *kinds, *stacked], strict=True)
        graph = self._onnx.helper.make_graph(
            self._nodes,
            "body",
            [self._declared(x.name, kind) for x, kind in inputs],
            [self._declared(x.name, kind) for x, kind in outputs],
        )
        self._nodes = outer
        first = (x for x, _ in carried)
        total = len(carried) + len(stacked)
        return self.node("Loop", self.Squeeze(count), True, *first, outputs=total, body=graph)

    def take(self) -> list[onnx.NodeProto]:
        """The nodes added since the last `take`, after a Constant for each of their constants."""
        make = self._onnx.helper.make_node
        constants = [make("Constant", [], [c.name], value=c) for c in self._constants.values()]
        nodes, self._nodes, self._constants = self._nodes, [], {}
        return constants + nodes

    def model(self, outputs: Mapping[str, tuple[Value, Signature]]) -> onnx.ModelProto:
        """A model of every input and node so far, with these outputs by name."""
        helper = self._onnx.helper
        named = [helper.make_node("Identity", [x.name], [n]) for n, (x, _) in outputs.items()]
        graph = helper.make_graph(
            self._nodes + named,
            "built",
            [self._declared(name, kind) for name, kind in self._inputs.items()],
            [self._declared(name, kind) for name, (_, kind) in outputs.items()],
            list(self._constants.values()),
        )
        versions = {"": OPSET} | {domain: 1 for domain, _ in self._functions}
        versions |= {node.domain: 1 for node in self._nodes if node.domain}
        imports = [helper.make_opsetid(*entry) for entry in versions.items()]
        functions = list(self._functions.values())
        return helper.make_model(graph, opset_imports=imports, ir_version=10, functions=functions)

    def _first_output(self, name: str, *inputs: Any, **attributes: Any) -> Value:
        return self.node(name, *inputs, **attributes)[0]

    def _fresh(self) -> Value:
        return Value(self, next(self._names))

    def _declared(self, name: str, kind: Signature | onnx.TypeProto) -> onnx.ValueInfoProto:
        if not isinstance(kind, tuple):
            return self._onnx.helper.make_value_info(name, kind)
        return self._onnx.helper.make_tensor_value_info(name, kind[0], [None] * kind[1])

    def _name(self, x: Any) -> str:
        if isinstance(x, Value | str):
            return x if isinstance(x, str) else x.name
        array = np.asarray(x)
        if not isinstance(x, np.ndarray) and array.dtype.kind != "b":
            array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self._onnx.numpy_helper.from_array(array, self._fresh().name)
        return self._constants[key].name
