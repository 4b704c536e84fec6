"""Recurrent and signal operators, which are row-wise in their batch."""

from ..ir import dims
from ..ir.axes import Axes
from ..ir.constants import as_static
from ..ir.graph import Node, Type
from ..ir.registry import RESULTS, rule
from .labels import all_but, mixing, only


@rule("GRU LSTM RNN")
def recurrent(node: Node) -> Axes | None:
    if node.attrs.get("layout"):
        return None
    state = [None, "batch", None]
    outputs = [[None, *state], state, state][: node.output_count]
    return Axes([state, [], [], [], ["batch"], state, state], outputs)


@rule("ReverseSequence")
def reverse_sequence(node: Node) -> Axes:
    labels = all_but(node.operand(0).rank, [node.attrs.get("time_axis", 0)])
    return Axes([labels, [node.attrs.get("batch_axis", 1)]], [labels])


@rule("DFT")
def fourier(node: Node) -> Axes | None:
    default = (node.attrs.get("axis", 1 if node.graph.opset < 20 else -2),)
    axes = as_static(node.optional(2)) if node.optional(2) else default
    return None if axes is None else mixing(node, [*axes, -1])


@rule("STFT")
def short_time_fourier(node: Node) -> Axes:
    signal = ["batch", *[None] * (node.operand(0).rank - 1)]
    return Axes([signal], [["batch", None, None, None]])


@rule("LinearAttention com.microsoft::LinearAttention")
def linear_attention(node: Node) -> Axes | None:
    if node.output_count > 2 or node.attrs.get("state_window"):
        return None
    batched = [only(tensor.rank, 0) if tensor else [] for tensor in node.inputs]
    return Axes(batched, [only(3, 0), only(4, 0)][: node.output_count])


@RESULTS.add("LinearAttention com.microsoft::LinearAttention")
def _rows_and_state(node: Node) -> list[Type] | None:
    if node.axes is None:
        return None
    (q, _, v), heads = node.operands[:3], (node.attrs["q_num_heads"], node.attrs["kv_num_heads"])
    key, value = dims.floor_divide(q.shape[2], heads[0]), dims.floor_divide(v.shape[2], heads[1])
    state = Type((node.optional(3) or q).dtype, (q.shape[0], heads[1], key, value))
    return [Type(q.dtype, (*q.shape[:2], max(heads) * value)), state][: node.output_count]
