"""ONNX's inliner and version converter, with their known faults worked around."""

from __future__ import annotations

import onnx
import onnx.inliner
from onnx import ModelProto, NodeProto, helper

from .protos import all_nodes, live_nodes, op_name

# From here on Reshape can make an empty tensor, and Softmax has its present meaning.
LOWEST_OPSET = 14
_SET_ASIDE = "ortkv.set_aside"


def inline(model: ModelProto) -> ModelProto:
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


def raise_opset(model: ModelProto) -> ModelProto:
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
    model = onnx.version_converter.convert_version(model, LOWEST_OPSET)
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
