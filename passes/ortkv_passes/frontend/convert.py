"""ONNX's inliner and version converter, with their known faults worked around."""

from collections.abc import Callable
from dataclasses import replace

import onnx
import onnx.inliner
from onnx import ModelProto, NodeProto, helper

from ..errors import CompileError
from ..ir.protos import all_nodes, live_nodes, op_name
from ..program import Program
from .model_file import WeightReader

_SET_ASIDE = "ortkv.set_aside"


def inline_functions(program: Program) -> Program:
    """Replace each call of one of the model's own functions by its body."""
    if not program.source.proto.functions:
        return program
    return _converted(program, "inline the model's functions", _inline)


def raise_opset(program: Program) -> Program:
    """Convert a model that is older than the target's opset."""
    old, new = program.source.opsets[""], program.target.opset
    if old >= new:
        return program
    return _converted(program, f"raise opset {old} to {new}", lambda model: _raise(model, new))


def _converted(
    program: Program, purpose: str, change: Callable[[ModelProto], ModelProto]
) -> Program:
    source = program.source
    try:
        model = change(source.without_large_weights())
    except Exception as error:  # ONNX's C++ raises several unrelated types
        raise CompileError(f"Cannot {purpose}: {error}. Export the model again.") from error
    added = {tensor.name: WeightReader(None).read(tensor) for tensor in model.graph.initializer}
    del model.graph.initializer[:], model.graph.input[:], model.graph.output[:]
    model.graph.input.extend(source.proto.graph.input)
    model.graph.output.extend(source.proto.graph.output)
    return replace(program, source=replace(source, proto=model, weights=added | source.weights))


def _inline(model: ModelProto) -> ModelProto:
    # ONNX's inliner forgets the defaults of a function's attributes.
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    for node in all_nodes([*model.graph.node, *(node for f in model.functions for node in f.node)]):
        given = {attribute.name for attribute in node.attribute}
        missing = defaults.get((node.domain, node.op_type, node.overload), ())
        node.attribute.extend(attribute for attribute in missing if attribute.name not in given)
    imported = {opset.domain for opset in model.opset_import}
    for opset in (opset for function in model.functions for opset in function.opset_import):
        if opset.domain not in imported:
            imported.add(opset.domain)
            model.opset_import.append(opset)
    return onnx.inliner.inline_local_functions(model, convert_version=True)


def _raise(model: ModelProto, opset: int) -> ModelProto:
    """ONNX's converter needs sorted nodes, and forgets that Hardmax changed with Softmax."""
    version, nodes = model.opset_import[0].version, []
    if version < 9 and any(op_name(node) == "Scan" for node in all_nodes(model.graph.node)):
        raise ValueError("Scan had a batch axis before opset 9, which ONNX's converter loses")
    for node in live_nodes(model.graph):
        if version < 13 and op_name(node) in ("Softmax", "LogSoftmax", "Hardmax"):
            nodes += _on_flattened(node)
        else:
            nodes.append(node)
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.extend(nodes)
    for output in model.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    # It also stops at the operators that ONNX Runtime adds to the default domain.
    for node in all_nodes(model.graph.node):
        if not node.domain and not onnx.defs.has(node.op_type, version):
            node.domain = _SET_ASIDE
    model.opset_import.append(helper.make_opsetid(_SET_ASIDE, 1))
    model = onnx.version_converter.convert_version(model, opset)
    for node in all_nodes(model.graph.node):
        if node.domain == _SET_ASIDE:
            node.domain = ""
    del model.opset_import[-1]
    return model


def _on_flattened(node: NodeProto) -> list[NodeProto]:
    axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 1)
    if axis == -1:
        return [node]
    flat, shape, result = (f"{node.output[0]} (ortkv {part})" for part in ("flat", "shape", "rows"))
    return [
        helper.make_node("Flatten", node.input, [flat], node.name and f"{node.name} ", axis=axis),
        helper.make_node("Shape", node.input, [shape]),
        helper.make_node(node.op_type, [flat], [result], node.name, axis=-1),
        helper.make_node("Reshape", [result, shape], node.output),
    ]
