"""Builds a tensor for each value of an ONNX graph, one node at a time."""

from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from functools import partial
from itertools import count
from typing import Any

from onnx import GraphProto, NodeProto, TensorProto

from .. import rules  # noqa: F401  (they register themselves)
from ..errors import CompileError, ShapeError
from ..ir import views
from ..ir.attributes import Note, from_proto
from ..ir.build import build
from ..ir.graph import Graph, Node, Origin, Tensor, Type
from ..ir.protos import all_nodes, captures, live_nodes, op_name, subgraphs
from ..ir.source import Source
from . import respell_fused, respell_grouped, respell_indexing, respell_products  # noqa: F401  (they register spellings)
from .model_file import WeightReader
from .read_scan import read_scan
from .respell import respell

_RANDOM = {"Bernoulli", "Multinomial", "com.microsoft::Sampling"}
_RANDOM |= {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_DROPOUTS = {"Dropout": 2, "com.microsoft::BiasDropout": 4}  # and their training_mode input
Scope = MutableMapping[str, Tensor]


class NodeReader:
    def __init__(self, source: Source, graph: Graph) -> None:
        self._source, self._graph = source, graph
        self._positions = count()

    def read(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The graph's outputs."""
        scope = dict(inputs)
        self._read_all(self._source.nodes, scope)
        return {o.name: self._find(o.name, scope) for o in self._source.proto.graph.output}

    def _find(self, name: str, scope: Scope) -> Tensor:
        if name not in scope:
            scope[name] = views.constant(self._graph, self._source.weights[name])
        return scope[name]

    def _read_all(self, nodes: Sequence[NodeProto], scope: Scope) -> None:
        for proto in nodes:
            label = proto.name or next(filter(None, proto.output))
            origin = self._graph.origin = Origin(next(self._positions), label, proto.op_type)
            try:
                outputs = self._taken_branch(proto, scope) or self._read(proto, scope)
            except ShapeError as error:
                raise ShapeError(f"The shapes at {origin} cannot agree: {error}.") from error
            except (LookupError, TypeError, ValueError, ArithmeticError) as error:
                raise CompileError(
                    f"Cannot read {origin}; check that it is valid: {error}"
                ) from error
            scope.update(zip(proto.output, outputs, strict=False))

    def _taken_branch(self, proto: NodeProto, scope: Scope) -> list[Tensor] | None:
        if op_name(proto) != "If" or (condition := self._find(proto.input[0], scope).fill) is None:
            return None
        wanted = "then_branch" if condition else "else_branch"
        branch = next(attribute.g for attribute in proto.attribute if attribute.name == wanted)
        return self._subgraph(branch, [], scope)

    def _subgraph(
        self, graph: GraphProto, inputs: Sequence[Tensor], scope: Scope
    ) -> list[Tensor] | None:
        if any(tensor.data_type == TensorProto.STRING for tensor in graph.initializer):
            return None
        inner: Scope = ChainMap({}, scope)
        for tensor in graph.initializer:
            inner[tensor.name] = views.constant(self._graph, WeightReader(None).read(tensor))
        inner.update(zip((value.name for value in graph.input), inputs, strict=False))
        self._read_all(live_nodes(graph), inner)
        return [self._find(output.name, inner) for output in graph.output]

    def _body(self, proto: NodeProto, scope: Scope, inputs: list[Tensor]) -> list[Tensor] | None:
        """Its nodes count as the one that holds them. None if it cannot be followed."""
        origin, reader = self._graph.origin, NodeReader(self._source, self._graph)
        try:
            return reader._subgraph(next(subgraphs(proto)), inputs, scope)
        except CompileError:
            return None
        finally:
            self._graph.origin = origin

    def _read(self, proto: NodeProto, scope: Scope) -> Sequence[Tensor]:
        name, captured = op_name(proto), tuple(captures(proto))
        inputs = [self._find(n, scope) if n else None for n in (*proto.input, *captured)]
        attrs: dict[str, Any] = {a.name: from_proto(a) for a in proto.attribute}
        outputs = list(proto.output)
        while not outputs[-1]:
            outputs.pop()
        if captured:
            attrs[Note.CAPTURES] = captured
        if "" in outputs:
            attrs[Note.UNUSED] = tuple(index for index, output in enumerate(outputs) if not output)
        if _is_random(proto, inputs):
            attrs[Note.DRAW] = self._graph.origin.position
        if outputs[-1] in (types := self._source.foreign_types):
            attrs[Note.TYPES] = tuple(types.get(output, Type(0, None)) for output in outputs)
        node = Node(self._graph, name, tuple(inputs), attrs, len(outputs))
        if name == "Scan" and (found := read_scan(node, partial(self._body, proto, scope))):
            return found
        return respell(node) or build(self._graph, name, inputs, attrs, len(outputs))


def _is_random(proto: NodeProto, inputs: Sequence[Tensor | None]) -> bool:
    for node in all_nodes([proto]):
        name = op_name(node)
        if name in _RANDOM:
            return True
        if name in _DROPOUTS and any(node.input[_DROPOUTS[name] :]):
            training = inputs[_DROPOUTS[name]] if node is proto else None
            if training is None or training.fill is None or training.fill:
                return True
    return False
