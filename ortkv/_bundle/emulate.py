"""Gives a 16-bit graph's values on the CPU, as a GPU would round them.

The CPU provider has few bfloat16 kernels, and keeps float16 results in float32 between nodes, which
hides their rounding and their overflow. It can also crash as it fuses float16 nodes.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from ortkv._builder import Builder

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
# They compute nothing, and take any type. A buffer must reach its TensorScatter as it is.
_MOVING = {"Cast", "Concat", "Gather", "Identity", "Reshape", "Shape", "Slice", "TensorScatter"}
_MOVING |= {"Constant", "Squeeze", "Unsqueeze", "BitCast"}
_TESTS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN", "IsInf")
_FIXED_TYPES = {"Shape": TensorProto.INT64, **dict.fromkeys(_TESTS, TensorProto.BOOL)}
# ONNX has no schema for these.
_KEEP_THEIR_TYPE = {"MultiHeadAttention", "SimplifiedLayerNormalization", "MatMulNBits"}
_KEEP_THEIR_TYPE |= {"Gelu", "FastGelu", "QuickGelu", "BiasGelu", "RotaryEmbedding"}


def emulated_file(path: Path) -> bytes:
    """Large weights stay in their file."""
    return emulated(onnx.load(path, load_external_data=False)).SerializeToString(deterministic=True)


def emulated(model: onnx.ModelProto) -> onnx.ModelProto:
    """Has each 16-bit node compute in float32 and round its results. Changes `model`.

    y = MatMul(x, w)  ->  y = Cast(MatMul(Cast(x, float32), Cast(w, float32)), bfloat16)
    """
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    _emulate(model.graph, {}, opset, count())
    return model


def _emulate(
    graph: onnx.GraphProto, outer: Mapping[str, int], opset: int, numbers: Iterator[int]
) -> list[int]:
    """Returns the types of the graph's outputs."""
    op, scope = Builder(), next(numbers)
    types = {**outer, **{value.name: value.type.tensor_type.elem_type for value in graph.input}}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    widened: dict[str, str] = {}
    for node in graph.node:
        types |= _result_types(node, types, opset)
        subgraphs = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        for inner in subgraphs:  # a Loop's has a condition before the node's own outputs
            results = _emulate(inner, types, opset, numbers)
            types |= dict(zip(node.output[::-1], results[::-1], strict=False))
        is_known = all(types.get(name) for name in (*node.input, *node.output) if name)
        computes = is_known and node.op_type not in _MOVING and not subgraphs
        halves = [name for name in node.input if computes and types.get(name) in _HALVES]
        for name in halves:
            if name not in widened:
                widened[name] = f"{name}/widened {scope}"
                op.node("Cast", name, outputs=[widened[name]], to=TensorProto.FLOAT)
        rounded = [name for name in node.output if halves and types.get(name) in _HALVES]
        node.input[:] = [widened[name] if name in halves else name for name in node.input]
        node.output[:] = [f"{name}/unrounded" if name in rounded else name for name in node.output]
        op.add(node)
        for name in rounded:
            op.node("Cast", f"{name}/unrounded", outputs=[name], to=types[name])
    graph.ClearField("node")
    graph.node.extend(op.take())
    return [types.get(value.name, 0) for value in graph.output]


def _result_types(node: onnx.NodeProto, types: Mapping[str, int], opset: int) -> dict[str, int]:
    """Those that can be told. A node with any other is left as it is."""
    if node.op_type == "Cast":  # as for the next, whatever the type of its input
        return {node.output[0]: helper.get_node_attr_value(node, "to")}
    if node.op_type in _FIXED_TYPES:
        return {node.output[0]: _FIXED_TYPES[node.op_type]}
    if node.op_type in _KEEP_THEIR_TYPE:
        return {node.output[0]: types.get(node.input[0], 0)}
    given = {n: helper.make_tensor_type_proto(types.get(n, 0), None) for n in node.input if n}
    unknown = (
        onnx.defs.SchemaError,
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
    )
    with suppress(*unknown, ValueError):
        schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
        if found := onnx.shape_inference.infer_node_outputs(schema, node, given):
            return {name: kind.tensor_type.elem_type for name, kind in found.items()}
    return {}
