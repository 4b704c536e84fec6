"""Recurrent and signal operators, which are row-wise in their batch."""

from ..ir.axes import Axes
from ..ir.constants import as_static
from ..ir.graph import Node
from ..ir.registry import rule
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


@rule("LinearAttention")
def linear_attention(node: Node) -> Axes | None:
    if node.output_count > 2:
        return None
    batched = [only(tensor.rank, 0) if tensor else [] for tensor in node.inputs]
    return Axes(batched, [only(3, 0), only(4, 0)][: node.output_count])
