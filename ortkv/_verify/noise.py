"""Adds last-bit noise wherever the original rounds or chooses.

Two exact evaluations of such a graph can fall on either side of a step. The noise goes in at the
step, not at the graph's inputs, because those may all be integers.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_ROUNDS_OR_CHOOSES = {
    *("QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "MatMulNBits"),
    *("Round", "Floor", "Ceil", "Sign", "Cast", "Mod"),
    *("ArgMax", "ArgMin", "TopK", "Hardmax", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
}
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_NOISE: dict[int, float] = {TensorProto.FLOAT: 2.0**-20, TensorProto.FLOAT16: 2.0**-10}


def add_noise(model: onnx.ModelProto, types: dict[str, onnx.TypeProto.Tensor]) -> int:
    """Rewrite `model` in place. Returns the number of steps; each run draws new noise."""
    constants = {tensor.name for tensor in model.graph.initializer}
    nodes, count = [], 0
    for node in list(model.graph.node):
        if _is_step(node) and node.input[0] not in constants:
            known = types.get(node.input[0])
            quantises = "Quantize" in node.op_type or node.op_type == "MatMulNBits"
            element_type = known.elem_type if known else quantises * TensorProto.FLOAT
            if element_type in _NOISE:
                count += 1
                nodes += _jitter(node.input[0], element_type, count)
                node.input[0] = nodes[-1].output[0]
        nodes.append(node)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return count


def _is_step(node: onnx.NodeProto) -> bool:
    if node.op_type == "Cast":
        return not any(a.name == "to" and a.i in _FLOATS for a in node.attribute)
    return node.op_type in _ROUNDS_OR_CHOOSES


def _jitter(value: str, element_type: int, seed: int) -> list[onnx.NodeProto]:
    size = _NOISE[element_type]
    wide, draw, factor, noisy, two, doubled, floor, fraction, largest, zero, inexact, result = (
        f"noise.{seed}.{step}" for step in range(12)
    )
    node = helper.make_node
    return [
        node("Cast", [value], [wide], to=TensorProto.FLOAT),
        node("RandomUniformLike", [wide], [draw], low=1 - size, high=1 + size, seed=float(seed)),
        node("Cast", [draw], [factor], to=element_type),
        node("Mul", [value, factor], [noisy]),
        # A tensor of whole numbers and halves holds lengths or labels, with no rounding error.
        node("Constant", [], [two], value=numpy_helper.from_array(np.array(2, np.float32))),
        node("Constant", [], [zero], value=numpy_helper.from_array(np.array(0, np.float32))),
        node("Mul", [wide, two], [doubled]),
        node("Floor", [doubled], [floor]),
        node("Sub", [doubled, floor], [fraction]),
        node("ReduceMax", [fraction], [largest], keepdims=0),
        node("Greater", [largest, zero], [inexact]),
        node("Where", [inexact, noisy, value], [result]),
    ]
