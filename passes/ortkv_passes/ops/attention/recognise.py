"""Recognise attention as one neutral operator, with its scale, its soft cap and its masks.

It reads backwards from a MatMul, one operator at a time, so it needs no list of spellings.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...ir import dims, views
from ...ir.build import cast, op, remake
from ...ir.constants import scalar
from ...ir.dims import Shape
from ...ir.graph import BOOL, FLOAT, HALVES, Node, Tensor
from ...ir.marks import window, with_length
from ...ir.stage import Stage
from ...program import Program
from .masks import HIDDEN, LOWEST, replacing_mask
from .neutral import ATTENTION, Blind, attention

_SINGLE = (FLOAT, *HALVES)
_CAPS = (1e-6, 1e6)  # float32 holds these, and the scores over them
_MAX_STEPS = 12  # between the softmax and either product


def recognise_attention(program: Program) -> Program:
    """MatMul(Softmax(MatMul(q, k.T) * s + mask), v)  ->  Attention(q, k, v, mask, scale=s)"""
    return program.replacing(lambda x: _attention(x) if x.op == "MatMul" else None)


class _Masking(NamedTuple):
    """An Add, Where or Max on the scores, with the factor that is applied after it."""

    op: str
    value: Tensor  # the term, the mask's value or the lower limit
    scale: float
    batch: Shape
    shown: Tensor | None = None


class _Weights(NamedTuple):
    logits: Tensor
    sinks: Tensor | None  # further logits, whose weights are dropped
    batch: Shape
    cleared: bool  # NaN weights become 0


@dataclass(frozen=True)
class _Scores:
    """What has been met between the softmax and the tensor now being read."""

    batch: Shape  # of the scores here, which reshapes may have folded
    scale: float = 1.0
    maskings: tuple[_Masking, ...] = ()  # the innermost first
    row_factors: tuple[tuple[str, Tensor, Shape], ...] = ()
    cap: float = 0.0  # of a soft cap. The masks all come after it, and `scale` before
    steps: int = 0

    def after(self, name: str, value: Tensor, shown: Tensor | None = None) -> "_Scores":
        scale, name = (-self.scale, "Add") if name == "Sub" else (self.scale, name)
        masking = _Masking(name, value, scale, self.batch, shown)
        return replace(self, maskings=(masking, *self.maskings))


def _attention(result: Tensor) -> Tensor | None:
    operands = result.node.operands
    if result.dtype not in _SINGLE or any(t.known_shape is None or t.rank < 2 for t in operands):
        return None
    found = _softmax_behind(operands[0], result.shape[:-2])
    if found is None:
        return None
    logits, sinks, batch, cleared = found
    if (scores := _product_behind(logits, _Scores(batch))) is None:
        return None
    product, met = scores

    def unfolded(x: Tensor, context: Shape) -> Tensor:
        """With the softmax's batch axes, or 1 where x broadcasts."""
        x = views.with_rank(x if x.dtype == BOOL else cast(x, FLOAT), len(context) + 2)
        if context == batch:
            return x
        return views.reshape(views.broadcast(x, context + x.shape[-2:]), batch + x.shape[-2:])

    (q, q_scale), (k, k_scale) = map(_unscaled, product.node.operands)
    q = unfolded(q, met.batch)
    k = unfolded(views.transpose(k, (*range(k.rank - 2), k.rank - 1, k.rank - 2)), met.batch)
    v = unfolded(operands[1], result.shape[:-2])
    for name, factor, context in met.row_factors:
        q = op(name, q, unfolded(factor, context))
    bias, shown = _masks(met.maskings, unfolded)
    full = (*batch, q.shape[-2], k.shape[-2])
    for x in (q, k, v):
        if any(have not in (1, want) for have, want in zip(x.shape[:-2], batch, strict=True)):
            return None
    for x in filter(None, (bias, shown)):
        if any(have not in (1, want) for have, want in zip(x.shape, full, strict=True)):
            return None
    scale = met.scale * q_scale * k_scale
    if not 0 < scale < math.inf or k.shape[-2] != v.shape[-2] or q.shape[-1] != k.shape[-1]:
        return None
    shared = tuple(map(dims.broadcast, k.shape[:-2], v.shape[:-2]))
    k, v = (views.broadcast(x, shared + x.shape[-2:]) for x in (k, v))
    q = views.broadcast(q, batch + q.shape[-2:])
    q, k, v = (_rank_four(x, batch) for x in (q, k, v))
    # NaN from a padding row would stay in a growing cache, and spoil every later step.
    blind = Blind.CLEARED if cleared else Blind.ZEROS if k.reads(Stage.OLD_ROWS) else Blind.NAN
    bias, shown = (x and _rank_four(x, batch) for x in (bias, shown))
    fused = attention(q, k, v, bias, shown, scale=scale, blind=blind.value, cap=met.cap)
    if sinks is not None:
        if fused.op != ATTENTION:
            return None
        fused = _with_sinks(fused.node, _rank_four(cast(sinks, FLOAT), batch))
    return cast(views.reshape(fused, result.shape), result.dtype)


def _masks(
    maskings: Sequence[_Masking], unfolded: Callable[[Tensor, Shape], Tensor]
) -> tuple[Tensor | None, Tensor | None]:
    """The bias, which is what those operators make of scores of 0, and where the scores count."""
    bias = shown = None
    for name, value, scale, batch, condition in maskings:
        value = op("Mul", unfolded(value, batch), scalar(value.graph, scale, FLOAT))
        if condition is not None:
            condition = unfolded(condition, batch)
            bias = op("Where", condition, bias or scalar(value.graph, 0, FLOAT), value)
            shown = op("And", shown, condition) if shown else condition
        elif bias is not None:
            bias = op(name, bias, value)
        elif name == "Add":
            bias = value
    return bias, shown


def _with_sinks(node: Node, sinks: Tensor) -> Tensor:
    """A logit that takes weight and adds nothing is the bias of a key and a value of zeros."""
    graph, (q, k, v) = node.graph, node.operands[:3]
    bias = node.optional(3) or scalar(graph, 0, FLOAT)
    bias = views.broadcast(bias, with_length(sinks.shape, 3, k.shape[2]))
    if shown := node.optional(4):
        shown = views.broadcast(shown, with_length(shown.shape, 3, k.shape[2]))
        beside = views.full(graph, True, BOOL, with_length(shown.shape, 3, sinks.shape[3]))
        shown = views.concat([shown, beside], 3)
    k, v = (
        views.concat([x, views.full(graph, 0, FLOAT, with_length(x.shape, 2, sinks.shape[3]))], 2)
        for x in (k, v)
    )
    return attention(q, k, v, views.concat([bias, sinks], 3), shown, **node.attrs)


def _rank_four(x: Tensor, batch: Shape) -> Tensor:
    """The last batch axis counts heads, and the others fold into one."""
    if len(batch) <= 2:
        return views.with_rank(x, 4)
    if dims.product(x.shape[:-3]) != 1:
        x = views.broadcast(x, batch[:-1] + x.shape[-3:])
    return views.reshape(x, (dims.product(x.shape[:-3]), *x.shape[-3:]))


def _refolds_batch(x: Tensor, batch: Shape) -> bool:
    if x.op != "reshape" or x.source.known_shape is None or x.source.shape[-2:] != x.shape[-2:]:
        return False
    return dims.product(x.source.shape[:-2]) == dims.product(x.shape[:-2]) == dims.product(batch)


def _is_softmax(x: Tensor) -> bool:
    axis = x.node.attrs.get("axis", -1)
    return x.op == "Softmax" and bool(x.known_shape) and axis in (-1, x.rank - 1)


def _softmax_behind(x: Tensor, batch: Shape) -> _Weights | None:
    cleared = False
    for _ in range(_MAX_STEPS):
        if _is_softmax(x):
            return _Weights(x.source, None, batch, cleared)
        if x.op == "slice" and _is_softmax(x.source) and (joined := x.source.source).op == "concat":
            (logits, *sinks), kept = joined.node.operands, window(x.rank - 1, 0, x.shape[-1])
            fits = x.node.attrs["window"] == kept == views.concat_mark(joined).windows()[0]
            return _Weights(logits, sinks[0], batch, cleared) if fits and len(sinks) == 1 else None
        if x.op == "Cast" and x.source.dtype in _SINGLE:
            x = x.source
        elif _refolds_batch(x, batch):
            x, batch = x.source, x.source.shape[:-2]
        elif x.op == "Where" and x.source.op == "IsNaN" and x.node.operand(1).fill == 0:
            if x.source.source is not x.node.operand(2):
                return None
            x, cleared = x.node.operand(2), True
        else:
            return None
    return None


def _product_behind(x: Tensor, met: _Scores) -> tuple[Tensor, _Scores] | None:
    if met.steps > _MAX_STEPS or x.dtype not in _SINGLE or x.known_shape is None or x.rank < 2:
        return None
    if x.op == "MatMul":
        return (x, met) if all(t.known_shape and t.rank >= 2 for t in x.node.operands) else None
    for inner, further in _steps_back(x, replace(met, steps=met.steps + 1)):
        same = inner.known_shape is not None and inner.shape[-2:] == x.shape[-2:]
        if same and (found := _product_behind(inner, further)):
            return found
    return None


def _steps_back(x: Tensor, met: _Scores) -> list[tuple[Tensor, _Scores]]:
    """The operands that may hold the scores, each with what this operator does to them."""
    if x.op == "Cast":
        return [(x.source, met)]
    if _refolds_batch(x, met.batch):
        return [(x.source, replace(met, batch=x.source.shape[:-2]))]
    can_add = not (met.row_factors or met.cap)
    can_mask = can_add and met.scale > 0
    if x.op == "Tanh":  # c * tanh(y) caps the scores c * y at c, so the scale stays
        is_cap = can_mask and _CAPS[0] < met.scale < _CAPS[1]
        return [(x.source, replace(met, cap=met.scale))] if is_cap else []
    if x.op == "Where" and can_mask and (mask := replacing_mask(x)):
        hides = float(mask.value.fill or 0) * met.scale <= HIDDEN
        return [(mask.scores, met.after("Where", mask.value, mask.shown))] if hides else []
    if x.op not in ("Add", "Sub", "Mul", "Div", "Max") or len(x.node.inputs) != 2:
        return []
    pair, found = x.node.operands, []
    for inner, other in [pair] if x.op in ("Sub", "Div") else [pair, pair[::-1]]:
        value = None if other.fill is None else float(other.fill)
        if x.op in ("Add", "Sub") and can_add:
            found.append((inner, met.after(x.op, other)))
        elif x.op == "Max" and can_mask and value is not None and value <= LOWEST:
            found.append((inner, met.after("Max", other)))
        elif x.op in ("Mul", "Div") and value:
            found.append(
                (inner, replace(met, scale=met.scale * (value if x.op == "Mul" else 1 / value)))
            )
        elif (
            x.op in ("Mul", "Div")
            and other.known_shape is not None
            and other.shape[-1:] in ((), (1,))
        ):
            factors = (*met.row_factors, (x.op, other, met.batch))
            found.append((inner, replace(met, row_factors=factors)))
    return found


def _unscaled(x: Tensor, steps: int = 0) -> tuple[Tensor, float]:
    """x without its positive constant factor, which then costs nothing."""
    if steps < _MAX_STEPS and x.op in ("reshape", "transpose", "repeat"):
        inner, scale = _unscaled(x.source, steps + 1)
        return remake(x.node, [inner])[0], scale
    if x.op in ("Mul", "Div"):
        pair = x.node.operands
        for inner, other in [pair, pair[::-1]] if x.op == "Mul" else [pair]:
            if other.fill is not None and other.fill > 0 and inner.known_shape == x.known_shape:
                return inner, float(other.fill) ** (1 if x.op == "Mul" else -1)
    return x, 1.0
