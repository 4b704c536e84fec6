"""Quantised graphs: static groups, which must stay whole, and dynamic scales, which mix rows."""

from ..ir.attributes import split_op
from ..ir.graph import VIEWS, Tensor
from ..program import Program

QUANTISERS = (
    "DynamicQuantizeLinear",
    "com.microsoft::DynamicQuantizeMatMul",
    "com.microsoft::DynamicQuantizeLSTM",
)
REASON = "dynamic quantisation takes one scale from all the rows, so each row changes the others"
ADVICE = (
    "Compile the model as it was before quantize_dynamic, with --precision int8, or quantise it "
    "statically or with MatMulNBits. Those round each row by itself."
)


def is_dequantized(x: Tensor) -> bool:
    """ONNX Runtime may run its reader in integers, and the result must stay the same."""
    while x.op in VIEWS:
        x = x.source
    return split_op(x.op)[1] == "DequantizeLinear"


def stopped(program: Program) -> bool:
    """Whether one of them stopped the split."""
    return any(stop.reason == REASON for stop in program.stops)
