"""Attention in standard operators, and on ONNX Runtime's own flash kernel."""

from onnx import FunctionProto

from ...ir.dims import Dim
from ...ir.graph import FLOAT, Node
from ...ir.registry import BODIES
from ..functions import function
from .any_batch import fits_a_grid, fused_or_plain, plain_attention
from .cached import CACHED_ATTENTION, CAUSAL_ATTENTION, CachedOperands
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
_CAUSAL = "CausalAttention <scale, blind> (Q, K, V, biases, K_new, V_new, length, showns, last)"
# It has a name of its own, so that a library that knows no cap leaves it to the function.
_CAPPED = "CappedAttention <scale, blind, cap> (Q, K, V, {0}, K_new, V_new, length, {1}, last)"
# None of this reads Q, so ONNX Runtime computes it once for all the layers that share a mask.
_WHOLE_MASKS = """
    biases_shape = Shape (biases)
    key_count = Gather (biases_shape, three)
    start = Squeeze (zero)
    limit = Squeeze (key_count)
    step = Squeeze (one)
    columns = Range (start, limit, step)
    diagonal = Unsqueeze (last, one)
    sees = LessOrEqual (columns, diagonal)
    seen_bias = Slice (biases, zero, one, two)
    later_bias = Slice (biases, one, two, two)
    bias = Where (sees, seen_bias, later_bias)
    is_later = Not (sees)
    if_seen = Slice (showns, zero, one, two)
    if_later = Slice (showns, one, two, two)
    seen_shown = And (sees, if_seen)
    later_shown = And (is_later, if_later)
    shown = Or (seen_shown, later_shown)
"""
_BY_ROWS = "q = Transpose <perm = [0, 2, 1, 3]> (Q) {} Y = Transpose <perm = [0, 2, 1, 3]> (y)"


@BODIES.add(ATTENTION)
def _neutral_body(node: Node) -> FunctionProto:
    given = CachedOperands.of(node)._replace(new_keys=None, shown=node.optional(4))
    case = _case(node, given, heads=node.operand(0).shape[1])
    text = f"q = Identity (Q) {_LENGTHS} {_plain(case)} Y = Identity (y)"
    signature = f"Attention <scale, blind{', cap' * ('capped' in case)}> (Q, K, V, bias, shown)"
    return function(signature, text, ("plain", *case), node.graph.opset)


@BODIES.add(CACHED_ATTENTION)
def _standard_body(node: Node) -> FunctionProto:
    case = _case(node, CachedOperands.of(node), heads=node.operand(0).shape[2])
    text = _BY_ROWS.format(_LENGTHS + _plain(case))
    signature = _CAPPED.format("bias", "shown") if "capped" in case else _CACHED
    return function(signature, text, ("plain", *case), node.graph.opset)


@BODIES.add(CAUSAL_ATTENTION)
def _causal_body(node: Node) -> FunctionProto:
    case = _case(node, CachedOperands.of(node), heads=node.operand(0).shape[2])
    text = _BY_ROWS.format(_LENGTHS + _WHOLE_MASKS + _plain(case))
    signature = _CAPPED.format("biases", "showns") if "capped" in case else _CAUSAL
    return function(signature, text, ("causal", *case), node.graph.opset)


def flash_body(node: Node) -> FunctionProto:
    """For a fixed cache with at most a mask for each key. Any other gets the standard body."""
    given = CachedOperands.of(node)
    q, masks = given.queries, [mask for mask in (given.bias, given.shown) if mask]
    case = _case(node, given, heads=q.shape[2])
    ungrouped = q.shape[1] != 1 and given.keys.shape[1] == q.shape[2]
    by_key = all(ungrouped and mask.shape[2] == 1 for mask in masks)
    needs_bias = "bias" not in case and ("cleared" in case or "shown" in case)
    if not by_key or needs_bias or {"new", "spare", "capped"}.intersection(case):
        return _standard_body(node)
    batch, heads = given.keys.shape[:2]
    if any(mask.shape[0] not in (1, batch) for mask in masks):
        case, batch = (*case, "spread"), q.shape[0]
    case += ("shared",) * (batch != q.shape[0]) + ("unbounded",) * (not fits_a_grid(batch * heads))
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
        "capped": "cap" in node.attrs,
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
    if "capped" in case:
        text += "ceiling = Constant <value_float: float = @cap> ()\n"
        text += then("s_share", "Div ($, ceiling)") + then("s_bent", "Tanh ($)")
        text += then("s_capped", "Mul ($, ceiling)")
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

    A batch that shares its keys becomes rows, unless its masks differ and the keys must be spread.
    """
    q, k, v = ("q", "k_batch", "v_batch") if "spread" in case else ("q", "K", "V")
    text = f"""
        spread = Concat <axis = 0> (batch, one, one, one)
        k_batch = Expand (K, spread)
        v_batch = Expand (V, spread)
        v_shape = Shape ({v})
        key_batch = Gather (v_shape, zero)
        v_width = Gather (v_shape, three)
    """
    if "shown" in case:
        text += f"""
            shown_keys = Transpose <perm = [0, 1, 3, 2]> (shown)
            k_shown = Where (shown_keys, {k}, nothing)
            in_row = Cast <to = 1> (shown)
            in_column = Cast <to = 1> (shown_keys)
            shown_count = MatMul (in_row, in_column)
            any_shown = Greater (shown_count, nothing)
            q_shown = Where (any_shown, q, nothing)
        """
        q, k = "q_shown", "k_shown"
    if "bias" in case:
        text += f"q_narrow = Identity ({q}) k_narrow = Identity ({k}) v_narrow = Identity ({v})"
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
            columns_shape = Concat <axis = 0> (key_batch, key_heads, capacity, eight)
            columns = Expand (unscaled, columns_shape)
            k_wide = Concat <axis = 3> (k_narrow, columns)
            q_wide = Pad (q_narrow, pads, eighth)
            mark = Cast <to = 1> (possible)
            marks = Expand (mark, columns_shape)
            v_wide = Concat <axis = 3> (v_narrow, marks)
        """
    text += _with_heads_as_batch(case, q, k, v)
    if "bias" not in case:
        return text + "y = Identity (y_wide)\n"
    # `share` is 0 for a row that sees no key, and NaN for one with NaN scores.
    blind = "nothing" if "cleared" in case else "share" if "zeros" in case else "undefined"
    return f"""{text}
        y_any = Slice (y_wide, zero, v_width, three)
        last = Constant <value = int64[1] {{-2}}> ()
        share = Slice (y_wide, last, rest, three)
        seeing = Greater (share, nothing)
        undefined = Div (share, share)
        y = Where (seeing, y_any, {blind})
    """


def _with_heads_as_batch(case: tuple[str, ...], q: str, k: str, v: str) -> str:
    """Text that gives `y_wide`, the unmasked attention of those three."""
    text = """
        folded = Mul (key_batch, key_heads)
        sharing = Div (batch, key_batch)
        by_sharer = Concat <axis = 0> (key_batch, sharing, key_heads, rest)
        by_shared = Concat <axis = 0> (key_batch, key_heads, sharing, rest)
    """
    if "shared" in case:
        text += f"q_sharers = Reshape ({q}, by_sharer)\n"
        text += "q_shared = Transpose <perm = [0, 2, 1, 3]> (q_sharers)\n"
    for name, source in zip("qkv", (q, k, v), strict=True):
        arranged = "q_shared" if name == "q" and "shared" in case else source
        text += f"""
            {name}_full = Shape ({source})
            {name}_last = Gather ({name}_full, three)
            {name}_folded = Concat <axis = 0> (folded, rest, {name}_last)
            {name}3 = Reshape ({arranged}, {name}_folded)
        """
    call = "com.microsoft.MultiHeadAttention <num_heads = 1, scale: float = @scale> (q3, k3, v3)\n"
    plain = plain_attention("plain", "q3", "k3", "v3", rank=3, dtype=FLOAT)
    unbounded = fused_or_plain("y3", "folded", f"fused = {call}", plain)
    text += unbounded if "unbounded" in case else f"y3 = {call}"
    if "shared" not in case:
        return text + "y_wide = Reshape (y3, by_query_head)\n"
    return f"""{text}
        y_shared = Reshape (y3, by_shared)
        y_sharers = Transpose <perm = [0, 2, 1, 3]> (y_shared)
        y_wide = Reshape (y_sharers, by_query_head)
    """
