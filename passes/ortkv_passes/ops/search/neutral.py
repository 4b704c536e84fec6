"""The operators that a neighbour search becomes. docs/kernels.md defines them."""

from enum import IntEnum

from ...ir import dims
from ...ir.axes import Axes
from ...ir.constants import as_list
from ...ir.dims import Dim
from ...ir.graph import FLOAT, INT32, INT64, Node, Tensor, Type
from ...ir.registry import RESULTS, rule
from ...rules.cost import OTHER_STEPS

NEAREST, FIRST_WITHIN = "ortkv::Nearest", "ortkv::FirstWithin"
SEARCHES = (NEAREST, FIRST_WITHIN)
SPATIAL_INDEX = "ortkv::SpatialIndex"
# The steps that a tree takes for each neighbour found, each centre, and each point that it holds.
_PER_NEIGHBOUR, _PER_CENTRE, _PER_POINT = 150, 700, 450


class Form(IntEnum):
    """The attribute `form`: the operator that chose among the distances. Each ranks NaN its way."""

    TOP_K = 0
    NEGATED_TOP_K = 1
    ARG_MIN = 2
    REDUCE_MIN = 3


def index_of(node: Node) -> Tensor | None:
    return node.optional(3 if node.op == NEAREST else 4)


@rule(" ".join(SEARCHES))
def _axes(node: Node) -> Axes | None:
    if index_of(node):
        return None
    inputs = [["batch", "centre", None], ["batch", None, None]]
    return Axes(inputs, [["batch", "centre", None]] * 2, broadcasts=True)


@RESULTS.add(" ".join(SEARCHES))
def _results(node: Node) -> list[Type]:
    centres, points, count = node.operands[:3]
    batch = node.graph.lengths.broadcast(centres.shape[0], points.shape[0])
    known = as_list(count)
    shape = (batch, centres.shape[1], known[0] if known else None)
    return [Type(FLOAT if node.op == NEAREST else INT64, shape), Type(INT64, shape)]


@RESULTS.add(SPATIAL_INDEX)
def _index_result(_: Node) -> Type:
    return Type(INT32, (None,))


@OTHER_STEPS.add(" ".join(SEARCHES))
def _search_work(node: Node) -> Dim:
    batch, centres, count = node.outputs[0].shape
    if index_of(node):
        return batch * centres * (_PER_CENTRE + _PER_NEIGHBOUR * count)
    _, points, width = node.operand(1).shape
    return batch * centres * points * 3 * (width + 2)


@OTHER_STEPS.add(SPATIAL_INDEX)
def _index_work(node: Node) -> Dim:
    return _PER_POINT * dims.product(node.operand(0).shape[:2])
