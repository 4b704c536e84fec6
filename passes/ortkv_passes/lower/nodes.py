"""Turns one graph into ONNX nodes."""

from collections.abc import Mapping

import numpy as np
from onnx import FunctionProto, GraphProto, NodeProto, TensorProto, helper

from ..errors import CompileError
from ..ir.attributes import Note, node_proto, split_op
from ..ir.graph import PRIMITIVES, Node, Tensor
from ..ir.names import Names
from ..ir.protos import all_nodes, defined_names, names_read, subgraphs
from ..ir.registry import BODIES
from ..ir.source import Source
from ..ir.weights import Weight
from ..ops.tiling.loop import TILE, TILES
from ..partition.schedule import in_order, is_stored
from ..program import EntryPoint, Program
from .loops import as_loop, restacked
from .spell import Speller


class OnnxNodes:
    """The nodes of a graph, their constants and functions, and the inputs that they read."""

    def __init__(self, program: Program, entry: EntryPoint) -> None:
        self.read: set[Tensor] = set()
        self.functions: dict[tuple[str, str], FunctionProto] = {}
        self.opaque: dict[str, Tensor] = {}  # ONNX Runtime cannot infer the shapes of our kernels
        self._bodies = {**BODIES, **program.target.bodies}
        self._names = Names([*entry.inputs, *entry.outputs, *_looked_up(program.source)])
        self._values = {x: name for name, x in entry.inputs.items()}
        self._tiles: dict[str, Node] = {}
        tabulates = bool(program.stream) and program.target.tabulates_lengths
        self._speller = Speller(self._names, self._name_of, program.graph, tabulates)
        self.nodes, self.constants = self._speller.nodes, self._speller.constants
        with program.graph.measuring(entry.measures):
            for node in in_order(program.graph, entry) if entry.order is None else entry.order:
                if node.op == TILE:
                    self._values |= {x: self._names.numbered("rows") for x in node.outputs}
                    self._tiles[node.attrs["loop"]] = node
                elif node.op == TILES:
                    self._add_loop(node)
                elif node.op not in PRIMITIVES:
                    self.nodes.append(self._operator(node))
                elif node.op != "input":
                    self._values[node.outputs[0]] = self._speller.spell(node)
            self._speller.put_table_first([*map(self._values.get, entry.outputs.values())])
        self._name_outputs(entry.outputs)

    def _name_of(self, x: Tensor) -> str:
        if x.op == "input":
            if x not in self._values:
                raise CompileError(
                    f"This graph is not supported: a length follows from earlier rows of "
                    f"{x.node.attrs['name']!r} in a way that the cache cannot keep."
                )
            self.read.add(x)
        elif is_stored(x):
            return self._speller.constant(x.node.weight or Weight.of(np.asarray(x.value)))
        return self._values[x]

    def _operator(self, node: Node) -> NodeProto:
        captured = node.attrs.get(Note.CAPTURES, ())
        inputs = [self._name_of(tensor) if tensor else "" for tensor in node.inputs]
        own = len(inputs) - len(captured)
        name = split_op(node.op)[1]
        for tensor in node.outputs:
            unused = tensor.index in node.attrs.get(Note.UNUSED, ())
            self._values[tensor] = "" if unused else self._names.numbered(name.lower())
        outputs = [self._values[tensor] for tensor in node.outputs]
        proto = node_proto(node.op, inputs[:own], outputs, node.attrs)
        proto.name = self._names.plain(node.origin.name or name)
        outer = dict(zip(captured, inputs[own:], strict=True))
        if split_op(node.op)[0]:  # a name that it keeps may also be that of one of our inputs
            outer = {key: self._speller.node("Identity", value) for key, value in outer.items()}
        self._rename(proto, outer)
        if node.op in self._bodies:
            body = self._bodies[node.op](node)
            proto.op_type, proto.overload = body.name, body.overload
            self.functions[body.name, body.overload] = body
            self.opaque.update(zip(outputs, node.outputs, strict=True))
        return proto

    def _add_loop(self, node: Node) -> None:
        start, size = map(self._name_of, self._tiles[node.attrs["loop"]].outputs)
        inputs = [*map(self._name_of, node.operands)]
        outputs = {self._names.numbered("tiles"): x for x in node.outputs}
        proto = as_loop(node, inputs, [*outputs], (start, size), self._speller, self._names)
        proto.name = self._names.plain(f"tiles of {node.origin.name}")
        inner = {name for graph in subgraphs(proto) for name in defined_names(graph)}
        self.opaque = {name: x for name, x in self.opaque.items() if name not in inner} | outputs
        self.nodes.append(proto)
        for (name, x), is_joined in zip(outputs.items(), node.attrs["joins"], strict=True):
            self._values[x] = name if is_joined else restacked(name, x.shape, self._speller)

    def _rename(self, owner: NodeProto, outer: Mapping[str, str]) -> None:
        """Point subgraphs' captures at our values, and keep their own names out of the way."""
        for graph in subgraphs(owner):
            own = {name: self._names.numbered("inner") for name in defined_names(graph)}
            kept = {name: name for name in _interface(owner, graph) if name in own}
            scope = {**outer, **own, **kept, "": ""}
            for node in graph.node:
                for names in (node.input, node.output):
                    names[:] = [scope[name] for name in names]
                self._rename(node, scope)
            sparse = [tensor.values for tensor in graph.sparse_initializer]
            for value in (*graph.input, *graph.output, *graph.initializer, *sparse):
                value.name = scope[value.name]
            del graph.value_info[:]

    def _empty(self, name: str, x: Tensor) -> NodeProto:
        """OpenVINO reads a constant with no entries as a scalar."""
        zero = Weight.of(np.zeros((), helper.tensor_dtype_to_np_dtype(x.dtype)))
        inputs = [self._speller.constant(zero), self._speller.vector(x.shape)]
        return helper.make_node("Expand", inputs, [name], self._names.numbered("empty"))

    def _name_outputs(self, outputs: Mapping[str, Tensor]) -> None:
        nodes, renamed = self.nodes, {}
        made = {name for node in nodes for name in node.output}
        captured = {n for node in nodes for g in subgraphs(node) for n in names_read(g)}
        for name, tensor in outputs.items():
            if is_stored(tensor) and 0 in tensor.shape and tensor.dtype != TensorProto.STRING:
                nodes.append(self._empty(name, tensor))
                continue
            value = self._name_of(tensor)
            if value in made and value not in renamed and value not in captured:
                renamed[value] = name
                self.opaque.pop(value, None)
            elif value != name:
                nodes.append(
                    helper.make_node("Identity", [value], [name], self._names.numbered("copy"))
                )
        for node in nodes:
            for names in (node.input, node.output):
                if any(name in renamed for name in names):
                    names[:] = [renamed.get(name, name) for name in names]


def _interface(owner: NodeProto, graph: GraphProto) -> list[str]:
    """ONNX's operators bind a subgraph by position. Others, such as BeamSearch, may use names."""
    return [value.name for value in (*graph.input, *graph.output)] if owner.domain else []


def _looked_up(source: Source) -> list[str]:
    return [n for o in all_nodes(source.nodes) for g in subgraphs(o) for n in _interface(o, g)]
