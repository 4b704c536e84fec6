"""Finds neighbour searches whose distances an index can reproduce to the last bit."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir import dims, views
from ...ir.build import build, cast, op, reduce
from ...ir.constants import as_list, integers
from ...ir.dims import Dim
from ...ir.graph import FLOAT, INT32, INT64, Node, Tensor
from ...ir.marks import Mark, with_length
from ...ir.rewrite import Rewrite
from ...program import Program
from ...rules.reductions import reduced_axes
from . import bodies  # noqa: F401  (they register themselves)
from .neutral import FIRST_WITHIN, NEAREST, Form

_MIRRORED = {"Less": "Greater", "LessOrEqual": "GreaterOrEqual"}
_MIRRORED |= {b: a for a, b in _MIRRORED.items()}


class _Pairs(NamedTuple):
    """Operands that broadcast to a matrix of distances, with their coordinates on one more axis."""

    a: Tensor
    b: Tensor
    root: bool = False
    negated: bool = False


def recognise_search(program: Program) -> Program:
    """Choose among distances without the matrix of them all.

    TopK(ReduceSum((centres[:, None] - points[None]) ** 2), k)  ->  Nearest(centres, points, k)
    """
    return program.rewritten(_with_searches)


def _with_searches(roots: Sequence[Tensor]) -> list[Tensor]:
    def visit(old: Node, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        node = outputs[0].node
        if outputs[0].is_constant or any(x.known_shape is None for x in old.operands):
            return outputs
        if old.op == "slice" and (x := old.operand(0)).op == "TopK":
            window = old.attrs["window"]
            ends = (dims.substitute(end, rewrite.lengths) for end in window.offsets)
            found = _start_of_sorted(rewrite.remake(x.node)[x.index], window.between(*ends))
            return found or outputs
        if node.op not in _CHOOSERS or node.outputs != tuple(outputs):
            return outputs
        return _CHOOSERS[node.op](node) or outputs

    rewrite = Rewrite()
    return rewrite.run(roots, visit)


def _top(node: Node, count: Dim | None = None) -> Sequence[Tensor] | None:
    """Unsorted results come in an order that only ONNX Runtime's own kernel can give."""
    x, counts = node.operand(0), [count] if count is not None else as_list(node.operand(1))
    if not counts or not node.attrs.get("sorted", 1) or node.output_count != 2:
        return None
    axis, largest = node.attrs.get("axis", -1) % x.rank, bool(node.attrs.get("largest", 1))
    if x.op == "Where" and not largest:
        return _first_within(x, axis, counts[0])
    pairs = _pairs(x)
    if pairs is None or pairs.negated != largest:
        return None
    return _nearest(pairs, axis, counts[0], Form.NEGATED_TOP_K if largest else Form.TOP_K)


def _start_of_sorted(x: Tensor, window: Mark) -> Sequence[Tensor] | None:
    """`sort(distances)[..., :k]`"""
    if x.op != "TopK" or window[:2] != (x.node.attrs.get("axis", -1) % x.rank, 1):
        return None
    found = _top(x.node, window.stop)
    return found and [views.slice_(found[x.index], window)]


def _least(node: Node) -> Sequence[Tensor] | None:
    x, gives_index = node.operand(0), node.op.startswith("Arg")
    axes = [node.attrs.get("axis", 0) % x.rank] if gives_index else reduced_axes(node)
    if not axes or len(axes) > 1 or node.attrs.get("select_last_index"):
        return None
    pairs = _pairs(x)
    if pairs is None or pairs.negated != node.op.endswith("Max"):
        return None
    points, centres = sorted((pairs.a, pairs.b), key=lambda operand: operand.shape[axes[0]] == 1)
    if not gives_index and points.on_queries and not centres.on_queries:
        return None  # a plain reduction over the queries, which chunks can share
    found = _nearest(pairs, axes[0], 1, Form.ARG_MIN if gives_index else Form.REDUCE_MIN)
    return found and [views.reshape(found[gives_index], node.outputs[0].shape)]


_CHOOSERS: dict[str, Callable[[Node], Sequence[Tensor] | None]] = {
    "TopK": _top,
    **dict.fromkeys(("ArgMin", "ArgMax", "ReduceMin", "ReduceMax"), _least),
}


def _nearest(pairs: _Pairs, axis: int, count: Dim, form: Form) -> Sequence[Tensor] | None:
    found = _search(NEAREST, pairs, axis, count, form=int(form))
    return [op("Neg", found[0]), found[1]] if found and pairs.negated else found


def _first_within(x: Tensor, axis: int, count: Dim) -> Sequence[Tensor] | None:
    """`where(d <= radius, arange(N), N)`, or `where(d > radius, N, arange(N))`"""
    test, *branches = x.node.operands
    if test.op not in _MIRRORED or test.known_shape != x.shape or x.dtype not in (INT32, INT64):
        return None
    name, (distances, radius) = test.op, test.node.operands
    if dims.product(radius.shape) != 1:
        name, distances, radius = _MIRRORED[name], radius, distances
    negated = name.startswith("Greater")
    positions, outside = reversed(branches) if negated else branches
    pairs = _pairs(distances) if distances.shape == x.shape else None
    if pairs is None or pairs.negated or dims.product(radius.shape) != 1:
        return None
    if as_list(outside) != [x.shape[axis]] or not _counts_along(positions, x, axis):
        return None
    flags = {"strict": int(name in ("Less", "GreaterOrEqual")), "negated": int(negated)}
    found = _search(FIRST_WITHIN, pairs, axis, count, views.reshape(radius, (1,)), **flags)
    return found and [cast(found[0], x.dtype), found[1]]


def _counts_along(x: Tensor, like: Tensor, axis: int) -> bool:
    """Whether x is 0, 1, 2... along that axis of `like`."""
    length = like.shape[axis]
    if views.with_rank(x, like.rank).shape != with_length((1,) * like.rank, axis, length):
        return False
    while x.value is None and x.op in ("reshape", "Cast") and x.source.dtype in (INT32, INT64):
        x = x.source
    if x.value is not None:
        return np.array_equal(x.value.ravel(), np.arange(x.value.size))
    return x.op == "iota" and x.node.attrs["start"] == 0


def _pairs(x: Tensor) -> _Pairs | None:
    """What x holds the distances between, if it does."""
    if x.dtype != FLOAT or not x.node.inputs or x.source.known_shape is None:
        return None
    if x.op in ("ReduceSum", "ReduceSumSquare", "ReduceL2"):
        return _summed(x)
    if x.op not in ("Neg", "Sqrt", "transpose", "reshape") or not (pairs := _pairs(x.source)):
        return None
    if x.op == "transpose":
        perm = (*x.node.attrs["perm"], x.rank)
        return pairs._replace(a=views.transpose(pairs.a, perm), b=views.transpose(pairs.b, perm))
    if x.op == "reshape":
        return _with_other_ones(pairs, x.source, x)
    if x.op == "Neg":
        return pairs._replace(negated=not pairs.negated)
    return None if pairs.root or pairs.negated else pairs._replace(root=True)


def _summed(x: Tensor) -> _Pairs | None:
    difference = _squared(x.source) if x.op == "ReduceSum" else x.source
    if difference is None or difference.op != "Sub" or difference.shape != x.source.shape:
        return None
    rank, width = difference.rank, (difference.shape or (0,))[-1]
    if [*(reduced_axes(x.node) or ())] != [rank - 1] or not _sums_as_we_do(x, width):
        return None
    a, b = (views.with_rank(operand, rank) for operand in difference.node.operands)
    if a.shape[-1] != b.shape[-1]:
        return None
    if x.rank == rank:
        a, b = (views.reshape(t, (*t.shape[:-1], 1, width)) for t in (a, b))
    return _Pairs(a, b, root=x.op == "ReduceL2")


def _sums_as_we_do(x: Tensor, width: Dim) -> bool:
    """Up to three terms are added in turn, and four crosswise, where a vector holds just so many.

    ONNX Runtime adds more in an order that depends on their address.
    """
    if width != 4 or x.op != "ReduceSum":
        return width in (1, 2, 3)
    terms = np.array([[2**24, 1, -(2**24), 1], [2**25, 1, -(2**25), 1]], np.float32)
    sums = reduce("ReduceSum", views.constant(x.graph, terms), [1], keepdims=0).value
    return sums is not None and sums.tolist() == [2, 2]


def _squared(x: Tensor) -> Tensor | None:
    if x.op == "Mul" and x.node.operand(1) is x.source:
        return x.source
    if x.op != "Pow" or x.shape[-1:] == (1,):  # ONNX Runtime then calls `powf`, which may differ
        return None
    power = x.node.operand(1)
    return x.source if power.fill == 2 and dims.product(power.shape) == 1 else None


def _with_other_ones(pairs: _Pairs, before: Tensor, after: Tensor) -> _Pairs | None:
    """Through a reshape that only adds or drops axes of length 1."""
    kept = [axis for axis, length in enumerate(before.shape) if length != 1]
    if [before.shape[axis] for axis in kept] != [length for length in after.shape if length != 1]:
        return None

    def reshaped(x: Tensor) -> Tensor:
        lengths = (x.shape[axis] for axis in kept)
        return views.reshape(
            x, [*(1 if n == 1 else next(lengths) for n in after.shape), x.shape[-1]]
        )

    return pairs._replace(a=reshaped(pairs.a), b=reshaped(pairs.b))


def _search(
    name: str, pairs: _Pairs, axis: int, count: Dim, *more: Tensor, **attrs: Any
) -> list[Tensor] | None:
    """Fold the operands to `[batch, rows, coordinates]`, and unfold the results as TopK's are."""
    centres, points = (pairs.a, pairs.b) if pairs.a.shape[axis] == 1 else (pairs.b, pairs.a)
    if centres.shape[axis] != 1 or points.shape[axis] == 1:
        return None
    others = [other for other in range(points.rank - 1) if other != axis]
    batch = [other for other in others if points.shape[other] != 1]
    rows = [other for other in others if other not in batch]
    if batch[1:] and any(centres.shape[other] != points.shape[other] for other in batch):
        return None
    order = [*batch, *rows, axis]

    def folded(x: Tensor) -> Tensor:
        groups = batch, [*rows, axis], [-1]
        shape = [dims.product(x.shape[a] for a in group) for group in groups]
        return views.reshape(views.transpose(x, [*order, x.rank - 1]), shape)

    operands = folded(centres), folded(points), integers(points.graph, [count]), *more
    results = build(points.graph, name, operands, {"root": int(pairs.root), **attrs}, 2)
    leading = results[0].shape[:1] if len(batch) == 1 else [points.shape[a] for a in batch]
    shape = [*leading, *(centres.shape[a] for a in rows), count]
    back = [order.index(a) for a in range(len(order))]
    return [views.transpose(views.reshape(x, shape), back) for x in results]
