"""Builds a region again on one tile of its rows.

The loop's body stays in the one graph, where later passes see it: it is whatever depends on a
`Tile`, up to the `Tiles` that collects the results. `lower/loops.py` writes it as a Loop.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import numpy as np

from ...ir import dims, views
from ...ir.build import cast, op, reduce, remake
from ...ir.constants import as_list, integers
from ...ir.dims import Atom, Dim
from ...ir.flow import own_axis, restricted
from ...ir.graph import FLOAT, INT64, Graph, Measure, Node, Tensor, Type
from ...ir.marks import Mark, window
from ...ir.registry import RESULTS
from ...ir.rewrite import Rewrite
from ...ir.stage import Causes
from ...ir.topology import Topology
from ...ir.weights import byte_count
from ...rules.cost import Costs
from ...rules.reductions import reduced_axes
from .regions import JOINED_BY, Finder, Member, Region

TILE = "ortkv::Tile"  # () -> its first row, and its number of rows
# (rows, rows in a tile, tiles, the tiles' results..., the first value of each one that is joined)
TILES = "ortkv::Tiles"
STACKED = ""  # in the attribute `joins`, where others name an operator
_LARGE = 64 << 20
_LONG, _ROWS_IN_A_CHUNK = 1 << 17, 1024  # lengths to judge a symbolic size by
_NEUTRAL = {"Add": 0, "Max": -np.inf, "Min": np.inf}


class Sizes:
    """Judges symbolic sizes: a batch is one, a chunk a thousand rows, and the rest is long."""

    def __init__(self, batches: Iterable[Atom], chunked: Iterable[Atom]) -> None:
        ones: dict[Atom, Dim] = dict.fromkeys(batches, 1)
        self.chunked = frozenset(chunked)
        self.whole = Costs(ones, _LONG)
        in_a_chunk = Costs(ones | dict.fromkeys(self.chunked, _ROWS_IN_A_CHUNK), _LONG)
        self._in_a_chunk = cache(in_a_chunk.value)

    def is_large(self, size: Dim, tile_bytes: int) -> bool:
        fits_one_tile = isinstance(size, int) and size <= tile_bytes
        return self._in_a_chunk(size) >= _LARGE and not fits_one_tile


def _bytes(x: Tensor) -> Dim:
    known = x.dtype and x.known_shape is not None
    return dims.product(x.shape) * byte_count(x.dtype, 1) if known else 0


def in_tiles(roots: Sequence[Tensor], sizes: Sizes, tile_bytes: int) -> list[Tensor]:
    """The same tensors, with a loop around each large one behind them that allows it."""
    roots, hopeless = list(roots), set[Tensor]()
    while True:
        topology = Topology(roots)
        looped, finder = in_loops(topology.nodes), Finder(topology, sizes.whole, hopeless)
        free = (x for node in topology.nodes if node not in looped for x in node.outputs)
        large = (x for x in free if sizes.is_large(_bytes(x), tile_bytes))
        for x in sorted(large, key=finder.size, reverse=True):
            region = None if x in hopeless else finder.around(x)
            if region and looped.isdisjoint(region.members):
                break
        else:
            return roots
        rewrite = Rewrite(as_tiles(region, x, _bytes(x), tile_bytes))
        roots = rewrite.run(roots)
        hopeless = {rewrite[x] for x in hopeless}


def in_loops(nodes: Iterable[Node]) -> set[Node]:
    """Those of these sorted nodes that are in a loop's body."""
    found: set[Node] = set()
    for node in nodes:
        reads_one = found and any(x.node in found for x in (*node.operands, *node.needs))
        if node.op == TILE or (reads_one and node.op != TILES):
            found.add(node)
    return found


def _tile(graph: Graph, causes: Causes) -> tuple[Dim, Dim]:
    atoms = [Atom(f"{word}#{graph.node_count}", "measured") for word in ("start", "tile")]
    ends = graph.add(Node(graph, TILE, (), {"loop": atoms[1]}, 2), [Type(INT64, ())] * 2, causes)
    start, size = (graph.declare(atoms[x.index], Measure(x, None), causes) for x in ends)
    return start, size


def as_tiles(region: Region, about: Tensor, largest: Dim, tile_bytes: int) -> dict[Tensor, Tensor]:
    """What takes the place of each tensor that leaves the region.

    `largest` is the most bytes in one of its tensors, and the loop is named after `about`.
    """
    graph, rows = about.graph, region.rows
    graph.origin = about.node.origin
    start, size = _tile(graph, about.causes)
    row_bytes = dims.exact(largest, rows)
    fitting = dims.floor_divide(tile_bytes, dims.maximum(row_bytes, 1))
    each = dims.minimum(dims.maximum(fitting, 1), rows)
    trips = dims.maximum(dims.floor_divide(rows + each - 1, dims.maximum(each, 1)), 1)

    tiles: dict[Tensor, Tensor] = {}
    for node in sorted(region.members, key=lambda node: node.id):
        graph.origin, member = node.origin, region.members[node]
        inputs = [
            (x and mark and (tiles.get(x) or _rows_of(x, mark, start, size))) or x
            for x, mark in zip(node.inputs, member.operands, strict=True)
        ]
        tiles.update(zip(node.outputs, _on_tile(node, member, inputs, size), strict=True))

    graph.origin = about.node.origin
    leaving = dict(region.leaving())
    joins = tuple(STACKED if mark else JOINED_BY[x.op] for x, mark in leaving.items())
    results = [_padded(tiles[x], m, size, each) if m else tiles[x] for x, m in leaving.items()]
    firsts = [
        views.full(graph, _NEUTRAL[join], x.dtype, x.shape)
        for x, join in zip(leaving, joins, strict=True)
        if join
    ]
    counts = [integers(graph, n) for n in (rows, each, trips)]
    attrs = {"joins": joins, "loop": dims.as_atom(size)}
    collected = remake(Node(graph, TILES, (), attrs, len(joins)), [*counts, *results, *firsts])
    return {
        x: _joined(x, mark, y, rows)
        for (x, mark), y in zip(leaving.items(), collected, strict=True)
    }


def _rows_of(x: Tensor, mark: Mark, start: Dim, size: Dim) -> Tensor:
    return views.slice_(x, mark.between(mark.start * start, mark.start * (start + size)))


def _on_tile(
    node: Node, member: Member, inputs: Sequence[Tensor | None], size: Dim
) -> Sequence[Tensor]:
    if member.results is None:
        name = "ReduceSum" if node.op == "ReduceMean" else node.op
        axes, keepdims = [*(reduced_axes(node) or ())], node.attrs.get("keepdims", 1)
        return [reduce(name, inputs[0] or node.operand(0), axes, keepdims)]
    mark = member.results[0]
    if node.op == "repeat" and member.operands == [None]:
        return [views.repeat(node.operand(0), own_axis(node), 1, mark.outer * mark.start * size)]
    return restricted(node, inputs, mark.between(0, mark.start * size))


def _padded(x: Tensor, mark: Mark, size: Dim, each: Dim) -> Tensor:
    """As `[before, rows, after]`. A Loop stacks one shape only, and the last tile may be short."""
    before = dims.product(x.shape[: mark.axis]) * mark.outer
    after = dims.product(x.shape[mark.axis + 1 :]) * mark.start
    zeros = cast(views.full(x.graph, 0, FLOAT, (before, each - size, after)), x.dtype)
    return views.concat([views.reshape(x, (before, size, after)), zeros], 1)


def _joined(x: Tensor, mark: Mark | None, collected: Tensor, rows: Dim) -> Tensor:
    if mark is not None:
        trips, before, each, after = collected.shape
        padded = views.reshape(
            views.transpose(collected, (1, 0, 2, 3)), (before, trips * each, after)
        )
        return views.reshape(views.slice_(padded, window(1, 0, rows)), x.shape)
    if x.op != "ReduceMean":
        return collected
    count = dims.product(x.source.shape[axis] for axis in reduced_axes(x.node) or ())
    return op("Div", collected, cast(integers(x.graph, dims.maximum(count, 1)), x.dtype))


def count_of(node: Node, index: int) -> Dim:
    """For a `Tiles`: its rows, those in a tile, or its tiles."""
    return (as_list(node.operand(index)) or [0])[0]


def tile_sizes(nodes: Iterable[Node]) -> Mapping[Atom, Dim]:
    """For each loop among these, the symbol for a tile's rows and the number of all the rows."""
    return {node.attrs["loop"]: count_of(node, 0) for node in nodes if node.op == TILES}


@RESULTS.add(TILES)
def _results(node: Node) -> list[Type]:
    results = zip(node.operands[3:], node.attrs["joins"], strict=False)
    return [Type(x.dtype, x.shape if j else (count_of(node, 2), *x.shape)) for x, j in results]
