"""MultiHeadAttention for a batch of any size. A GPU launches it for at most 65,535 entries."""

from onnx import FunctionProto

from ...ir.dims import Dim
from ...ir.graph import Node, Type
from ...ir.registry import BODIES, RESULTS
from ..functions import function

ANY_BATCH = "ortkv::AnyBatchAttention"
GRID_LIMIT = 65535


def fits_a_grid(batch: Dim) -> bool:
    return isinstance(batch, int) and batch <= GRID_LIMIT


def fused_or_plain(result: str, batch: str, fused: str, plain: str) -> str:
    """Text that runs `fused` if `batch` fits a grid, and else `plain`. They give those names."""
    return f"""
        limit = Constant <value = int64[1] {{{GRID_LIMIT}}}> ()
        fits = LessOrEqual ({batch}, limit)
        {result} = If (fits) <
            then_branch = small_batch () => (fused) {{ {fused} }},
            else_branch = large_batch () => (plain) {{ {plain} }}
        >
    """


def plain_attention(result: str, q: str, k: str, v: str, rank: int, dtype: int) -> str:
    """Text for attention in three standard operators, whose launches have no such limit."""
    return f"""
        float_scale = Constant <value_float: float = @scale> ()
        own_scale = Cast <to = {dtype}> (float_scale)
        q_scaled = Mul ({q}, own_scale)
        k_turned = Transpose <perm = {[*range(rank - 2), rank - 1, rank - 2]}> ({k})
        scores = MatMul (q_scaled, k_turned)
        weights = Softmax <axis = -1> (scores)
        {result} = MatMul (weights, {v})
    """


@RESULTS.add(ANY_BATCH)
def _result(node: Node) -> Type:
    q, _, v = node.operands
    return Type(q.dtype, (*q.shape[:2], v.shape[2] if v.rank == 3 else v.shape[1] * v.shape[3]))


@BODIES.add(ANY_BATCH)
def _body(node: Node) -> FunctionProto:
    """Its operands are MultiHeadAttention's: by rows, or for keys and values also by heads."""
    heads, by_rows = node.attrs["num_heads"], "QKV" if node.operand(1).rank == 3 else "Q"
    dtype = node.operand(0).dtype
    plain = f"""
        apart = Constant <value = int64[4] {{0, 0, {heads}, -1}}> ()
        together = Constant <value = int64[3] {{0, 0, -1}}> ()
    """
    for x in by_rows:
        plain += f"{x}4 = Reshape ({x}, apart) {x}_heads = Transpose <perm = [0, 2, 1, 3]> ({x}4)\n"
    q, k, v = (f"{x}_heads" if x in by_rows else x for x in "QKV")
    plain += plain_attention("y_heads", q, k, v, rank=4, dtype=dtype)
    plain += "y4 = Transpose <perm = [0, 2, 1, 3]> (y_heads) plain = Reshape (y4, together)"
    attributes = f"num_heads = {heads}, scale: float = @scale"
    fused = f"fused = com.microsoft.MultiHeadAttention <{attributes}> (Q, K, V)"
    text = "shape = Shape (Q) batch = Gather (shape, zero)"
    text += fused_or_plain("Y", "batch", fused, plain)
    signature = "AnyBatchAttention <num_heads, scale> (Q, K, V)"
    return function(
        signature, text, (by_rows, str(heads), str(dtype)), node.graph.opset, "com.microsoft"
    )
