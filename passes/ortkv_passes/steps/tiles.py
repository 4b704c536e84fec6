"""Reading a tensor's tiles.

A tensor with tiles is a Concat whose parts depend on different queries. Its parts may be such
Concats again, on other axes.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..core import views
from ..core.graph import Tensor
from ..core.lengths import ANCHORS, OLD_ROWS
from ..core.marks import Mark


def cuts(x: Tensor) -> Iterator[Mark]:
    """The boundaries between tiles, outermost first. Neighbours on one side count as one."""
    if not x.joined:
        return
    own, parts = views.concat_mark(x), x.node.operands
    inner = [
        offset
        for offset, before, after in zip(own.offsets[1:], parts, parts[1:], strict=False)
        if before.joined
        or after.joined
        or (views.side(before), before.fill is None) != (views.side(after), after.fill is None)
    ]
    yield own._replace(offsets=(0, *inner, own.stop))
    for part in parts:
        yield from (cut for cut in cuts(part) if cut.axis != own.axis)


def cut_along(x: Tensor, axis: int) -> Mark | None:
    return next((cut for cut in cuts(x) if cut.axis == axis and cut.outer == 1), None)


def holds_anchors(x: Tensor) -> bool:
    return bool(x.varies & (ANCHORS | OLD_ROWS)) and not x.on_queries


def has_anchor_tile(x: Tensor) -> bool:
    return x.joined and any(holds_anchors(p) or has_anchor_tile(p) for p in x.node.operands)
