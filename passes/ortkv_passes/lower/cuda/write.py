"""Has a step write its rows into the cache itself."""

from dataclasses import replace

from ...ir import dims, views
from ...ir.build import op
from ...ir.constants import integers
from ...ir.dims import Dim
from ...ir.graph import Tensor
from ...program import EntryPoint, Program
from ..compressed import HELD
from ..windows import KEPT
from .opset import FUSED_OPSET

WRITE = "TensorScatter"


def write_in_place(program: Program) -> Program:
    """output new_rows = k  ->  output new_rows = TensorScatter(cache, k, length)

    TensorScatter cannot write along the first axis, so such tensors are appended to as before.
    """
    if program.graph.opset < FUSED_OPSET:
        return program
    written = {x: slot for x, slot in program.cache.items() if slot.rows and slot.axis}
    evictable = {name for pair in program.attention for name in (pair.keys, pair.values)}

    def change(name: str, entry: EntryPoint) -> EntryPoint:
        outputs = dict(entry.outputs)
        for x, slot in written.items() if name != "prime" else ():
            is_held = name == "compressed" and slot.name in evictable
            start = dims.of(KEPT) if slot.window and name == "query" else program.rows.old
            start = dims.of(HELD) if is_held else start
            outputs[slot.rows_name] = write(x, outputs[slot.rows_name], slot.axis, start)
        return replace(entry, outputs=outputs)

    cache = {**program.cache, **{x: replace(s, in_place=True) for x, s in written.items()}}
    return replace(program.each_graph(change), cache=cache)


def write(buffer: Tensor, rows: Tensor, axis: int, start: Dim) -> Tensor:
    return op(WRITE, buffer, rows, for_each_in_batch(buffer, start), axis=axis)


def for_each_in_batch(x: Tensor, count: Dim) -> Tensor:
    return views.broadcast(integers(x.graph, [count]), x.shape[:1])
