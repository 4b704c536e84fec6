"""Attention in standard operators, and on ONNX Runtime's own flash kernel."""

from onnx import FunctionProto

from ...ir.dims import Dim
from ...ir.graph import Node
from ...ir.registry import BODIES
from ..functions import function
from .cached import CACHED_ATTENTION, CachedOperands
from .neutral import ATTENTION, Blind, blind_rows

_LENGTHS = """
    q_shape = Shape (q)
    k_shape = Shape (K)
    batch = Gather (q_shape, zero)
    width = Gather (q_shape, three)
    key_heads = Gather (k_shape, one)
    capacity = Gather (k_shape, two)
    per_query_head = Slice (q_shape, zero, three)
    by_query_head = Concat <axis = 0> (per_query_head, rest)
    nothing = Constant <value = float {0}> ()
    never = Constant <value = float {-inf}> ()
"""
_CACHED = "CachedAttention <scale, blind> (Q, K, V, bias, K_new, V_new, length, shown)"
_BY_ROWS = "q = Transpose <perm = [0, 2, 1, 3]> (Q) {} Y = Transpose <perm = [0, 2, 1, 3]> (y)"


@BODIES.add(ATTENTION)
def _neutral_body(node: Node) -> FunctionProto:
    given = CachedOperands.of(node)._replace(new_keys=None, shown=node.optional(4))
    case = _case(node, given, heads=node.operand(0).shape[1])
    text = f"q = Identity (Q) {_LENGTHS} {_plain(case)} Y = Identity (y)"
    signature = "Attention <scale, blind> (Q, K, V, bias, shown)"
    return function(signature, text, ("plain", *case), node.graph.opset)


@BODIES.add(CACHED_ATTENTION)
def _standard_body(node: Node) -> FunctionProto:
    case = _case(node, CachedOperands.of(node), heads=node.operand(0).shape[2])
    text = _BY_ROWS.format(_LENGTHS + _plain(case))
    return function(_CACHED, text, ("plain", *case), node.graph.opset)


def flash_body(node: Node) -> FunctionProto:
    """For a fixed cache with at most a mask for each key. Any other gets the standard body."""
    given = CachedOperands.of(node)
    q, masks = given.queries, [mask for mask in (given.bias, given.shown) if mask]
    case = _case(node, given, heads=q.shape[2])
    ungrouped = q.shape[1] != 1 and given.keys.shape[1] == q.shape[2]
    by_key = all(ungrouped and mask.shape[2] == 1 for mask in masks)
    needs_bias = "bias" not in case and ("cleared" in case or "shown" in case)
    if not by_key or needs_bias or "new" in case or "spare" in case:
        return _standard_body(node)
    text = _BY_ROWS.format(_LENGTHS + _flash(case))
    return function(_CACHED, text, ("flash", *case), node.graph.opset, "com.microsoft")


def _case(node: Node, given: CachedOperands, heads: Dim) -> tuple[str, ...]:
    flags = {
        "grouped": given.keys.shape[1] not in (1, heads),
        "bias": given.bias,
        "new": given.new_keys,
        "spare": given.length,
        "shown": given.shown,
        "zeros": given.bias and blind_rows(node) is Blind.ZEROS,
        "cleared": blind_rows(node) is Blind.CLEARED,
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
    by_head = grouped and ("bias" in case or "shown" in case)
    text += then("s_heads", "Reshape ($, by_query_head)") if by_head else ""
    text += then("s_shown", "Where (shown, $, nothing)") if "shown" in case else ""
    text += then("s_biased", "Add ($, bias)") if "bias" in case else ""
    text += then("p", "Softmax <axis = -1> ($)")
    if "cleared" in case or "zeros" in case:
        text += f"kept = {'Equal (p, p)' if 'cleared' in case else 'Greater (bias, never)'}\n"
        text += then("p_kept", "Where (kept, $, nothing)")
    text += then("p_grouped", "Reshape ($, s_shape)") if by_head else ""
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
    the CUDA kernels want a width that is a multiple of eight. Those of V mark the keys that are
    not at -inf, so that the result shows which rows saw none.
    """
    text = """
        spread = Concat <axis = 0> (batch, one, one, one)
        k_batch = Expand (K, spread)
        v_batch = Expand (V, spread)
        v_shape = Shape (V)
        v_width = Gather (v_shape, three)
    """
    q, k, v = "q", "k_batch", "v_batch"
    if "shown" in case:
        q, k = "q_shown", "k_shown"
        text += """
            shown_keys = Transpose <perm = [0, 1, 3, 2]> (shown)
            k_shown = Where (shown_keys, k_batch, nothing)
            in_row = Cast <to = 1> (shown)
            in_column = Cast <to = 1> (shown_keys)
            shown_count = MatMul (in_row, in_column)
            any_shown = Greater (shown_count, nothing)
            q_shown = Where (any_shown, q, nothing)
        """
    if "bias" in case:
        text += f"q_narrow = Identity ({q}) k_narrow = Identity ({k})"
        q, k, v = "q_wide", "k_wide", "v_wide"
        text += """
            factor = Constant <value_float: float = @scale> ()
            lowest = Constant <value = float {-1e30}> ()
            eighth = Constant <value = float {0.125}> ()
            eight = Constant <value = int64[1] {8}> ()
            pads = Constant <value = int64[8] {0, 0, 0, 0, 0, 0, 0, 8}> ()
            lower = Constant <value = float {-2e30}> ()
            column = Transpose <perm = [0, 1, 3, 2]> (bias)
            possible = Greater (column, never)
            limited = Max (column, lowest)
            finite = Where (possible, limited, lower)
            unscaled = Div (finite, factor)
            columns_shape = Concat <axis = 0> (batch, key_heads, capacity, eight)
            columns = Expand (unscaled, columns_shape)
            k_wide = Concat <axis = 3> (k_narrow, columns)
            q_wide = Pad (q_narrow, pads, eighth)
            mark = Cast <to = 1> (possible)
            marks = Expand (mark, columns_shape)
            v_wide = Concat <axis = 3> (v_batch, marks)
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
    # `share` is 0 for a row that sees no key, and NaN for one with NaN scores.
    blind = "nothing" if "cleared" in case else "share" if "zeros" in case else "undefined"
    return f"""{text}
        y_wide = Reshape (y3, by_query_head)
        y_any = Slice (y_wide, zero, v_width, three)
        last = Constant <value = int64[1] {{-2}}> ()
        share = Slice (y_wide, last, rest, three)
        seeing = Greater (share, nothing)
        undefined = Div (share, share)
        y = Where (seeing, y_any, {blind})
    """
