"""The fused kernels refuse no rows and no keys, so a tile that may have none gains one."""

from dataclasses import replace

from ...ir import dims, views
from ...ir.dims import Dim
from ...ir.graph import Tensor
from ...ir.marks import window
from ...program import Program
from ..empty import is_cut_short
from .call import Call, extended
from .fixed import attend_to_all


def may_be_empty(program: Program, length: Dim) -> bool:
    """As a slice of a few anchors may be, or the old rows of a first step."""
    grows = any(spec.role == "grow" for spec in program.inputs)
    first_step = dict.fromkeys(dims.leaves(program.rows.old) if grows else (), 0)
    if program.stream and not isinstance(length, int):
        return True
    return is_cut_short(dims.substitute(length, first_step))


def attend_with_a_row(call: Call, and_a_key: bool) -> Tensor:
    """A row of zeros stands in where there is none, and its result is dropped."""
    rows, keys = call.q.shape[2], call.k.shape[2]
    call = replace(_with_masks(call, 2, rows), q=_at_least_one(call.q, 2, rows))
    if and_a_key:
        k, v = (_at_least_one(x, 2, keys) for x in (call.k, call.v))
        call = replace(_with_masks(call, 3, keys), k=k, v=v)
    return views.slice_(attend_to_all(call), window(2, 0, rows))


def _with_masks(call: Call, axis: int, length: Dim) -> Call:
    bias = call.bias and _at_least_one(call.bias, axis, length)
    shown = call.shown and _at_least_one(call.shown, axis, length, True)
    return replace(call, bias=bias, shown=shown)


def _at_least_one(x: Tensor, axis: int, length: Dim, value: float = 0) -> Tensor:
    return x if x.shape[axis] == 1 else extended(x, axis, dims.maximum(1 - length, 0), value)
