"""Finding the tables that integer inputs index, so that valid inputs can be invented."""

from __future__ import annotations

from ..core.constants import as_list
from ..core.dims import Dim
from ..core.graph import INT32, INT64, Node, Tensor
from ..core.topology import Topology
from ..program import Program

_KEEP_INDICES = {
    "reshape",
    "transpose",
    "slice",
    "concat",
    "repeat",
    "Cast",
    "Where",
    "Add",
    "Clip",
}


def _limit(node: Node) -> tuple[Tensor, Dim] | None:
    """The indices that a node reads, and the length that they must stay below."""
    if node.op == "OneHot" and (depth := as_list(node.operand(1))):
        return node.operand(0), depth[0]
    if not node.op.startswith(("Gather", "Scatter")) or node.operand(0).known_shape is None:
        return None
    axis = node.attrs.get("axis", node.attrs.get("batch_dims", 0))
    return node.operand(1), node.operand(0).shape[axis]


def find_index_limits(program: Program) -> None:
    limits: dict[Tensor, Dim] = {}

    def lower(tensor: Tensor, limit: Dim) -> None:
        known = limits.setdefault(tensor, limit)
        if isinstance(known, int) and isinstance(limit, int):
            limits[tensor] = min(known, limit)

    for node in reversed(Topology(program.original).nodes):
        if found := _limit(node):
            lower(*found)
        elif node.op in _KEEP_INDICES and node.outputs[0] in limits:
            for tensor in node.operands:
                if tensor.dtype in (INT32, INT64):
                    lower(tensor, limits[node.outputs[0]])
    for spec in program.inputs:
        found_limits = [limits[t] for t in (spec.anchors, spec.queries) if t in limits]
        spec.index_limit = found_limits[0] if found_limits else None
