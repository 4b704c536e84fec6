"""The operator that every spelling of attention becomes, and that the passes reason about."""

from ...ir import views
from ...ir.axes import Axes
from ...ir.build import op
from ...ir.dims import Dim
from ...ir.graph import FLOAT, Node, Tensor, Type
from ...ir.registry import RESULTS, SIMPLIFIERS, rule
from ...rules.cost import MULTIPLICATIONS, entries

ATTENTION = "ortkv::Attention"


def attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """`softmax(scale * q @ k.T + bias) @ v` on float32 `[batch, heads, rows, columns]`.

    Keys and values may have a batch of 1, and fewer heads. A row that sees no key gives zeros.
    """
    return op(ATTENTION, q, k, v, bias, scale=scale)


@rule(ATTENTION)
def _axes(node: Node) -> Axes:
    queries, keys = node.operand(0), node.operand(1)
    head = "head" if keys.shape[1] in (1, queries.shape[1]) else None
    inputs = [["batch", head, "row", "width"], ["batch", head, "key", "width"]]
    inputs += [["batch", head, "key", None], ["batch", head, "row", "key"]]
    return Axes(inputs, [["batch", head, "row", None]], broadcasts=True)


@RESULTS.add(ATTENTION)
def result_type(node: Node) -> Type:
    return Type(FLOAT, (*node.operand(0).shape[:3], node.operand(2).shape[3]))


@MULTIPLICATIONS.add(ATTENTION)
def _multiplications(node: Node) -> Dim:
    return (entries(node.operand(0)) + entries(node.outputs[0])) * node.operand(1).shape[2]


@SIMPLIFIERS.add(ATTENTION)
def _without_repeats(node: Node) -> Tensor | None:
    """It groups heads and broadcasts by itself, so repeated operands go, as do zero biases."""
    (q, k, v), bias = node.operands[:3], node.optional(3)
    for axis in (0, 1):
        keys, values = views.unrepeat(k, axis), views.unrepeat(v, axis)
        if keys and values and keys[1:] == values[1:]:
            whole_rows = keys[0].shape[axis] == values[0].shape[axis] == keys[1]
            if whole_rows and (axis == 1 or keys[1] == 1):
                k, v = keys[0], values[0]
    if bias is not None:
        for axis in range(4):
            bias = views.unbroadcast(bias, axis)
        if bias.fill is not None and bias.fill == 0:
            bias = None
    unchanged = (k, bias) == (node.operand(1), node.optional(3))
    return None if unchanged else attention(q, k, v, bias, node.attrs["scale"])
