"""Finding the tables that integer inputs index, so that valid inputs can be invented."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..ir.constants import as_list
from ..ir.dims import Dim
from ..ir.graph import INT32, INT64, VIEWS, Node, Tensor
from ..ir.topology import Topology
from ..program import Input

_KEEP_INDICES = (*VIEWS, "Cast", "Where", "Add", "Clip")
_INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")


def _limit(node: Node) -> tuple[Tensor, Dim] | None:
    """The indices that a node reads, and the length that they must stay below."""
    if node.op == "OneHot" and (depth := as_list(node.operand(1))):
        return node.operand(0), depth[0]
    if node.op not in _INDEXING or node.operand(0).known_shape is None:
        return None
    axis = node.attrs.get("axis", node.attrs.get("batch_dims", 0))
    return node.operand(1), node.operand(0).shape[axis]


def with_index_limits(inputs: Sequence[Input], outputs: Iterable[Tensor]) -> list[Input]:
    limits: dict[Tensor, Dim] = {}

    def lower(tensor: Tensor, limit: Dim) -> None:
        known = limits.setdefault(tensor, limit)
        if isinstance(known, int) and isinstance(limit, int):
            limits[tensor] = min(known, limit)

    for node in reversed(Topology(outputs).nodes):
        if found := _limit(node):
            lower(*found)
        elif node.op in _KEEP_INDICES and node.outputs[0] in limits:
            for tensor in node.operands:
                if tensor.dtype in (INT32, INT64):
                    lower(tensor, limits[node.outputs[0]])
    found_limits = ([limits[x] for x in spec.tensors if x in limits] for spec in inputs)
    return [
        replace(spec, index_limit=next(iter(found), None))
        for spec, found in zip(inputs, found_limits, strict=True)
    ]
