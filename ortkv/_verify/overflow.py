"""Makes the original say whether a node turned finite numbers into infinity or NaN.

From there on, two equal formulas give different answers, and neither is the right one.
"""

import onnx
from onnx import TensorProto

from ortkv._builder import Builder, Value

OVERFLOWS = "overflow.count"
# Not Add, Sub or Log, with which masks make their infinities on purpose.
_MAY_OVERFLOW = {
    *("Exp", "Pow", "Sinh", "Cosh", "Softplus", "Mul", "Div", "Reciprocal", "Cast"),
    *("MatMul", "Gemm", "Einsum", "Conv", "CumSum", "ReduceProd", "ReduceSumSquare", "ReduceL2"),
    *("Loop", "Scan"),
}
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def count_overflows(model: onnx.ModelProto, types: dict[str, onnx.TypeProto.Tensor]) -> int:
    """Give `model` the output `OVERFLOWS`. Returns the number of tensors that it watches."""
    op, flags = Builder("overflow."), []

    def floats(names: list[str]) -> list[str]:
        return [name for name in names if name in types and types[name].elem_type in _FLOATS]

    for node in list(model.graph.node):
        op.add(node)
        for output in floats(list(node.output)) if node.op_type in _MAY_OVERFLOW else ():
            flag = _is_not_finite(op, output)
            for name in floats(list(node.input)):
                flag &= ~_is_not_finite(op, name)
            flags.append(op.Cast(flag, to=TensorProto.FLOAT))
    if flags:
        op.node("Sum", *flags, outputs=[OVERFLOWS])
        model.graph.ClearField("node")
        model.graph.node.extend(op.take())
        model.graph.output.append(onnx.helper.make_empty_tensor_value_info(OVERFLOWS))
    return len(flags)


def _is_not_finite(op: Builder, name: str) -> Value:
    zero_or_nan = op.Cast(op.Sub(name, name), to=TensorProto.FLOAT)
    return op.IsNaN(op.ReduceSum(zero_or_nan, keepdims=0))
