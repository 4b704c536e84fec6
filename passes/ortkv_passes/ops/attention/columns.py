"""Computes some of a mask's columns without the others."""

from functools import cache

from ...ir import views
from ...ir.build import remake
from ...ir.dims import Dim
from ...ir.graph import Tensor
from ...ir.marks import window, with_length

_MAX_DEPTH = 32


def mask_columns(mask: Tensor, start: Dim, stop: Dim) -> Tensor:
    """A slice of the last axis, moved as far towards the mask's sources as it goes.

    slice(Less(iota(0, n), rows), a:b)  ->  Less(iota(a, b - a), rows)
    """
    width = mask.shape[-1]

    @cache
    def sliced(x: Tensor, depth: int) -> Tensor:
        if not x.known_shape or x.shape[-1] != width:  # it broadcasts
            return x
        node, last = x.node, x.rank - 1
        widths = {(operand.known_shape or (1,))[-1] for operand in node.operands}
        if depth < _MAX_DEPTH and x.value is None and width in widths and widths <= {1, width}:
            if x.op == "reshape":
                shape = with_length(x.shape, last, stop - start)
                return views.reshape(sliced(x.source, depth + 1), shape)
            if x.op in ("slice", "repeat") or (node.axes and node.axes.mutual):
                return remake(node, [sliced(operand, depth + 1) for operand in node.operands])[0]
        return views.slice_(x, window(last, start, stop))

    return sliced(mask, 0) if width != 1 else views.slice_(mask, window(mask.rank - 1, start, stop))
