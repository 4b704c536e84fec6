"""Fuse a rotary embedding's slices and products into `ortkv.Rotary`: one pass over the tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..core import views
from ..core.build import op
from ..core.graph import FLOAT, Node, Tensor, Type
from ..core.marks import window
from ..core.rewrite import Rewrite

ROTARY = "ortkv::Rotary"


def fuse_rotary(roots: Sequence[Tensor]) -> list[Tensor]:
    def visit(node: Node, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        x = outputs[0]
        if (
            x.dtype != FLOAT
            or not x.known_shape
            or not x.varies
            or not isinstance(x.shape[-1], int)
        ):
            return outputs
        fused = (
            _rotated_half(x) if x.op == "Add" else _complex_product(x) if x.op == "concat" else None
        )
        return [fused] if fused else outputs

    return Rewrite().run(roots, visit)


def _pairs(x: Tensor, name: str) -> Iterator[tuple[Tensor, Tensor]]:
    """A commutative operator's operands, both ways round."""
    if x.op == name and all(tensor.known_shape is not None for tensor in x.node.operands):
        a, b = x.node.operands
        yield from ((a, b), (b, a))


def _last_axis_halves(x: Tensor) -> list[Tensor] | None:
    if x.op != "concat" or views.concat_mark(x)[:2] != (x.rank - 1, 1):
        return None
    parts = x.node.operands
    return parts if len(parts) == 2 and parts[0].shape == parts[1].shape else None


def _rotated_half(result: Tensor) -> Tensor | None:
    """`x * cos + concat(-x2, x1) * sin`"""
    for plain, turned in _pairs(result, "Add"):
        for rotated, sin in _pairs(turned, "Mul"):
            halves = _last_axis_halves(rotated)
            if halves is None or halves[0].op != "Neg":
                continue
            for x, cos in _pairs(plain, "Mul"):
                if x.shape == result.shape and _whole_of(halves[1], halves[0].source) is x:
                    return _rotary(x, cos, sin, interleaved=False)
    return None


def _complex_product(result: Tensor) -> Tensor | None:
    """`concat(a * cos - b * sin, a * sin + b * cos)`, where a and b are the halves of x."""
    if (halves := _last_axis_halves(result)) is None:
        return None
    shape = halves[0].shape
    stacked = all(h.op == "reshape" and h.source.known_shape == shape[:-1] for h in halves)
    real, imaginary = [half.source for half in halves] if stacked else halves
    if real.op != "Sub":
        return None
    terms = {frozenset(pair) for term in imaginary.node.operands for pair in _pairs(term, "Mul")}
    for a, cos in _pairs(real.node.operand(0), "Mul"):
        for b, sin in _pairs(real.node.operand(1), "Mul"):
            if imaginary.op != "Add" or terms != {frozenset((a, sin)), frozenset((b, cos))}:
                continue
            a1, b1, cos1, sin1 = (
                views.reshape(t, (*t.shape, 1)) if stacked else t for t in (a, b, cos, sin)
            )
            x = _whole_of(a1, b1) if a1.shape == b1.shape == shape else None
            if x is not None:
                return _paired(x, cos1, sin1)
    return None


def _paired(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    """With one angle for each pair of entries."""
    tables = [
        views.repeat(t, x.rank - 1, 1, 2) for t in (views.with_rank(t, x.rank) for t in (cos, sin))
    ]
    if x.shape[-1] != 2 or x.rank < 2:
        return _rotary(x, tables[0], tables[1], interleaved=False)
    if any(table.shape[-2:] != x.shape[-2:] for table in tables):
        return None
    flat, cos, sin = (views.reshape(t, (*t.shape[:-2], 2 * t.shape[-2])) for t in (x, *tables))
    fused = _rotary(flat, cos, sin, interleaved=True)
    return fused and views.reshape(fused, x.shape)


def _whole_of(first: Tensor, second: Tensor) -> Tensor | None:
    """The tensor whose last axis these two are the halves of."""
    perm = first.node.attrs["perm"] if first.op == "transpose" else tuple(range(first.rank))
    part, half = first.source if first.op == "transpose" else first, first.shape[-1]
    if part.op != "slice" or (own := part.node.attrs["window"])[:2] != (perm[-1], 1):
        return None
    if not part.graph.lengths.ordered(own.stop + half, part.source.shape[own.axis]):
        return None
    whole = views.transpose(
        views.slice_(part.source, own.between(own.start, own.stop + half)), perm
    )
    return whole if views.slice_(whole, window(first.rank - 1, half, 2 * half)) is second else None


def _rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor | None:
    if x.rank > 4 or cos.shape != sin.shape or cos.shape[-1:] != x.shape[-1:]:
        return None
    shape = x.shape
    x, cos, sin = (views.with_rank(tensor, 4) for tensor in (x, cos, sin))
    if any(have not in (1, want) for have, want in zip(cos.shape, x.shape, strict=True)):
        return None
    # Work in the layout that x was made in, so that its transpose can cancel with the next.
    perm = (
        x.node.attrs["perm"]
        if x.op == "transpose" and x.node.attrs["perm"][3] == 3
        else (0, 1, 2, 3)
    )
    x, cos, sin = (
        views.transpose(t, [perm.index(axis) for axis in range(4)]) for t in (x, cos, sin)
    )
    fused = op(ROTARY, x, cos, sin, interleaved=int(interleaved), _types=(Type(FLOAT, x.shape),))
    return views.reshape(views.transpose(fused, perm), shape)
