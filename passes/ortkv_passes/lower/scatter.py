"""Keeps ONNX Runtime's CPU threads from adding to one row at once."""

from ..ir import dims, views
from ..ir.build import op
from ..ir.constants import iota
from ..ir.graph import Tensor
from ..program import Program


def scatter_by_elements(program: Program) -> Program:
    """ScatterND reduces from several threads with no lock, and loses terms where an index repeats.

    ScatterND(x, i, u, add)  ->  ScatterElements(x, GatherND(the rows' numbers, i), u, add)
    """
    return program.replacing(_by_elements)


def _by_elements(x: Tensor) -> Tensor | None:
    reduction = x.node.attrs.get("reduction", b"none")
    if x.op != "ScatterND" or reduction == b"none":
        return None
    data, indices, updates = x.node.operands
    if data.known_shape is None or not indices.known_shape:
        return None
    if not isinstance(depth := indices.shape[-1], int):
        return None
    rows, width = dims.product(data.shape[:depth]), dims.product(data.shape[depth:])
    count = dims.product(indices.shape[:-1])
    # A lookup, and not arithmetic, so that an index out of range still fails.
    numbers = op("GatherND", views.reshape(iota(x.graph, 0, rows), data.shape[:depth]), indices)
    places = views.broadcast(views.reshape(numbers, (count, 1)), (count, width))
    flat = views.reshape(data, (rows, width)), places, views.reshape(updates, (count, width))
    return views.reshape(op("ScatterElements", *flat, reduction=reduction), data.shape)
