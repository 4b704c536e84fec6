"""Operators that treat every entry alone."""

from ..ir import dims
from ..ir.axes import Axes, Labels
from ..ir.graph import Node
from ..ir.registry import rule
from .labels import aligned, all_but, mixing


@rule("""
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu
    HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
    BitCast RegexFullMatch StringConcat
    com.microsoft::Gelu com.microsoft::QuickGelu
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mod Mul Or Pow Sub Sum Where Xor
""")
def elementwise(node: Node) -> Axes:
    labels = range(max(tensor.rank for tensor in node.operands))
    return Axes(aligned(node, labels), [labels], broadcasts=True, mutual=True)


@rule("com.microsoft::QLinearAdd com.microsoft::QLinearMul com.microsoft::QLinearWhere")
def quantized_elementwise(node: Node) -> Axes:
    data = (0, 1, 4) if node.op == "com.microsoft::QLinearWhere" else (0, 3)
    labels = range(max(node.operand(index).rank for index in data))
    inputs = [own if index in data else () for index, own in enumerate(aligned(node, labels))]
    return Axes(inputs, [labels], broadcasts=True)


@rule("PRelu")
def with_broadcast_parameters(node: Node) -> Axes | None:
    labels = range(node.operand(0).rank)
    if any(tensor.rank > len(labels) for tensor in node.operands):
        return None
    return Axes(aligned(node, labels), [labels], broadcasts=True)


@rule("Clip com.microsoft::QLinearLeakyRelu com.microsoft::QLinearSigmoid")
def with_scalar_parameters(node: Node) -> Axes | None:
    return mixing(node, [])


@rule("com.microsoft::BiasGelu com.microsoft::FastGelu")
def with_bias(node: Node) -> Axes:
    labels = range(node.operand(0).rank)
    return Axes(aligned(node, labels), [labels])


@rule(
    "QuantizeLinear DequantizeLinear com.microsoft::QuantizeLinear com.microsoft::DequantizeLinear"
)
def quantize(node: Node) -> Axes | None:
    rank, scale = node.operand(0).rank, node.operand(1)
    labels: Labels = range(rank)
    axis = node.attrs.get("axis", 1)
    if node.attrs.get("block_size", 0):
        labels = all_but(rank, [axis])
        return Axes([labels] * 3, [labels])
    if dims.product(scale.shape) == 1:
        return Axes([labels], [labels])
    if scale.rank != 1 or dims.static(scale.shape) is None:
        return None
    return Axes([labels, [axis % rank], [axis % rank]], [labels])
