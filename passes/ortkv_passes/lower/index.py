"""Gives each neighbour search a spatial index, which the cache holds if the points are fixed."""

from collections.abc import Sequence
from dataclasses import replace

from ..ir.build import op, remake
from ..ir.graph import Node, Tensor, Type
from ..ir.rewrite import Rewrite
from ..ir.stage import Stage, known_at
from ..ops.search.neutral import SEARCHES, SPATIAL_INDEX
from ..program import EntryPoint, Program, Slot

_CENTRES_WORTH_A_TREE = 32  # the kernel scans the points for fewer


def index_points(program: Program) -> Program:
    """Build one tree for all searches of the same points, and for all chunks.

    Nearest(centres, cache_0, k)  ->  prime: cache_1 = SpatialIndex(cache_0)
                                      query: Nearest(centres, cache_0, k, cache_1)
    """
    graph, names, cached = program.graph, program.unused_names(), dict[Tensor, Tensor]()
    cache, grows = dict(program.cache), any(slot.rows for slot in program.cache.values())

    def from_cache(points: Tensor) -> Tensor | None:
        made = points if points.value is not None else None
        made = program.cache[points].made if points in program.cache else made
        if made is None or grows:
            return None
        if made not in cached:
            index = op(SPATIAL_INDEX, made)
            kind = Type(index.dtype, index.shape)
            cached[made] = graph.input("cache", kind, known_at(Stage.ANCHORS))
            cache[cached[made]] = Slot(index, name=names.numbered("cache"))
        return cached[made]

    def with_indices(name: str, entry: EntryPoint) -> EntryPoint:
        def visit(_: Node, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
            node = outputs[0].node
            if node.op not in SEARCHES or node.outputs != tuple(outputs):
                return outputs
            count, points = node.operand(0).shape[1], node.operand(1)
            index = None if name == "prime" else from_cache(points)
            if index is None and isinstance(count, int) and count < _CENTRES_WORTH_A_TREE:
                return outputs
            return remake(node, [*node.inputs, index or op(SPATIAL_INDEX, points)])

        return entry.with_outputs(Rewrite().run([*entry.outputs.values()], visit))

    def with_cache(name: str, entry: EntryPoint) -> EntryPoint:
        slots = {x: cache[x] for x in cached.values()}
        if name != "prime":
            return replace(entry, inputs={**entry.inputs, **{s.name: x for x, s in slots.items()}})
        return replace(entry, outputs={**entry.outputs, **{s.name: s.made for s in slots.values()}})

    # Prime comes last, so that the new outputs are rewritten with its own.
    program = program.each_graph(lambda n, e: e if n == "prime" else with_indices(n, e))
    program = program.each_graph(with_cache)
    program = program.each_graph(lambda n, e: with_indices(n, e) if n == "prime" else e)
    return replace(program, cache=cache)
