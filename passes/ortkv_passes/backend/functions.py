"""Standard-operator definitions of our operators, for runtimes that lack the native kernels."""

from __future__ import annotations

from collections import Counter
from functools import cache

import onnx.parser
from onnx import FunctionProto, helper

from ..core.graph import Node
from ..steps.activations import Activation
from ..steps.linear import LINEAR
from ..steps.lower import CACHED_ATTENTION
from ..steps.rotary import ROTARY

_INTEGERS = """
    zero = Constant <value = int64[1] {0}> ()
    one = Constant <value = int64[1] {1}> ()
    two = Constant <value = int64[1] {2}> ()
    three = Constant <value = int64[1] {3}> ()
    four = Constant <value = int64[1] {4}> ()
    rest = Constant <value = int64[1] {-1}> ()
"""
_LENGTHS = """
    q = Transpose <perm = [0, 2, 1, 3]> (Q)
    q_shape = Shape (q)
    k_shape = Shape (K)
    batch = Gather (q_shape, zero)
    width = Gather (q_shape, three)
    key_heads = Gather (k_shape, one)
    capacity = Gather (k_shape, two)
    per_query_head = Slice (q_shape, zero, three)
    by_query_head = Concat <axis = 0> (per_query_head, rest)
"""
_RESULT = "Y = Transpose <perm = [0, 2, 1, 3]> (y)"


def definition(node: Node, portable: bool) -> FunctionProto | None:
    """The function behind a node. Its `overload` names the case that it is written for."""
    case: tuple[str, ...]
    if node.op == ROTARY:
        case = ("interleaved",) if node.attrs["interleaved"] else ("halves",)
    elif node.op == CACHED_ATTENTION:
        case = _attention_case(node, portable)
    elif node.op == LINEAR:
        case = _linear_case(node)
    else:
        return None
    return _parsed(node.op, case, node.graph.opset)


def with_refusals(functions: list[FunctionProto]) -> list[FunctionProto]:
    """Old runtimes ignore overloads and take the last function of a name. Let that one not load."""
    refusals = []
    for name, count in Counter(function.name for function in functions).items():
        if count > 1:
            like = next(function for function in functions if function.name == name)
            node = helper.make_node("NeedsANewerRuntime", like.input[:1], ["Y"], domain="ortkv")
            imports = [helper.make_opsetid("ortkv", 1)]
            refusals.append(
                helper.make_function(
                    "ortkv", name, like.input, ["Y"], [node], imports, like.attribute
                )
            )
    return functions + refusals


def _attention_case(node: Node, portable: bool) -> tuple[str, ...]:
    q, k, bias = node.operand(0), node.operand(1), node.optional(3)
    flags = {
        "grouped": k.shape[1] not in (1, q.shape[2]),
        "bias": bias is not None,
        "new": node.optional(4) is not None,
        "spare": node.optional(6) is not None,
    }
    by_key = bias is None or (bias.shape[2] == 1 and q.shape[1] != 1 and k.shape[1] == q.shape[2])
    flash = by_key and not (portable or flags["new"] or flags["spare"])
    return ("flash" if flash else "plain", *(name for name, present in flags.items() if present))


def _linear_case(node: Node) -> tuple[str, ...]:
    added = [name for i, name in enumerate(("bias", "factor", "residual"), 2) if node.optional(i)]
    activation = Activation(node.attrs["activation"]).name.lower()
    return (activation, *added, *["transposed"] * node.attrs["transposed"])


@cache
def _parsed(op: str, case: tuple[str, ...], opset: int) -> FunctionProto:
    if op == ROTARY:
        signature, body = "Rotary <interleaved> (X, Cos, Sin)", _rotary(case)
    elif op == LINEAR:
        signature = "Linear <activation, transposed> (X, W, bias, factor, residual)"
        body = _linear(case)
    else:
        signature = "CachedAttention <scale> (Q, K, V, bias, K_new, V_new, length)"
        body = _LENGTHS + (_flash(case) if "flash" in case else _plain(case)) + _RESULT
    contrib = ', "com.microsoft" : 1' if "flash" in case else ""
    header = f'<domain: "ortkv", opset_import: ["" : {opset}{contrib}]>'
    function = onnx.parser.parse_function(f"{header} {signature} => (Y) {{ {_INTEGERS} {body} }}")
    function.overload = "_".join(case)
    needed, nodes = {"Y"}, []
    for node in reversed(function.node):  # ONNX Runtime warns of every unused constant
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    del function.node[:]
    function.node.extend(reversed(nodes))
    return function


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


def _rotary(case: tuple[str, ...]) -> str:
    """For tables as wide as X, which is all that the fusion writes."""
    pairs, axis = ("{0, 0, 0, -1, 2}", 4) if "interleaved" in case else ("{0, 0, 0, 2, -1}", 3)
    along = "four" if axis == 4 else "three"
    return f"""
        pairs_shape = Constant <value = int64[5] {pairs}> ()
        pairs = Reshape (X, pairs_shape)
        first = Slice (pairs, zero, one, {along})
        second = Slice (pairs, one, two, {along})
        negated = Neg (second)
        turned = Concat <axis = {axis}> (negated, first)
        shape = Shape (X)
        rotated = Reshape (turned, shape)
        a = Mul (X, Cos)
        b = Mul (rotated, Sin)
        Y = Add (a, b)
    """


_HALF_SUM = """
    half = Constant <value = float {0.5}> ()
    unit = Constant <value = float {1}> ()
    raised = Add (f, unit)
    doubled = Mul ($, raised)
    activated = Mul (doubled, half)
"""
_ACTIVATIONS = {
    "none": "activated = Identity ($)",
    "relu": "activated = Relu ($)",
    "silu": "f = Sigmoid ($)\nactivated = Mul ($, f)",
    "gelu": """
        root_two = Constant <value = float {1.41421356}> ()
        argument = Div ($, root_two)
        f = Erf (argument)
    """
    + _HALF_SUM,
    "tanh_gelu": """
        cubic = Constant <value = float {0.044715}> ()
        slope = Constant <value = float {0.79788456}> ()
        square = Mul ($, $)
        cube = Mul (square, $)
        bend = Mul (cube, cubic)
        bent = Add ($, bend)
        argument = Mul (bent, slope)
        f = Tanh (argument)
    """
    + _HALF_SUM,
}


def _linear(case: tuple[str, ...]) -> str:
    """A runtime folds the Cast, which is for weights that are stored narrow."""
    lines = ["wide = Cast <to = 1> (W)", "turned = Transpose <perm = [1, 0]> (wide)"]
    lines.append(f"product = MatMul (X, {'turned' if 'transposed' in case else 'wide'})")
    lines.append("biased = Add (product, bias)")
    lines.append(_ACTIVATIONS[case[0]].replace("$", "biased" if "bias" in case else "product"))
    lines.append("gated = Mul (activated, factor)")
    last = "gated" if "factor" in case else "activated"
    lines.append(f"Y = Add ({last}, residual)" if "residual" in case else f"Y = Identity ({last})")
    return "\n".join(lines)
