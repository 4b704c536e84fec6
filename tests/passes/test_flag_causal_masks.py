import numpy as np
import pytest
from one_pass import DECODER, SEQUENCE, around, nodes, ops
from support.graphs import Compiled, graph

import ortkv
from ortkv_passes.lower.causal import flag_causal_masks
from ortkv_passes.ops.attention.cached import CAUSAL_ATTENTION
from tools.graphs.oracle import assert_close, random_feeds

LOWEST = np.finfo("f4").min
MASKS = {
    "one mask": "both = And(past, real)  bias = Where(both, zero, low)  s = Add(scores, bias)",
    "two that add": """
        first = Where(past, zero, low)  second = Where(real, zero, low)  bias = Add(first, second)
        s = Add(scores, bias)
    """,
    "one that replaces": "both = And(past, real)  s = Where(both, scores, low)",
}
NOT_CAUSAL = {
    "a window": """
        edge = Sub(row, s3)  near = Greater(column, edge)  both = And(past, near)
        bias = Where(both, zero, low)  s = Add(scores, bias)
    """,
    "another diagonal": "b = Less(column, row)  bias = Where(b, zero, low)  s = Add(scores, bias)",
    "a bias by distance": """
        distance = Sub(column, row)  slope = Cast<to=1>(distance)  bias = Where(past, slope, low)
        s = Add(scores, bias)
    """,
}


def attending(mask, low=LOWEST):
    body = f"""
        q = MatMul(x, w0)  k = MatMul(x, w1)  v = MatMul(x, w2)
        kt = Transpose<perm=[0,2,1]>(k)  scores = MatMul(q, kt)
        shape = Shape(x)  n = Gather(shape, s1)  column = Range(s0, n, s1)
        row = Unsqueeze(column, i1)  past = LessOrEqual(column, row)  real = Unsqueeze(kept, i1)
        {mask}  p = Softmax<axis=-1>(s)  y = MatMul(p, v)
    """
    return graph(body, "float[B,T,8] x, bool[B,T] kept, float[B,Q,8] r", zero=0.0, low=float(low))


def test_a_mask_of_rows_by_keys_becomes_two_rows():
    _, after = around(flag_causal_masks, graph(DECODER, SEQUENCE), grow={"x": 1})
    (node,) = nodes(after, "query", CAUSAL_ATTENTION)
    assert node.operand(3).shape[2] == 2
    rows = node.operand(0).shape[1]
    shapes = [n.outputs[0].shape for name in ("query", "compressed") for n in nodes(after, name)]
    assert not any(shape[-2:-1] == (rows,) and shape[-1] not in (1, 8) for shape in shapes)


@pytest.mark.parametrize("low", [LOWEST, -1e4, -np.inf])
@pytest.mark.parametrize("mask", MASKS)
def test_rows_that_see_no_key_give_what_they_did(mask, low, monkeypatch):
    model = attending(MASKS[mask], low)
    feeds = random_feeds(model, B=2, T=150, Q=1)
    feeds["kept"][0, :70], feeds["kept"][1, 0] = False, True
    for off in "01":
        monkeypatch.setenv("ORTKV_NO_NATIVE", off)
        compiled = Compiled(model, query=["r"])
        assert "CausalAttention" in compiled.operators("prime")
        compiled.check(feeds, tolerance=2e-3 if low == -1e4 else None)


@pytest.mark.parametrize("mask", NOT_CAUSAL)
def test_any_other_mask_stays_whole(mask):
    _, after = around(flag_causal_masks, attending(NOT_CAUSAL[mask]), query={"r": None})
    assert ops(after, "prime")["ortkv::CachedAttention"] == 1


def test_an_evicted_cache_gives_what_it_does_with_the_whole_mask():
    model, results = attending(MASKS["one mask"]), []
    feeds = random_feeds(model, B=2, T=200, Q=1)
    feeds["kept"][:, 0] = True
    for target in ("onnxruntime", "portable"):
        compiled = Compiled(model, grow={"x": 1, "kept": 1}, target=target)
        assert ("CausalAttention" in compiled.operators("compressed")) == (target != "portable")
        cache = compiled.session.prime({"r": feeds["r"]}, compress=ortkv.Compression(budget=40))
        for rows in (slice(0, 100), slice(100, 101), slice(101, 200)):
            step = compiled.session.step(cache, {n: feeds[n][:, rows] for n in ("x", "kept")})
        results.append(step["y"])
    assert_close(*results)
