import pytest
from one_pass import around, ops
from support.graphs import CROSS, Compiled, graph

from ortkv_passes import TARGETS
from ortkv_passes.lower import tiles
from ortkv_passes.ops.tiling.loop import TILES
from tools.graphs.oracle import random_feeds

AMONG_ANCHORS = """
    k = MatMul(a, w0)  v = MatMul(a, w1)  kt = Transpose<perm=[0,2,1]>(k)  s = MatMul(a, kt)
    {}  p = Softmax<axis=-1>(m)  o = MatMul(p, v)  pooled = ReduceMax(o, i1)  y = Add(q, pooled)
"""
MASKS = {
    "none": "m = Identity(s)",
    "by key": "b = ReduceMax(kt, i1)  m = Add(s, b)",
    "by row": "vt = Transpose<perm=[0,2,1]>(v)  b = MatMul(v, vt)  m = Add(s, b)",
}


def test_only_rows_that_no_chunk_bounds_get_a_loop():
    for body, loops in [(AMONG_ANCHORS.format(MASKS["none"]), 1), (CROSS, 0)]:
        before, after = around(tiles.tile_attention, graph(body), TARGETS["portable"])
        assert (ops(before, "prime")[TILES], ops(after, "prime")[TILES]) == (0, loops)
        assert not ops(after, "query")[TILES]


@pytest.mark.parametrize("mask", MASKS)
def test_tiles_give_the_whole(mask, monkeypatch):
    monkeypatch.setattr(tiles, "_SCORES_IN_A_TILE", 1000)
    model = graph(AMONG_ANCHORS.format(MASKS[mask]), "float[B,A,8] a, float[B,Q,8] q")
    compiled = Compiled(model, target="portable")
    assert "Softmax" not in compiled.operators("prime")
    for anchors in (1, 5, 31):
        compiled.check(random_feeds(model, A=anchors, Q=3, B=2))
