"""Adds last-bit noise wherever the original rounds or chooses.

Two exact evaluations of such a graph can fall on either side of a step. The noise goes in at the
step, not at the graph's inputs, because those may all be integers.
"""

import onnx
from onnx import TensorProto

from ortkv._builder import Builder, Value

_QUANTISES = {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "MatMulNBits"}
_ROUNDS_OR_CHOOSES = _QUANTISES | {
    *("Round", "Floor", "Ceil", "Sign", "Cast", "Mod"),
    *("ArgMax", "ArgMin", "TopK", "Hardmax", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
}
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_NOISE: dict[int, float] = {TensorProto.FLOAT: 2.0**-20, TensorProto.FLOAT16: 2.0**-10}
_NOISE_OF_PRECISION = {"float16": 2.0**-8, "bfloat16": 2.0**-5}
_NOISE_OF_PRECISION |= {"int16": 2.0**-8, "int8": 2.0**-4, "int4": 2.0**-2}
# MatMulNBits rounds its rows. With less, a small model often tips no entry where a bundle tips one.
_NOISE_IN_BLOCKS = 2.0**-16
_NO_UNIFORM_KERNEL = 22  # ONNX Runtime has none from this opset on.


def add_noise(
    model: onnx.ModelProto, types: dict[str, onnx.TypeProto.Tensor], precision: str | None = None
) -> int:
    """Rewrite `model` in place. Returns the number of steps; each run draws new noise.

    With `precision`, the last bits are those of that type.
    """
    constants = {tensor.name for tensor in model.graph.initializer}
    op, count = Builder("noise."), 0
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    for node in list(model.graph.node):
        if _is_step(node) and node.input[0] not in constants:
            known = types.get(node.input[0])
            element = known.elem_type if known else (node.op_type in _QUANTISES) * TensorProto.FLOAT
            if element in _NOISE:
                count += 1
                size = _NOISE_OF_PRECISION[precision] if precision else _NOISE[element]
                size = max(size, _NOISE_IN_BLOCKS) if node.op_type == "MatMulNBits" else size
                node.input[0] = _jittered(op, node.input[0], element, size, count, opset).name
        op.add(node)
    model.graph.ClearField("node")
    model.graph.node.extend(op.take())
    return count


def _is_step(node: onnx.NodeProto) -> bool:
    if node.op_type == "Cast":
        return not any(a.name == "to" and a.i in _FLOATS for a in node.attribute)
    return node.op_type in _ROUNDS_OR_CHOOSES


def _jittered(op: Builder, x: str, element: int, size: float, seed: int, opset: int) -> Value:
    wide = op.Cast(x, to=TensorProto.FLOAT)
    if opset < _NO_UNIFORM_KERNEL:
        factor = op.RandomUniformLike(wide, low=1 - size, high=1 + size, seed=float(seed))
    else:
        _, heads = op.node("Dropout", wide, 0.5, True, outputs=2, seed=seed)
        factor = op.Where(heads, 1 - size, 1 + size)
    # A tensor of whole numbers and halves holds lengths or labels, with no rounding error.
    doubled = wide * 2.0
    inexact = op.ReduceMax(doubled - op.Floor(doubled), keepdims=0) > 0.0
    return op.Where(inexact, op.Cast(factor, to=element) * x, x)
