"""The operators of a compiled bundle that have a form in integers."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ..ir.names import Names
from ..ir.protos import op_name
from ..ops.attention.cached import CACHED_ATTENTION, CAUSAL_ATTENTION, CachedOperands
from ..ops.linear import LINEAR

# From the finest to the coarsest.
INTEGER_PRECISIONS = {LINEAR: ("int16", "int8", "int4"), CACHED_ATTENTION: ("int16", "int8")}
_SHOWN = CachedOperands._fields.index("shown")


class CompiledGraph:
    """One of a bundle's ONNX files, whose weights stay on disk."""

    def __init__(self, path: Path) -> None:
        self.model: ModelProto = onnx.load(path, load_external_data=False)
        self._folder, graph = path.parent, self.model.graph
        self.inputs = {value.name for value in graph.input}
        self._stored = {t.name: t for t in graph.initializer if t.name not in self.inputs}
        self._makers = {name: node for node in graph.node for name in node.output}

    def identity(self, name: str) -> Hashable:
        """Equal for constants that are made alike from the same weights, in any of the graphs."""
        if (tensor := self._stored.get(name)) is not None:
            place = [(entry.key, entry.value) for entry in tensor.external_data]
            return tensor.data_type, *tensor.dims, *place, hashlib.sha256(tensor.raw_data).digest()
        node = self._makers[name]
        attributes = (attribute.SerializeToString() for attribute in node.attribute)
        return node.op_type, *attributes, *(self.identity(x) for x in node.input if x)

    def constant(self, name: str) -> np.ndarray:
        """A weight, or one that nodes cut, join and turn."""
        if (tensor := self._stored.get(name)) is None:
            from onnx.reference import ReferenceEvaluator

            node = self._makers[name]
            opsets = {opset.domain: opset.version for opset in self.model.opset_import}
            feeds = {x: self.constant(x) for x in node.input if x}
            (value,) = ReferenceEvaluator(node, opsets).run([name], feeds)
            return np.asarray(value)
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        place = {entry.key: entry.value for entry in tensor.external_data}
        dtype, shape = helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims)
        return np.memmap(self._folder / place["location"], dtype, "r", int(place["offset"]), shape)

    def is_constant(self, name: str) -> bool:
        node = self._makers.get(name)
        return name in self._stored or bool(
            node and all(self.is_constant(x) for x in node.input if x)
        )


@dataclass
class Operator:
    """The nodes that share a weight, or the keys of a cache. They share a precision too."""

    op: str
    primes: bool
    """It is in `prime`, and not in the graphs that read the cache."""
    nodes: list[tuple[CompiledGraph, NodeProto]] = field(default_factory=list)

    @property
    def precisions(self) -> tuple[str, ...]:
        return INTEGER_PRECISIONS[self.op]

    @property
    def is_attention(self) -> bool:
        return self.op == CACHED_ATTENTION

    @property
    def gives_an_output(self) -> bool:
        return any(n.output[0] == y.name for g, n in self.nodes for y in g.model.graph.output)

    @cached_property
    def weights(self) -> np.ndarray:
        """A linear layer's, as `[inputs, outputs]`."""
        graph, node = self.nodes[0]
        weights = graph.constant(node.input[1])
        return weights.T if _is_transposed(node) else weights


def find_operators(graphs: Mapping[str, CompiledGraph]) -> dict[str, Operator]:
    """By the name of each one's first node. Those of `prime` are named last."""
    found: dict[Hashable, Operator] = {}
    for name in sorted(graphs, key=lambda name: (name != "query", name == "prime", name)):
        for node, shared in _convertible(graphs[name]):
            operator = Operator(_kind(node), name == "prime")
            found.setdefault((operator.primes, shared), operator).nodes.append((graphs[name], node))
    names = Names([])
    return {names.plain(o.nodes[0][1].name or o.op): o for o in found.values()}


def _convertible(graph: CompiledGraph) -> Iterator[tuple[NodeProto, Hashable]]:
    for node in graph.model.graph.node:
        if op_name(node) == LINEAR and graph.is_constant(node.input[1]):
            yield node, (graph.identity(node.input[1]), _is_transposed(node))
        elif _kind(node) == CACHED_ATTENTION and not any(node.input[_SHOWN : _SHOWN + 1]):
            yield node, ("cache", node.input[1]) if node.input[1] in graph.inputs else node.name


def _kind(node: NodeProto) -> str:
    return CACHED_ATTENTION if op_name(node) == CAUSAL_ATTENTION else op_name(node)


def _is_transposed(node: NodeProto) -> bool:
    return any(attribute.name == "transposed" and attribute.i for attribute in node.attribute)
