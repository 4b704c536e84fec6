"""The operator that every spelling of attention becomes, and that the passes reason about."""

from enum import IntEnum
from typing import Any

from ...ir import dims, views
from ...ir.axes import Axes
from ...ir.build import op
from ...ir.dims import Dim
from ...ir.graph import FLOAT, Node, Tensor, Type
from ...ir.registry import RESULTS, SIMPLIFIERS, rule
from ...rules.cost import MULTIPLICATIONS, OTHER_STEPS, entries

ATTENTION = "ortkv::Attention"


class Blind(IntEnum):
    """The attribute `blind`: what a row gives whose scores are all -inf."""

    ZEROS = 0  # the default, where there is a bias
    NAN = 1  # as Softmax does
    CLEARED = 2  # zeros, also where a score is NaN, as `Where(IsNaN(weights), 0, weights)` does


def attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, shown: Tensor | None = None, **attrs: Any
) -> Tensor:
    """`softmax(Where(shown, scale * q @ k.T, 0) + bias) @ v`, with attributes `scale` and `blind`.

    Operands are `[batch, heads, rows, columns]` in float32. Keys and values may have a batch of 1,
    and fewer heads. A mask that adds to the scores is a `bias`. One that replaces them is also
    `shown`, which is false only where the bias holds the mask's value. With the attribute `cap`,
    each scaled product `s` first becomes `cap * tanh(s / cap)`.
    """
    if attrs.get("blind") == Blind.ZEROS or (bias is None and attrs.get("blind") == Blind.NAN):
        del attrs["blind"]
    if not attrs.get("cap"):
        attrs.pop("cap", None)
    return op(ATTENTION, q, k, v, bias, shown, **attrs)


def blind_rows(node: Node) -> Blind:
    return Blind(node.attrs.get("blind", Blind.ZEROS if node.optional(3) else Blind.NAN))


@rule(ATTENTION)
def _axes(node: Node) -> Axes:
    queries, keys = node.operand(0), node.operand(1)
    head = "head" if keys.shape[1] in (1, queries.shape[1]) else None
    inputs = [["batch", head, "row", "width"], ["batch", head, "key", "width"]]
    inputs += [["batch", head, "key", None], *[["batch", head, "row", "key"]] * 2]
    return Axes(inputs, [["batch", head, "row", None]], broadcasts=True)


@RESULTS.add(ATTENTION)
def result_type(node: Node) -> Type:
    return Type(FLOAT, (*node.operand(0).shape[:3], node.operand(2).shape[3]))


@MULTIPLICATIONS.add(ATTENTION)
def _multiplications(node: Node) -> Dim:
    return (entries(node.operand(0)) + entries(node.outputs[0])) * node.operand(1).shape[2]


@OTHER_STEPS.add(ATTENTION)
def _scores(node: Node) -> Dim:
    """The softmax of a fused kernel takes about a step for each."""
    return dims.product(node.operand(0).shape[:3]) * node.operand(1).shape[2]


@SIMPLIFIERS.add(ATTENTION)
def _without_repeats(node: Node) -> Tensor | None:
    """It groups heads and broadcasts by itself, so repeated operands go, as do open masks."""
    q, k, v = node.operands[:3]
    for axis in (0, 1):
        keys, values = views.unrepeat(k, axis), views.unrepeat(v, axis)
        if keys and values and keys[1:] == values[1:]:
            whole_rows = keys[0].shape[axis] == values[0].shape[axis] == keys[1]
            if whole_rows and (axis == 1 or keys[1] == 1):
                k, v = keys[0], values[0]
    bias, shown = _compact(node.optional(3), neutral=0), _compact(node.optional(4), neutral=True)
    unchanged = (k, bias, shown) == (node.operand(1), node.optional(3), node.optional(4))
    return None if unchanged else attention(q, k, v, bias, shown, **node.attrs)


def _compact(mask: Tensor | None, neutral: float) -> Tensor | None:
    if mask is None or (mask.fill is not None and mask.fill == neutral):
        return None
    for axis in range(4):
        mask = views.unbroadcast(mask, axis)
    return mask
