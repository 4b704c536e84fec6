"""Opens a model, checks its size, and sets its weights aside."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import onnx.defs
import onnxruntime
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from ..errors import CompileError
from ..ir.protos import all_nodes, names_read, op_name, subgraphs
from ..ir.source import Source
from ..ir.weights import Text, Weight
from ..limits import MAX_NESTING, MAX_NODES
from .ask_runtime import has_kernel, newest_opset
from .model_file import WeightReader, read_model
from .session_options import apply_options
from .sparse import densify
from .walk import all_graphs, model_nodes

_RUNTIME_DOMAINS = ("com.microsoft", "com.microsoft.nchwc", "com.microsoft.experimental")
_ANY_OPSET = 14  # for a model that has no standard operator


def load(
    model: str | os.PathLike[str] | bytes | ModelProto,
    custom_ops: Sequence[str] = (),
    options: onnxruntime.SessionOptions | None = None,
) -> Source:
    proto, path = read_model(model)
    _check_size(proto)
    _refuse_repeats(proto.graph)
    _complete_imports(proto)
    reader, general = WeightReader(path), True
    if options is not None:
        reader, general, _ = apply_options(proto, path, options)
    densify(proto, reader)
    weights = _take_weights(proto, reader)
    # A copy frees the bytes of what was removed.
    source = Source(ModelProto.FromString(proto.SerializeToString()), weights, custom_ops, options)
    _drop_overridden_functions(source)
    return source if general else replace(source, options=None)


def _check_size(proto: ModelProto) -> None:
    """Count the nodes that inlining would give, without inlining."""
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
    sizes: dict[tuple[str, str, str], int] = {}

    def count(nodes: Sequence[NodeProto], depth: int) -> int:
        if depth > MAX_NESTING:
            raise CompileError(f"Functions call themselves, or nest more than {MAX_NESTING} deep.")
        total = 0
        for node in all_nodes(nodes):
            key = node.domain, node.op_type, node.overload
            if key in functions and key not in sizes:
                sizes[key] = count(functions[key].node, depth + 1)
            total += sizes.get(key, 1)
        return total

    if (size := count(proto.graph.node, 0)) > MAX_NODES:
        raise CompileError(
            f"The model has {size:,} nodes once inlined; the limit is {MAX_NODES:,}."
        )


def _complete_imports(proto: ModelProto) -> None:
    """ONNX Runtime takes the newest version of a domain that it knows and a model leaves out."""
    nodes = model_nodes(proto)
    for node in (node for node in nodes if node.domain == "ai.onnx"):
        node.domain = ""
    stated = {"" if o.domain == "ai.onnx" else o.domain: o.version for o in proto.opset_import}
    missing = sorted({node.domain for node in nodes} - stated.keys())
    versions = {"": _ANY_OPSET} | {domain: 1 for domain in missing if domain in _RUNTIME_DOMAINS}
    newest = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
    versions |= {d: newest_opset(d, newest[d]) for d in missing if d in newest} | stated
    del proto.opset_import[:]
    proto.opset_import.extend(helper.make_opsetid(*pair) for pair in versions.items())


def _take_weights(proto: ModelProto, reader: WeightReader) -> dict[str, Weight]:
    graph, weights, nodes = proto.graph, {}, []
    if proto.ir_version < 4:  # these had to list their weights as inputs, and they are constant
        stored = {tensor.name for tensor in graph.initializer}
        inputs = [value for value in graph.input if value.name not in stored]
        del graph.input[:]
        graph.input.extend(inputs)
    proto.ir_version = max(proto.ir_version, 7)
    fed = {value.name for value in graph.input}
    for tensor in _used_initializers(graph):
        if tensor.data_type != TensorProto.STRING:
            weights[tensor.name] = reader.read(tensor)
        elif tensor.name in fed:
            weights[tensor.name] = Text.from_proto(tensor)
        else:
            nodes.append(helper.make_node("Constant", [], [tensor.name], value=tensor))
    for node in graph.node:
        dense = op_name(node) == "Constant" and [a.name for a in node.attribute] == ["value"]
        if dense and node.attribute[0].t.data_type != TensorProto.STRING:
            weights[node.output[0]] = reader.read(node.attribute[0].t)
        else:
            nodes.append(node)
    del graph.initializer[:], graph.node[:]
    graph.node.extend(nodes)
    for node in model_nodes(proto):
        inner = [tensor for subgraph in subgraphs(node) for tensor in subgraph.initializer]
        for tensor in [*inner, *(a.t for a in node.attribute if a.HasField("t"))]:
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.raw_data = reader.read(tensor).data.tobytes()
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")
    return weights


def _used_initializers(graph: GraphProto) -> list[TensorProto]:
    """ONNX Runtime drops the others unread, so they may well have lost their data."""
    used = {*names_read(graph), *(value.name for value in graph.input)}
    return [*{tensor.name: tensor for tensor in graph.initializer if tensor.name in used}.values()]


def _refuse_repeats(graph: GraphProto) -> None:
    """Of two weights with one name, ONNX Runtime takes the first or the last, by their size."""
    for inner in all_graphs(graph):
        first: dict[str, TensorProto] = {}
        for tensor in inner.initializer:
            if first.setdefault(tensor.name, tensor) is not tensor and first[tensor.name] != tensor:
                raise CompileError(f"The graph is damaged: two weights are named {tensor.name!r}.")
    for name, count in Counter(output.name for output in graph.output).items():
        if count > 1:
            raise CompileError(f"The graph lists its output {name!r} twice. List it once.")


def _drop_overridden_functions(source: Source) -> None:
    """ONNX Runtime prefers a registered kernel to a function. Ours have equal meanings."""
    functions = source.proto.functions
    for index, function in reversed(list(enumerate(functions))):
        if function.domain != "ortkv" and has_kernel(source, function.domain, function.name):
            del functions[index]
