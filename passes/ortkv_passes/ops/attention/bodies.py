"""Attention in standard operators, and on ONNX Runtime's own flash kernel."""

from onnx import FunctionProto

from ...ir.dims import Dim
from ...ir.graph import Node
from ...ir.registry import BODIES
from ..functions import function
from .cached import CACHED_ATTENTION, CachedOperands
from .neutral import ATTENTION

_LENGTHS = """
    q_shape = Shape (q)
    k_shape = Shape (K)
    batch = Gather (q_shape, zero)
    width = Gather (q_shape, three)
    key_heads = Gather (k_shape, one)
    capacity = Gather (k_shape, two)
    per_query_head = Slice (q_shape, zero, three)
    by_query_head = Concat <axis = 0> (per_query_head, rest)
"""
_CACHED = "CachedAttention <scale> (Q, K, V, bias, K_new, V_new, length)"
_BY_ROWS = "q = Transpose <perm = [0, 2, 1, 3]> (Q) {} Y = Transpose <perm = [0, 2, 1, 3]> (y)"


@BODIES.add(ATTENTION)
def _neutral_body(node: Node) -> FunctionProto:
    case = _case(node, heads=node.operand(0).shape[1])
    text = f"q = Identity (Q) {_LENGTHS} {_plain(case)} Y = Identity (y)"
    return function("Attention <scale> (Q, K, V, bias)", text, ("plain", *case), node.graph.opset)


@BODIES.add(CACHED_ATTENTION)
def _standard_body(node: Node) -> FunctionProto:
    case = _case(node, heads=node.operand(0).shape[2])
    text = _BY_ROWS.format(_LENGTHS + _plain(case))
    return function(_CACHED, text, ("plain", *case), node.graph.opset)


def flash_body(node: Node) -> FunctionProto:
    """For a fixed cache with at most a bias for each key. Any other gets the standard body."""
    q, k, bias = node.operand(0), node.operand(1), node.optional(3)
    case = _case(node, heads=q.shape[2])
    by_key = bias is None or (bias.shape[2] == 1 and q.shape[1] != 1 and k.shape[1] == q.shape[2])
    if not by_key or "new" in case or "spare" in case:
        return _standard_body(node)
    text = _BY_ROWS.format(_LENGTHS + _flash(case))
    return function(_CACHED, text, ("flash", *case), node.graph.opset, "com.microsoft")


def _case(node: Node, heads: Dim) -> tuple[str, ...]:
    given = CachedOperands.of(node)
    flags = {
        "grouped": given.keys.shape[1] not in (1, heads),
        "bias": given.bias,
        "new": given.new_keys,
        "spare": given.length,
    }
    return tuple(name for name, present in flags.items() if present)


def _plain(case: tuple[str, ...]) -> str:
    """Scores against the whole buffer, of which the spare columns are dropped: no copy of it."""
    grouped, new, spare = ("grouped" in case), ("new" in case), ("spare" in case)
    text = """
        factor = Constant <value_float: float = @scale> ()
        scaled = Mul (q, factor)
        by_key_head = Concat <axis = 0> (batch, key_heads, rest, width)
        group = Reshape (scaled, by_key_head)
        k = Transpose <perm = [0, 1, 3, 2]> (K)
        used = Reshape (length, one)
    """
    queries, count = "group" if grouped else "scaled", "used" if spare else "capacity"
    last = "s"
    text += f"s = MatMul ({queries}, k)\n"

    def then(name: str, call: str) -> str:
        nonlocal last
        line, last = f"{name} = {call.replace('$', last)}\n", name
        return line

    if spare:
        text += then("s_used", "Slice ($, zero, used, three)")
    if new:
        text += (
            f"k_new = Transpose <perm = [0, 1, 3, 2]> (K_new)\ns_new = MatMul ({queries}, k_new)\n"
        )
        text += then("s_all", "Concat <axis = 3> ($, s_new)")
    text += f"s_shape = Shape ({last})\n"
    if "bias" in case:
        text += then("s_heads", "Reshape ($, by_query_head)") if grouped else ""
        text += then("s_biased", "Add ($, bias)")
    text += then("p", "Softmax <axis = -1> ($)")
    if "bias" in case:
        text += "blind = IsNaN (p)\nnothing = Constant <value = float {0}> ()\n"
        text += then("p_seen", "Where (blind, nothing, $)")
        text += then("p_grouped", "Reshape ($, s_shape)") if grouped else ""
    if new:
        text += f"total = Gather (s_shape, three)\np_new = Slice ({last}, {count}, total, three)\n"
        text += "y_new = MatMul (p_new, V_new)\n" + then(
            "p_old", f"Slice ($, zero, {count}, three)"
        )
    if spare:
        text += "unpadded = Constant <value = int64[7] {0, 0, 0, 0, 0, 0, 0}> ()\n"
        text += "unused = Sub (capacity, used)\npads = Concat <axis = 0> (unpadded, unused)\n"
        text += then("p_padded", "Pad ($, pads)")
    text += then("y_old", "MatMul ($, V)")
    text += then("y_all", "Add ($, y_new)") if new else ""
    return text + then("y", "Reshape ($, by_query_head)" if grouped else "Identity ($)")


def _flash(case: tuple[str, ...]) -> str:
    """ONNX Runtime's own flash kernel, which takes rank-3 operands and no bias.

    A bias for each key rides in extra columns of K, against ones in Q. There are eight, because
    the CUDA kernels want a width that is a multiple of eight.
    """
    text = """
        spread = Concat <axis = 0> (batch, one, one, one)
        k_batch = Expand (K, spread)
        v_batch = Expand (V, spread)
        v_shape = Shape (V)
        v_width = Gather (v_shape, three)
    """
    q, k, v = "q", "k_batch", "v_batch"
    if "bias" in case:
        q, k, v = "q_wide", "k_wide", "v_wide"
        text += """
            factor = Constant <value_float: float = @scale> ()
            lowest = Constant <value = float {-1e30}> ()
            eighth = Constant <value = float {0.125}> ()
            eight = Constant <value = int64[1] {8}> ()
            pads = Constant <value = int64[8] {0, 0, 0, 0, 0, 0, 0, 8}> ()
            finite = Max (bias, lowest)
            unscaled = Div (finite, factor)
            column = Transpose <perm = [0, 1, 3, 2]> (unscaled)
            columns_shape = Concat <axis = 0> (batch, key_heads, capacity, eight)
            columns = Expand (column, columns_shape)
            k_wide = Concat <axis = 3> (k_batch, columns)
            q_wide = Pad (q, pads, eighth)
            v_wide = Pad (v_batch, pads)
        """
    text += "folded = Mul (batch, key_heads)\n"
    for name, source in zip("qkv", (q, k, v), strict=True):
        text += f"""
            {name}_full = Shape ({source})
            {name}_last = Gather ({name}_full, three)
            {name}_folded = Concat <axis = 0> (folded, rest, {name}_last)
            {name}3 = Reshape ({source}, {name}_folded)
        """
    text += """
        y3 = com.microsoft.MultiHeadAttention <num_heads = 1, scale: float = @scale> (q3, k3, v3)
    """
    if "bias" not in case:
        return text + "y = Reshape (y3, by_query_head)\n"
    return text + "y_wide = Reshape (y3, by_query_head)\ny = Slice (y_wide, zero, v_width, three)\n"
