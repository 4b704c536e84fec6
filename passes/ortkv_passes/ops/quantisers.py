"""Dynamic quantisation, which lets no row stay apart, and what to tell its user."""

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


def stopped(program: Program) -> bool:
    """Whether one of them stopped the split."""
    return any(stop.reason == REASON for stop in program.stops)
