"""Computes large intermediates a tile of rows at a time."""

from ..partition.work import TILE_BYTES, tiled
from ..program import Program

_TILE_BYTES_ON_A_DEVICE = 256 << 20


def tile_intermediates(program: Program) -> Program:
    """Loop over the rows of a tensor that is far larger than what it is made from and reduced to.

    ReduceSum(Exp(MatMul(x, y)))  ->  for each tile of x: ReduceSum(Exp(MatMul(tile, y)))
    """
    return program.rewritten(lambda roots: tiled(program, roots, TILE_BYTES))


def tile_on_device(program: Program) -> Program:
    """The same, with tiles that fill a GPU."""
    return program.rewritten(lambda roots: tiled(program, roots, _TILE_BYTES_ON_A_DEVICE))
