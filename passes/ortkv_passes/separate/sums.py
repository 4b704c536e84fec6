"""Sums and extremes over an axis with tiles, where a tile can be left out or summed in `prime`.

Each rule returns the operator's result, or None to have it computed whole.
"""

from collections.abc import Iterator

from ..ir import dims, views
from ..ir.build import op, remake
from ..ir.constants import scalar
from ..ir.graph import DOUBLE, FLOAT, Node, Tensor
from ..ir.marks import Mark
from ..rules.reductions import reduced_axes
from .sink import OVER_ANCHORS, Sinker
from .tiles import holds_anchors, seam_along

_KEEP_ZEROS = ("Mul", "Cast", "reshape", "transpose", "repeat")
_MAX_DEPTH = 6


def _is_zero(x: Tensor, depth: int = 0) -> bool:
    """As long as what is multiplied by zero is finite."""
    if x.fill is not None:
        return bool(x.fill == 0)
    follows = x.op in _KEEP_ZEROS and depth < _MAX_DEPTH
    return follows and any(_is_zero(operand, depth + 1) for operand in x.node.operands)


def _divisions(x: Tensor, axis: int) -> Iterator[list[Mark]]:
    """Where the queries' rows may lie. A mask made from lengths has no tiles to show it."""
    if x.op == "concat" and views.concat_mark(x)[:2] == (axis, 1):
        yield views.concat_mark(x).windows()
    elif seam := seam_along(x, axis):
        yield seam.windows()
    else:
        length = x.shape[axis]
        anchors = x.graph.lengths.without_queries(length)
        sizes = anchors, length - anchors
        if 0 not in sizes and all(map(dims.nonnegative, sizes)):
            yield from (Mark(axis, 1, (0, first, length)).windows() for first in sizes)


def _masked_reduction(sinker: Sinker, node: Node) -> Tensor | None:
    """Pooling over all rows, of which a mask has replaced the queries'."""
    x = node.operand(0)
    for axis in reduced_axes(node) or ():
        for spans in _divisions(x, axis):
            parts = [sinker.take(x, span) for span in spans]
            masked = [part for part in parts if _is_replaced(node, part)]
            if 0 < len(masked) < len(parts):
                kept = views.concat([part for part in parts if part not in masked], axis)
                result = sinker.sunk(remake(node, [kept, *node.inputs[1:]])[0], [kept])
                for part in masked if node.op != "ReduceSum" else ():
                    fill = scalar(node.graph, part.fill, x.dtype)
                    result = op(node.op.removeprefix("Reduce"), result, fill)
                return result
    return None


def _is_replaced(node: Node, part: Tensor) -> bool:
    if node.op == "ReduceSum":
        return _is_zero(part)
    uniform = part.fill is not None and part.dtype in (FLOAT, DOUBLE)
    sizes = [part.shape[axis] for axis in reduced_axes(node) or ()]
    return uniform and all(node.graph.lengths.ordered(1, size) for size in sizes)


def _masked_product(sinker: Sinker, node: Node) -> Tensor | None:
    """Linear attention sums keys times values over all rows, with the queries' keys zeroed."""
    (a, b), take = node.operands, sinker.take
    left, right = a.rank - 1, max(b.rank - 2, 0)
    seam = seam_along(a, left) or seam_along(b, right)
    if seam is None or a.shape[left] != b.shape[right]:
        return None
    pairs = [(take(a, span.on(left)), take(b, span.on(right))) for span in seam.windows()]
    kept = [pair for pair in pairs if not any(map(_is_zero, pair))]
    if not 0 < len(kept) < len(pairs):
        return None
    operands = [
        views.concat([x for x, _ in kept], left),
        views.concat([x for _, x in kept], right),
    ]
    return sinker.sunk(op("MatMul", *operands), operands)


def _from_anchors(x: Tensor) -> bool:
    while x.op == "repeat":
        x = x.source
    return holds_anchors(x)


def _joined_features(sinker: Sinker, node: Node) -> Tensor | None:
    """A layer on a summary of the anchors beside each query's features is the sum of two layers."""
    x, weight = node.operands[:2]
    if weight.value is None or x.dtype not in (FLOAT, DOUBLE) or node.attrs.get("group", 1) != 1:
        return None
    if node.op == "MatMul":
        axis, summed = x.rank - 1, max(weight.rank - 2, 0)
    elif node.op == "Gemm":
        axis, summed = 1 - node.attrs.get("transA", 0), node.attrs.get("transB", 0)
    else:
        axis, summed = 1, 1
    seam = seam_along(x, axis)
    if seam is None or dims.static(seam.offsets) is None or seam.stop != weight.shape[summed]:
        return None
    tiles = [(views.slice_(x, s), views.slice_(weight, s.on(summed))) for s in seam.windows()]
    tiles.sort(key=lambda pair: not _from_anchors(pair[0]))
    if not _from_anchors(tiles[0][0]) or _from_anchors(tiles[-1][0]):
        return None
    total = None
    for pair in tiles:
        inputs = [*pair, *(node.inputs[2:] if total is None else ())]  # one term takes the bias
        term = sinker.sunk(remake(node, inputs)[0], inputs)
        total = term if total is None else sinker.sunk(op("Add", total, term), [total, term])
    return total


def _product(sinker: Sinker, node: Node) -> Tensor | None:
    return _joined_features(sinker, node) or _masked_product(sinker, node)


OVER_ANCHORS.update(
    {
        "ReduceSum": _masked_reduction,
        "ReduceMax": _masked_reduction,
        "ReduceMin": _masked_reduction,
        "MatMul": _product,
        "Gemm": _joined_features,
        "Conv": _joined_features,
    }
)
