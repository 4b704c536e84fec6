"""Tensors, nodes and the graph that owns them. Building a node twice returns the first."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from . import dims
from .axes import Axes
from .dims import Atom, Dim, Poly, Shape
from .lengths import Lengths
from .stage import NO_CAUSES, RANDOM, Causes, Stage, side_of, stage_of, union
from .weights import Weight

BOOL, INT32, INT64 = TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64
FLOAT, DOUBLE = TensorProto.FLOAT, TensorProto.DOUBLE
HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
FLOATS = (FLOAT, DOUBLE, *HALVES)

VIEWS = ("reshape", "transpose", "slice", "concat", "repeat", "barrier")
LEAVES = ("input", "constant", "integers", "iota")
PRIMITIVES = (*VIEWS, *LEAVES)  # they hold shapes and offsets as symbolic attributes


class Origin(NamedTuple):
    """The original node that something was derived from. Only messages and probes read it."""

    position: int
    name: str
    op: str

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op})"


class Type(NamedTuple):
    dtype: int  # 0 if unknown, or not a tensor
    shape: tuple[Dim | None, ...] | None
    proto: bytes = b""  # the TypeProto of a sequence, map or optional


@dataclass(eq=False, repr=False, slots=True)
class Tensor:
    graph: Graph
    node: Node
    index: int
    dtype: int
    known_shape: Shape | None
    causes: Causes
    stage: Stage
    type_proto: bytes = b""
    value: np.ndarray | None = None  # of a constant; a view, if it is large
    fill: np.ndarray | None = None  # the scalar that every entry holds
    bounds: tuple[Dim, Dim] | None = None  # of an integer tensor's entries, inclusive
    tiles: int = 1  # counted through Concat, to bound the work on one tensor
    joined: bool = False  # a Concat whose tiles depend on different queries

    @property
    def shape(self) -> Shape:
        if self.known_shape is None:
            raise TypeError(f"{self} has no known rank")
        return self.known_shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def op(self) -> str:
        return self.node.op

    @property
    def source(self) -> Tensor:
        """The first operand of the node that makes it."""
        return self.node.operand(0)

    @property
    def on_queries(self) -> bool:
        return self.stage is Stage.QUERIES

    @property
    def is_constant(self) -> bool:
        return self.stage is Stage.CONSTANT

    @property
    def is_random(self) -> bool:
        return RANDOM in self.causes

    @property
    def side(self) -> Causes:
        return side_of(self.causes)

    def reads(self, stage: Stage) -> bool:
        """Whether it depends on a value of that stage, which need not be its latest."""
        return any(cause.stage is stage for cause in self.causes)

    def __repr__(self) -> str:
        return f"%{self.node.id}.{self.index}={self.op}{self.known_shape}"


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """An ONNX operator (`MatMul`, `com.microsoft::Gelu`) or one of the `PRIMITIVES`."""

    graph: Graph
    op: str
    inputs: tuple[Tensor | None, ...]
    attrs: dict[str, Any]
    output_count: int = 1
    id: int = -1
    origin: Origin = field(default=Origin(-1, "", ""))
    outputs: tuple[Tensor, ...] = ()
    atoms: tuple[Atom, ...] = ()  # the lengths that the attributes mention
    axes: Axes | None = None
    weight: Weight | None = None

    def operand(self, index: int) -> Tensor:
        tensor = self.inputs[index]
        if tensor is None:
            raise TypeError(f"{self.op} has no input {index}")
        return tensor

    def optional(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def needs(self) -> list[Tensor]:
        """The tensors that its lengths are read from."""
        return [self.graph.measures[atom].tensor for atom in self.atoms]

    @property
    def key(self) -> tuple[Any, ...]:
        return self.op, self.inputs, tuple(sorted(self.attrs.items())), self.output_count

    def __repr__(self) -> str:
        return f"{self.outputs} <- {self.inputs} {self.attrs}"


def symbolic_attributes(node: Node) -> Iterator[Poly]:
    pending = list(node.attrs.values()) if node.op in PRIMITIVES else []
    while pending:
        value = pending.pop()
        if isinstance(value, Poly):
            yield value
        elif isinstance(value, tuple):
            pending.extend(value)


class Measure(NamedTuple):
    """Where a length is read at run time: a tensor's axis, or with None its one value."""

    tensor: Tensor
    axis: int | None


class Graph:
    """Every node built so far, by every pass. A model is whatever its outputs reach."""

    def __init__(self, opsets: dict[str, int], lengths: Lengths | None = None) -> None:
        self.opsets = opsets
        self.lengths = lengths or Lengths()
        self.origin = Origin(-1, "", "")
        self.built: dict[tuple[Any, ...], tuple[Tensor, ...]] = {}
        self.measures: dict[Atom, Measure] = {}
        self.node_count = 0

    @property
    def opset(self) -> int:
        return self.opsets[""]

    def add(
        self, node: Node, types: Sequence[Type], causes: Causes = NO_CAUSES
    ) -> tuple[Tensor, ...]:
        """Add a node as it is. A length of None becomes a new atom, read at run time."""
        node.id, node.origin = self.node_count, self.origin
        self.node_count += 1
        for tensor in node.operands:
            causes = union(causes, tensor.causes)
        atoms = {atom: None for dim in symbolic_attributes(node) for atom in dims.leaves(dim)}
        for atom in atoms:
            causes = union(causes, self.lengths.causes_of[atom])
        node.atoms = tuple(atoms)
        outputs = []
        for index, (dtype, shape, proto) in enumerate(types):
            tensor = Tensor(self, node, index, dtype, None, causes, stage_of(causes), proto)
            if shape is not None:
                tensor.known_shape = tuple(
                    self._extent(tensor, axis) if dim is None else dim
                    for axis, dim in enumerate(shape)
                )
            outputs.append(tensor)
        node.outputs = tuple(outputs)
        return node.outputs

    def _extent(self, tensor: Tensor, axis: int) -> Dim:
        atom = Atom(f"#{tensor.node.id}.{tensor.index}.{axis}", "measured")
        return self.declare(atom, Measure(tensor, axis), tensor.causes)

    def declare(self, atom: Atom, measure: Measure, causes: Causes) -> Dim:
        self.measures[atom], self.lengths.causes_of[atom] = measure, causes
        return dims.of(atom)

    @contextmanager
    def measuring(self, measures: Mapping[Atom, Measure]) -> Iterator[None]:
        """Read some lengths elsewhere for a while: the query graph has no anchors to measure."""
        before = {atom: self.measures[atom] for atom in measures}
        self.measures.update(measures)
        try:
            yield
        finally:
            self.measures.update(before)

    def view(
        self, op: str, inputs: Sequence[Tensor], dtype: int, shape: Shape, **attrs: Any
    ) -> Tensor:
        """A primitive, with no simplification."""
        node = Node(self, op, tuple(inputs), attrs)
        key = (*node.key, dtype)
        if key not in self.built:
            self.built[key] = self.add(node, [Type(dtype, shape)])
        return self.built[key][0]

    def input(self, name: str, kind: Type, causes: Causes) -> Tensor:
        return self.add(Node(self, "input", (), {"name": name}), [kind], causes)[0]


def commuted(x: Tensor, name: str) -> Iterator[tuple[Tensor, Tensor]]:
    """If x is that commutative operator, its operands both ways round."""
    if x.op == name and all(tensor.known_shape is not None for tensor in x.node.operands):
        a, b = x.node.operands
        yield from ((a, b), (b, a))
