"""Gives heads a width that the fused kernels take."""

from dataclasses import replace
from functools import partial

from ...ir import views
from ...ir.build import remake
from ...ir.graph import Tensor
from ...ir.marks import window, with_length
from ...ir.topology import Topology
from ...ops.attention.cached import CACHED_ATTENTION, CachedOperands
from ...program import EntryPoint, Program
from ..storage import Storage, with_storage

WIDTH_MULTIPLE = 8


def pad_heads(program: Program) -> Program:
    """Add columns of zeros up to a multiple of 8. The cache holds them, so no call copies it.

    Attention(q, K, V) of width 12  ->  slice(Attention(q, K, V) of width 16, 0:12)
    """
    roots = [x for entry in program.graphs.values() for x in entry.outputs.values()]
    cached = {
        x: Storage(_padded, partial(_trimmed, like=x))
        for node in Topology(roots).nodes
        if node.op == CACHED_ATTENTION
        for x in node.inputs[1:3]
        if x and x in program.cache and _padded(x) is not x
    }
    before, program = program.cache, with_storage(program, cached)
    held = program.cache.keys() - before.keys()

    def padded(x: Tensor) -> Tensor:
        is_held = x.op == "slice" and x.source in held and x.node.attrs["window"].axis == 3
        return x.source if is_held else _padded(x)

    def wider(x: Tensor) -> Tensor | None:
        if x.op != CACHED_ATTENTION:
            return None
        given = CachedOperands.of(x.node)
        operands = given._asdict() | {name: padded(t) for name, t in given.by_width.items()}
        return _trimmed(remake(x.node, [*operands.values()])[0], like=x)

    def observe_padded(_: str, entry: EntryPoint) -> EntryPoint:
        names = entry.outputs.keys() & {pair.queries for pair in program.attention}
        return replace(
            entry, outputs={**entry.outputs, **{n: _padded(entry.outputs[n]) for n in names}}
        )

    return program.replacing(wider).each_graph(observe_padded)


def _padded(x: Tensor) -> Tensor:
    extra = -width % WIDTH_MULTIPLE if isinstance(width := x.shape[3], int) else 0
    return views.concat([x, views.full(x.graph, 0, x.dtype, with_length(x.shape, 3, extra))], 3)


def _trimmed(x: Tensor, like: Tensor) -> Tensor:
    return views.slice_(x, window(3, 0, like.shape[3]))
