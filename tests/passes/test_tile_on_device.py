import pytest
from one_pass import CUDA, around, ops
from support.graphs import Compiled, graph

from ortkv_passes.lower.tiles import tile_on_device
from ortkv_passes.ops.tiling.loop import TILES

KERNEL_SUM = "at = Transpose<perm=[0,2,1]>(a)  s = MatMul(q, at)  t = Tanh(s)  y = MatMul(t, a)"


def test_a_reduced_product_becomes_a_loop():
    before, after = around(tile_on_device, graph(KERNEL_SUM), CUDA)
    assert (ops(before, "query")[TILES], ops(after, "query")[TILES]) == (0, 1)


@pytest.mark.parametrize(("target", "loops"), [("cuda", 0), ("portable", 1)])
def test_what_fits_one_tile_gets_no_loop(target, loops):
    inputs = "float[1,32768,8] a, float[1,1024,8] q"
    mixed = graph(KERNEL_SUM + " m = Softmax<axis=1>(y)", inputs, "float[] m")
    assert Compiled(mixed, target=target).operators("query").count("Loop") == loops
