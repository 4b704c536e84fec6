"""Writing scheduled nodes as an ONNX model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx.inliner
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto, ValueInfoProto, helper

from ..core.attributes import split_op, to_protos
from ..core.graph import Node, Tensor
from ..core.topology import Topology
from ..core.weights import Weight
from ..frontend.protos import defined_names, subgraphs
from ..frontend.source import Source
from ..steps.linear import fuse_linear
from ..steps.quirks import work_around_quirks
from ..steps.schedule import schedule
from .functions import definition, with_refusals
from .names import Names
from .narrow import narrow_types, widen
from .spell import Speller
from .weights_file import WeightsFile

_SMALL = 64  # elements of a computed constant that is stored, not spelled
_IR_WITH_OVERLOADS = 10


def declare(name: str, x: Tensor, free_axis: int | None = None) -> ValueInfoProto:
    """Only fixed lengths are written: ONNX Runtime takes equal symbols as a promise."""
    if x.type_proto or not x.dtype:
        return helper.make_value_info(name, TypeProto.FromString(x.type_proto))
    shape = [
        dim if isinstance(dim, int) and axis != free_axis else None
        for axis, dim in enumerate(x.known_shape or ())
    ]
    return helper.make_tensor_value_info(name, x.dtype, None if x.known_shape is None else shape)


class Emission:
    """The nodes that compute some named outputs. `read` lists the inputs that they use."""

    def __init__(
        self,
        outputs: Mapping[str, Tensor],
        names: Names,
        input_name: Callable[[Tensor], str],
        portable: bool,
    ) -> None:
        roots = work_around_quirks([*outputs.values()])
        outputs = dict(zip(outputs, roots if portable else fuse_linear(roots), strict=True))
        self.read: dict[Tensor, str] = {}
        self._outputs, self._names, self._input_name = outputs, names, input_name
        self._portable = portable
        self._values: dict[Tensor, str] = {}
        self._functions: dict[tuple[str, str], FunctionProto] = {}
        self._opaque: list[Tensor] = []  # ONNX Runtime cannot infer the shapes of our kernels
        self._speller = Speller(names, self._name_of, next(iter(outputs.values())).graph.lengths)
        roots = [tensor for tensor in outputs.values() if not _is_stored(tensor)]
        for node in schedule(Topology(roots, _is_stored)):
            if node.op in _OURS:
                self._values[node.outputs[0]] = self._speller.spell(node)
            elif node.op != "input":
                self._speller.nodes.append(self._operator(node))
        self._name_outputs()

    def _name_of(self, x: Tensor) -> str:
        if x.op == "input":
            return self.read.setdefault(x, self._input_name(x))
        if _is_stored(x):
            return self._speller.constant(x.node.weight or Weight.of(np.asarray(x.value)))
        return self._values[x]

    def _operator(self, node: Node) -> NodeProto:
        captured = node.attrs.get("_captures", ())
        inputs = [self._name_of(tensor) if tensor else "" for tensor in node.inputs]
        own = len(inputs) - len(captured)
        domain, name = split_op(node.op)
        for tensor in node.outputs:
            unused = tensor.index in node.attrs.get("_unused", ())
            self._values[tensor] = "" if unused else self._names.numbered(name.lower())
        outputs = [self._values[tensor] for tensor in node.outputs]
        label = self._names.plain(node.origin.name or name)
        proto = helper.make_node(name, inputs[:own], outputs, label, domain=domain or None)
        proto.attribute.extend(to_protos(node.attrs))
        for graph in subgraphs(proto):
            self._rename(graph, dict(zip(captured, inputs[own:], strict=True)))
        if function := definition(node, self._portable):
            proto.overload = function.overload
            self._functions[name, function.overload] = function
            self._opaque += node.outputs
        return proto

    def _rename(self, graph: GraphProto, outer: Mapping[str, str]) -> None:
        """Point a subgraph's captures at our values, and keep its own names out of their way."""
        own = {name: self._names.numbered("inner") for name in defined_names(graph)}
        scope = {**outer, **own, "": ""}
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [scope[name] for name in names]
            for inner in subgraphs(node):
                self._rename(inner, scope)
        sparse = [tensor.values for tensor in graph.sparse_initializer]
        for value in (*graph.input, *graph.output, *graph.initializer, *sparse):
            value.name = scope[value.name]
        del graph.value_info[:]

    def _name_outputs(self) -> None:
        nodes, renamed = self._speller.nodes, {}
        made = {name for node in nodes for name in node.output}
        captured = {n for node in nodes for g in subgraphs(node) for n in _names_read(g)}
        for name, tensor in self._outputs.items():
            value = self._name_of(tensor)
            if value in made and value not in renamed and value not in captured:
                renamed[value] = name
            elif value != name:
                nodes.append(
                    helper.make_node("Identity", [value], [name], self._names.numbered("copy"))
                )
        for node in nodes:
            for names in (node.input, node.output):
                if any(name in renamed for name in names):
                    names[:] = [renamed.get(name, name) for name in names]

    def save(
        self,
        path: Path,
        source: Source,
        weights: WeightsFile,
        inputs: Iterable[ValueInfoProto],
        defaults: Mapping[str, Weight],
    ) -> None:
        """`defaults` are for optional inputs."""
        stored = {**defaults, **self._speller.constants}
        outputs = [declare(name, x) for name, x in self._outputs.items()]
        nodes, narrow = self._speller.nodes, {}
        if not self._portable:
            captured = [n for node in nodes for g in subgraphs(node) for n in _names_read(g)]
            needed = [*self._outputs, *captured]
            narrow = narrow_types(nodes, self._speller.constants, needed, self._names)
        initializers = [weights.tensor(name, w, narrow.get(name)) for name, w in stored.items()]
        graph = helper.make_graph(nodes, path.stem, list(inputs), outputs, initializers)
        made = {name for node in graph.node for name in node.output}
        graph.value_info.extend(
            declare(self._values[x], x) for x in self._opaque if self._values[x] in made
        )
        domains = {"", *(_domains(graph))}
        opsets = {d: version for d, version in source.opsets.items() if d in domains}
        functions = list(self._functions.values())
        for function in functions:
            opsets = {o.domain: o.version for o in function.opset_import} | {"ortkv": 1} | opsets
        model = helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid(*pair) for pair in sorted(opsets.items())],
            functions=functions if self._portable else with_refusals(functions),
            producer_name="ortkv",
            ir_version=max(source.proto.ir_version, _IR_WITH_OVERLOADS * bool(self._functions)),
        )
        if self._portable and self._functions:
            model = _inlined(model, source)
        path.write_bytes(model.SerializeToString(deterministic=True))


_OURS = {"reshape", "transpose", "slice", "concat", "repeat", "barrier", "iota", "integers"}


def _is_stored(x: Tensor) -> bool:
    return x.op == "constant" or (x.value is not None and x.value.size <= _SMALL)


def _names_read(graph: GraphProto) -> Iterable[str]:
    yield from (output.name for output in graph.output)
    for node in graph.node:
        yield from node.input
        for inner in subgraphs(node):
            yield from _names_read(inner)


def _domains(graph: GraphProto) -> Iterable[str]:
    for node in graph.node:
        yield node.domain
        for inner in subgraphs(node):
            yield from _domains(inner)


def _inlined(model: ModelProto, source: Source) -> ModelProto:
    model = onnx.inliner.inline_local_functions(model)
    kept = [opset for opset in model.opset_import if opset.domain in {"", *_domains(model.graph)}]
    del model.opset_import[:], model.graph.value_info[:]
    model.opset_import.extend(kept)
    model.ir_version = source.proto.ir_version
    return model


def save_whole(path: Path, source: Source, weights: WeightsFile) -> None:
    """The model as it was given, on the shared weights. It rests on none of our assumptions."""
    model = ModelProto()
    model.CopyFrom(source.proto)
    del model.graph.node[:], model.graph.value_info[:]
    graph = model.graph
    graph.node.extend(source.nodes)
    inputs = {value.name for value in graph.input}
    used, casts = {*_names_read(graph), *inputs}, []
    names = Names([*defined_names(graph), *used, *source.weights])
    standard = [o.version for o in model.opset_import if o.domain in ("", "ai.onnx")]
    can_widen = min(standard, default=0) >= 13  # since when Cast takes bfloat16
    for name, weight in source.weights.items():
        if name not in used:
            continue
        if can_widen and name not in inputs and (narrow := weights.narrow_type(weight)):
            casts.append(widen(names.numbered("narrow"), name))
            graph.initializer.append(weights.tensor(casts[-1].input[0], weight, narrow))
        else:
            graph.initializer.append(weights.tensor(name, weight))
    del graph.node[:]
    graph.node.extend([*casts, *source.nodes])
    path.write_bytes(model.SerializeToString(deterministic=True))
