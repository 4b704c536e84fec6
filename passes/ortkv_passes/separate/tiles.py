"""Finds a tensor's tiles, and the seams between them.

A tensor with tiles is a concat whose parts are on different sides: anchors, old rows or queries.
Its parts may be such concats again, on other axes.
"""

from collections.abc import Iterator

from ..ir import views
from ..ir.graph import Tensor
from ..ir.marks import Mark
from ..ir.stage import Stage


def seams(x: Tensor) -> Iterator[Mark]:
    """The offsets between tiles, outermost first. Neighbours on one side count as one."""
    if not x.joined:
        return
    own, parts = views.concat_mark(x), x.node.operands
    inner = [
        offset
        for offset, before, after in zip(own.offsets[1:], parts, parts[1:], strict=False)
        if before.joined
        or after.joined
        or (before.side, before.fill is None) != (after.side, after.fill is None)
    ]
    yield own._replace(offsets=(0, *inner, own.stop))
    for part in parts:
        yield from (seam for seam in seams(part) if seam.axis != own.axis)


def seam_along(x: Tensor, axis: int) -> Mark | None:
    return next((seam for seam in seams(x) if seam.axis == axis and seam.outer == 1), None)


def holds_anchors(x: Tensor) -> bool:
    return not x.on_queries and (x.reads(Stage.ANCHORS) or x.reads(Stage.OLD_ROWS))


def has_anchor_tile(x: Tensor) -> bool:
    return x.joined and any(holds_anchors(p) or has_anchor_tile(p) for p in x.node.operands)
