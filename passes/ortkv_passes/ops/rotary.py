"""`ortkv.Rotary`: a rotary embedding in one pass over the tensor."""

from onnx import FunctionProto

from ..ir import views
from ..ir.build import op
from ..ir.graph import FLOAT, FLOATS, Node, Tensor, Type, commuted
from ..ir.marks import window
from ..ir.registry import BODIES, RESULTS
from ..program import Program
from .functions import function

ROTARY = "ortkv::Rotary"


def fuse_rotary(program: Program) -> Program:
    """x * cos + concat(-x2, x1) * sin  ->  Rotary(x, cos, sin)"""
    return program.replacing(lambda x: as_rotary(x) if x.dtype == FLOAT else None)


def as_rotary(x: Tensor) -> Tensor | None:
    """x as the result of a Rotary, in any floating type. The native kernel takes float32 only."""
    if x.dtype not in FLOATS or x.is_constant or not x.known_shape:
        return None
    if not isinstance(x.shape[-1], int):
        return None
    return _rotated_half(x) or _complex_product(x)


def _last_axis_halves(x: Tensor) -> list[Tensor] | None:
    if x.op != "concat" or views.concat_mark(x)[:2] != (x.rank - 1, 1):
        return None
    parts = x.node.operands
    return parts if len(parts) == 2 and parts[0].shape == parts[1].shape else None


def _rotated_half(result: Tensor) -> Tensor | None:
    """`x * cos + concat(-x2, x1) * sin`"""
    for plain, turned in commuted(result, "Add"):
        for rotated, sin in commuted(turned, "Mul"):
            halves = _last_axis_halves(rotated)
            if halves is None or halves[0].op != "Neg":
                continue
            for x, cos in commuted(plain, "Mul"):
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
    terms = {frozenset(pair) for term in imaginary.node.operands for pair in commuted(term, "Mul")}
    for a, cos in commuted(real.node.operand(0), "Mul"):
        for b, sin in commuted(real.node.operand(1), "Mul"):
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
    fused = op(ROTARY, x, cos, sin, interleaved=int(interleaved))
    return views.reshape(views.transpose(fused, perm), shape)


@RESULTS.add(ROTARY)
def _result(node: Node) -> Type:
    return Type(node.operand(0).dtype, node.operand(0).shape)


@BODIES.add(ROTARY)
def _body(node: Node) -> FunctionProto:
    """For tables as wide as X, which is all that the fusion writes."""
    case = "interleaved" if node.attrs["interleaved"] else "halves"
    pairs, axis = ("{0, 0, 0, -1, 2}", 4) if node.attrs["interleaved"] else ("{0, 0, 0, 2, -1}", 3)
    along = "four" if axis == 4 else "three"
    text = f"""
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
    return function("Rotary <interleaved> (X, Cos, Sin)", text, (case,), node.graph.opset)
