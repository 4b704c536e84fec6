"""Computes large intermediates a tile of rows at a time."""

from ..ir import dims
from ..ir.graph import Tensor
from ..ir.marks import Mark
from ..ir.topology import Topology
from ..ir.weights import byte_count
from ..ops.attention.cached import CACHED_ATTENTION, CachedOperands
from ..ops.tiling.loop import as_tiles
from ..ops.tiling.regions import Member, Region
from ..partition.work import TILE_BYTES, sizes_to_judge_by, tiled
from ..program import Program

_TILE_BYTES_ON_A_DEVICE = 256 << 20
_SCORES_IN_A_TILE = 64 << 20  # bytes. Each tile reads all the keys, which few rows would not repay


def tile_intermediates(program: Program) -> Program:
    """Loop over the rows of a tensor that is far larger than what it is made from and reduced to.

    ReduceSum(Exp(MatMul(x, y)))  ->  for each tile of x: ReduceSum(Exp(MatMul(tile, y)))
    """
    return program.rewritten(lambda roots: tiled(program, roots, TILE_BYTES))


def tile_on_device(program: Program) -> Program:
    """The same, with tiles that fill a GPU."""
    return program.rewritten(lambda roots: tiled(program, roots, _TILE_BYTES_ON_A_DEVICE))


def tile_attention(program: Program) -> Program:
    """Attention in standard operators holds all its scores. Loop over rows that no chunk bounds.

    CachedAttention(q, K, V)  ->  for each tile of q: CachedAttention(tile, K, V)
    """
    sizes = sizes_to_judge_by(program)

    def in_tiles(x: Tensor) -> Tensor | None:
        if x.op != CACHED_ATTENTION or sizes is None:
            return None
        given, rows = CachedOperands.of(x.node), x.shape[1]
        keys = given.keys.shape[2] + (given.new_keys.shape[2] if given.new_keys else 0)
        scores = byte_count(x.dtype, 1) * dims.product(x.shape[:3]) * keys
        if sizes.chunked.intersection(dims.leaves(scores)) or rows == 1:
            return None
        if not sizes.is_large(scores, _SCORES_IN_A_TILE):
            return None
        marks: list[Mark | None] = [mark := Mark(1, 1, (1, rows)), *[None] * len(x.node.inputs[1:])]
        for index in map(CachedOperands._fields.index, ("bias", "shown")):
            if (mask := given[index]) and mask.shape[2] != 1:
                if mask.shape[2] != rows:
                    return None
                marks[index] = mark.on(2)
        region = Region(Topology([x]), rows, {x.node: Member(marks, [mark])})
        return as_tiles(region, x, scores, _SCORES_IN_A_TILE)[x]

    return program.replacing(in_tiles)
