from unittest import mock

import pytest
from one_pass import around, ops
from support.graphs import CROSS, Compiled, graph

from ortkv_passes.lower import tiles
from ortkv_passes.ops.tiling.loop import TILES
from ortkv_passes.ops.tiling.regions import Region
from tools.graphs.build import random_weights
from tools.graphs.oracle import assert_close, random_feeds

BATCHES = "float[B,A,8] a, float[B,Q,8] q"
PRODUCT = "at = Transpose<perm=[0,2,1]>(a)  s = MatMul(q, at)  t = Tanh(s)\n"
GAPS = "q4 = Unsqueeze(q, i2)  a4 = Unsqueeze(a, i1)  gap = Sub(q4, a4)\n"
WIDE = "h = MatMul(a, wide)  r = Relu(h)\n"
# For each, the graph that gets the loop.
TILED = {
    "a kernel sum": ("query", PRODUCT + "y = MatMul(t, a)"),
    "indices": ("query", PRODUCT + "v, j = TopK(s, i1)  f = Cast<to=1>(j)  y = Add(v, f)"),
    "flags": (
        "query",
        PRODUCT + "m = ReduceMax(t, m1)  f = Greater(m, high)  y = Where(f, q, m)",
    ),
    "along the queries": ("query", PRODUCT + "y = ReduceLogSumExp(t, i1)"),
    "along both": (
        "query",
        PRODUCT + "u = ReduceMin(t, i1)  v = ReduceMean(t, i2)  y = Add(u, v)  z = Neg(y)",
    ),
    "to one number": ("query", PRODUCT + "u = Abs(t)  y = ReduceMean(u)"),
    "a network on pairs": (
        "query",
        GAPS + "h = MatMul(gap, w0)  g = Add(h, b0)  r = Relu(g)  y = ReduceMax<keepdims=0>(r, i2)",
    ),
    "expanded pairs": (
        "query",
        GAPS
        + """n = Shape(gap)  qs = Expand(q4, n)  as = Expand(a4, n)  e = Concat<axis=3>(qs, as)
        l = LpNormalization(e)  r = Relu(l)  y = ReduceSum(r, i2)""",
    ),
    "folded pairs": (
        "query",
        GAPS
        + """n = Shape(gap)  rows = Concat<axis=0>(m1, i8)  flat = Reshape(gap, rows)
        h = Gemm(flat, w0, b0)  r = Tanh(h)  back = Reshape(r, n)  y = ReduceSum(back, i2)""",
    ),
    "positions": (
        "query",
        PRODUCT
        + """n = Shape<start=1, end=2>(q)  count = Squeeze(n)  j = Range(s0, count, s1)
        f = Cast<to=1>(j)  column = Unsqueeze(f, i1)  u = Mul(t, column)  y = ReduceMax(u, m1)""",
    ),
    "anchors with anchors": (
        "prime",
        """at = Transpose<perm=[0,2,1]>(a)  s = MatMul(a, at)  t = Tanh(s)  u = MatMul(t, a)
        m = ReduceMax(u, i1)  y = Add(q, m)""",
    ),
    **{
        f"pooled by {name}": (
            "prime",
            f"{WIDE} m = {name}(r, i1)  y = MatMul(q, wide)  z = Add(y, m)",
        )
        for name in ("ReduceMax", "ReduceMin", "ReduceSum", "ReduceMean")
    },
}
LEFT_WHOLE = {
    "an output": PRODUCT + "y = Neg(t)",
    "mixed along both": PRODUCT + "u = Softmax<axis=1>(t)  v = Softmax(u)  y = ReduceMax(v, i1)",
    "attention": CROSS,
    "a chunk's own": "h = MatMul(q, wide)  r = Relu(h)  m = ReduceMax(r, m1)  y = Add(m, q)",
    "random": PRODUCT + "n = RandomNormalLike(t)  u = Mul(n, t)  y = ReduceSum(u, m1)",
}


def model_of(body, inputs=BATCHES):
    weights = random_weights(wide=(8, 512)) if "wide" in body else {}
    weights |= {"high": 0.99} if "high" in body else {}
    return graph(body, inputs, "float[] z" if " z = " in body else "float[] y", **weights)


def test_a_reduced_product_becomes_a_loop():
    before, after = around(tiles.tile_intermediates, model_of(TILED["a kernel sum"][1]))
    assert (ops(before, "query")[TILES], ops(after, "query")[TILES]) == (0, 1)


@pytest.mark.parametrize("target", ["onnxruntime", "portable", "cuda"])
@pytest.mark.parametrize("name", TILED)
def test_tiles_of_any_size_give_the_whole(name, target):
    where, body = TILED[name]
    with mock.patch.multiple(tiles, TILE_BYTES=9000, _TILE_BYTES_ON_A_DEVICE=500):
        compiled = Compiled(model_of(body), target=target)
    outside = compiled.operators(where)
    assert outside.count("Loop") == 1 and not {"Tanh", "Relu", "TopK"} & set(outside)
    for anchors, queries in [(1, 1), (7, 5), (97, 31)]:
        compiled.check(random_feeds(compiled.model, A=anchors, Q=queries, B=2))


@pytest.mark.parametrize("name", ["a kernel sum", "along both", "to one number", "indices"])
def test_no_rows_give_what_the_original_does(name):
    compiled = Compiled(model_of(TILED[name][1]))
    feeds, session = random_feeds(compiled.model, A=3, Q=0, B=2), compiled.session
    found = session.query(session.prime({"a": feeds["a"]}), {"q": feeds["q"]})
    assert_close([*found.values()], compiled.original.run(None, feeds))


@pytest.mark.parametrize("name", LEFT_WHOLE)
def test_no_loop_where_it_would_save_nothing(name):
    compiled = Compiled(model_of(LEFT_WHOLE[name]))
    assert "Loop" not in compiled.operators("query") + compiled.operators("prime")


@pytest.mark.parametrize(("anchors", "loops"), [(64, 0), (65536, 1)])
def test_fixed_lengths_are_judged_by_their_size(anchors, loops):
    model = model_of(TILED["a kernel sum"][1], f"float[1,{anchors},8] a, float[1,4096,8] q")
    compiled = Compiled(model)
    assert compiled.operators("query").count("Loop") == loops
    assert compiled.manifest.chunking.bytes_per_row < 1000


def test_a_long_run_of_large_tensors_is_searched_once():
    layers = " ".join(f"h{i} = Sin(x{i})  x{i + 1} = Add(x{i}, h{i})" for i in range(300))
    body = f"x0 = MatMul(a, wide)  {layers}  y = Softmax<axis=1>(x300)"
    with mock.patch.object(Region, "add_maker", autospec=True, side_effect=Region.add_maker) as add:
        Compiled(model_of(body))
    assert add.call_count < 5 * 600
