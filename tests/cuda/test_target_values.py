"""The CUDA target's graphs, run on the CPU provider, against their originals."""

import numpy as np
import onnx
import pytest
from attention_graphs import FIXED_MASKS, GROWING_MASKS, LOWEST, feeds_for, fixed, growing
from support.graphs import CROSS, graph, in_float16

import ortkv
from tools.graphs.oracle import assert_close, original, relative_error

SIZES = [4, 1, 1, 7, 2]
HALF_KEPT = ortkv.Compression(keep=0.5)
FUSED = {"Attention", "MultiHeadAttention", "If"}


def compiled(model, roles, target="cuda", **options):
    bundle = ortkv.optimize(model, **roles, target=target, check=False, **options)
    return bundle, ortkv.Session(bundle, threads=1)


def operators(bundle, name="query"):
    model = onnx.load(bundle.graph_path(name), load_external_data=False)
    return {node.op_type for node in model.graph.node}


def check_fixed(model, roles, tolerance=None, **options):
    bundle, session = compiled(model, roles, **options)
    for anchors, rows in (9, 5), (8, 1):
        feeds = feeds_for(model, B=3, K=1, A=anchors, Q=rows)
        assert_close(session.run(None, feeds), original(model).run(None, feeds), tolerance)
    assert session.fallbacks == 0
    return bundle


def stepped(session, cache, feeds):
    steps = [slice(stop - size, stop) for size, stop in zip(SIZES, np.cumsum(SIZES), strict=True)]
    results = [session.step(cache, {n: x[:, rows] for n, x in feeds.items()}) for rows in steps]
    return np.concatenate([result["y"] for result in results], 1)


@pytest.mark.parametrize("fill", [LOWEST, -np.inf])
@pytest.mark.parametrize("mask", FIXED_MASKS)
def test_fixed_cache_also_where_a_row_sees_no_key(mask, fill):
    bundle = check_fixed(*fixed(mask, fill=fill, width=12))
    assert operators(bundle) & FUSED
    assert "Softmax" not in operators(bundle) | operators(bundle, "compressed")


@pytest.mark.parametrize("mask", FIXED_MASKS)
def test_float16_model_keeps_its_cache_in_float16(mask):
    bundle = check_fixed(*fixed(mask, half=True, key_heads=4))
    types = {entry.name: entry.dtype for entry in bundle.manifest.cache}
    assert {types[name] for a in bundle.manifest.attention for name in (a.keys, a.values)} == {
        "float16"
    }


@pytest.mark.parametrize("target", ["cuda", "onnxruntime"])
@pytest.mark.parametrize("mask", ["none", "added by key", "added by pair"])
@pytest.mark.parametrize(("anchor_batch", "key_heads"), [(1, 4), ("K", 1)])
def test_a_batch_shares_its_anchors(monkeypatch, target, mask, anchor_batch, key_heads):
    monkeypatch.setenv("ORTKV_NO_NATIVE", "1")
    model, roles = fixed(mask, anchor_batch, key_heads=key_heads, fill=LOWEST)
    sample = feeds_for(model, B=3, K=1, A=6, Q=2)
    check_fixed(model, roles, target=target, sample=sample)


@pytest.mark.parametrize("target", ["cuda", "onnxruntime"])
def test_a_batch_too_large_for_a_grid_takes_the_other_branch(monkeypatch, target):
    monkeypatch.setenv("ORTKV_NO_NATIVE", "1")
    model, roles = fixed()
    feeds = feeds_for(model, B=65536, A=2, Q=1)
    assert_close(
        compiled(model, roles, target)[1].run(None, feeds), original(model).run(None, feeds)
    )


@pytest.mark.parametrize(("mask", "falls_back"), [("replaced by key", 0), ("replaced by pair", 1)])
def test_a_hidden_key_that_is_nan_stays_hidden(mask, falls_back):
    model, roles = fixed(mask, fill=LOWEST)
    keys = next(node for node in model.graph.node if node.output[0] == "k1")
    keys.input[0] = "roots"
    model.graph.node.insert(0, onnx.helper.make_node("Sqrt", ["anchors"], ["roots"]))
    feeds = feeds_for(model, B=2, A=6, Q=3)
    feeds["anchors"] = np.abs(feeds["anchors"])
    feeds["anchors"][:, 2] = -1
    feeds["mask" if "mask" in feeds else "pairs"][..., 2] = 0
    session, expected = compiled(model, roles)[1], original(model).run(None, feeds)
    assert np.isfinite(expected[0]).all()
    assert_close(session.run(None, feeds), expected)
    assert session.fallbacks == falls_back


@pytest.mark.parametrize("mask", ["none", "added by key", "added by pair"])
def test_a_model_whose_operators_cuda_lacks_at_opset_24_keeps_its_own(mask):
    bundle = check_fixed(*fixed(mask, fill=-np.inf, pool=True))
    assert (
        onnx.load(bundle.graph_path("query"), load_external_data=False).opset_import[0].version
        == 20
    )
    assert "Softmax" not in operators(bundle)


def test_a_model_that_stays_at_the_oldest_opset():
    model = graph(CROSS + "z = Elu(y)", "float[B,A,8] a, float[B,Q,8] q", "float[] z", opset=14)
    assert "If" in operators(check_fixed(model, {"query": ["q"]}))


def test_weights_that_the_original_clears_of_nan_are_guarded():
    model, roles = fixed("added by key", fill=-np.inf, clear=True)
    check_fixed(model, roles)
    feeds, session = feeds_for(model, B=2, A=6, Q=3), compiled(model, roles)[1]
    feeds["points"][0, 0] = np.nan
    assert_close(session.run(None, feeds), original(model).run(None, feeds))
    assert session.fallbacks == 1


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("mask", GROWING_MASKS)
def test_steps_with_and_without_padding(mask, half):
    model, roles = growing(mask, half=half, width=12)
    (bundle, session), feeds = compiled(model, roles), feeds_for(model, B=3, T=sum(SIZES))
    if "mask" in feeds:  # The first takes the flash kernel, and no row is left without a key.
        feeds["mask"][0] = feeds["mask"][:, ::4] = 1
    (expected,) = original(model).run(None, feeds)
    assert_close(stepped(session, session.prime(), feeds), expected)
    assert_close(session.step(session.prime(), feeds, last=True)["y"], expected[:, -1:])
    assert bundle.manifest.replayable or bundle.manifest.guards
    assert {entry.update for entry in bundle.manifest.cache} == {"write"}
    assert "Softmax" not in operators(bundle) | operators(bundle, "compressed")


@pytest.mark.parametrize("mask", ["causal", "padded"])
@pytest.mark.parametrize("half", [False, True])
def test_a_shared_prefix(mask, half):
    model, roles = growing(mask, half=half)
    session, feeds = compiled(model, {"split": roles["grow"]})[1], feeds_for(model, B=2, T=11)
    if "mask" in feeds:
        feeds["mask"][:, 0] = 1
    assert_close(session.run(None, feeds, anchors=7), original(model).run(None, feeds))
    assert session.fallbacks == 0


@pytest.mark.parametrize("mask", ["none", "added by key", "weighed by head"])
def test_compressed_set_is_that_of_the_default_target(mask):
    model, roles = fixed(mask, width=12)
    feeds, results = feeds_for(model, B=2, A=24, Q=5), []
    feeds.get("mask", np.zeros((2, 24)))[:, ::2] = 1
    for target in ("cuda", "onnxruntime"):
        session = compiled(model, roles, target)[1]
        anchors, queries = session.partition(feeds)
        cache = session.compress(session.prime(anchors), HALF_KEPT)
        results.append(session.query(cache, queries))
    assert_close(*results)


@pytest.mark.parametrize("mask", ["causal", "windowed", "alibi"])
def test_compressed_sequence_is_that_of_the_default_target(mask):
    model, roles = growing(mask, width=12)
    feeds, results = feeds_for(model, B=2, T=sum(SIZES)), []
    feeds.get("mask", np.zeros(1))[:] = 1
    for target in ("cuda", "onnxruntime"):
        session = compiled(model, roles, target)[1]
        cache = session.prime()
        stepped(session, cache, feeds)
        results.append(stepped(session, session.compress(cache, HALF_KEPT), feeds))
    assert_close(*results)


@pytest.mark.parametrize(
    ("precision", "least", "most"), [("float16", 1e-4, 3e-3), ("bfloat16", 1e-3, 3e-2)]
)
@pytest.mark.parametrize("mask", ["windowed", "alibi"])
def test_precision_costs_its_rounding_and_no_more(precision, least, most, mask):
    model, roles = growing(mask, fill=LOWEST)
    bundle, session = compiled(model, roles, precision=precision)
    feeds = feeds_for(model, B=2, T=sum(SIZES))
    feeds.get("mask", np.zeros(1))[:] = 1
    found = stepped(session, session.prime(), feeds)
    assert least < relative_error(found, original(model).run(None, feeds)[0]) < most
    assert (found.dtype, bundle.manifest.precision) == (np.float32, precision)
    assert {entry.dtype for entry in bundle.manifest.cache} <= {precision, "bool"}


def test_precision_keeps_the_average_that_a_swamping_mask_gives():
    check_fixed(*fixed("added by key", fill=LOWEST), tolerance=3e-3, precision="float16")


def test_the_target_follows_from_a_precision_and_wrong_pairs_are_refused():
    model, roles = fixed()
    assert compiled(model, roles, None, precision="float16")[0].manifest.target == "cuda"
    with pytest.raises(ortkv.Error, match="needs the target 'cuda', not 'portable'"):
        compiled(model, roles, "portable", precision="float16")
    with pytest.raises(ortkv.Error, match=r"Unknown precision 'half'.*float16, bfloat16"):
        compiled(model, roles, precision="half")


def test_the_cpu_shows_the_overflow_that_a_gpu_would_have():
    body = "f = Tanh(q)  m = MatMul(f, w)  y = Mul(m, small)"
    model = graph(body, w=np.linspace(5e4, 6e4, 64, dtype="f4").reshape(8, 8), small=1e-3)
    feeds = {"a": np.ones((1, 1, 8), "f4"), "q": np.ones((1, 2, 8), "f4")}
    for precision, finite in ("float16", False), ("bfloat16", True):
        (result,) = compiled(model, {"query": ["q"]}, precision=precision)[1].run(None, feeds)
        assert np.isfinite(result).all() == finite


def test_bfloat16_runs_on_the_cpu_after_an_operator_that_onnx_does_not_know():
    body = "n = com.microsoft.Trilu(q)  f = Tanh(n)  y = MatMul(f, w0)"
    model, feeds = graph(body), {"a": np.ones((1, 1, 8), "f4"), "q": np.ones((1, 2, 8), "f4")}
    session = compiled(model, {"query": ["q"]}, precision="bfloat16")[1]
    assert_close(session.run(None, feeds), original(model).run(None, feeds), 3e-2)
    assert session.fallbacks == 0


@pytest.mark.parametrize("masking", ["z = Identity(s)", "z = Add(s, bias)"])
def test_one_head_whose_batch_stands_in_for_the_heads(masking):
    body = CROSS.replace("p = Softmax<axis=-1>(s)", f"{masking}  p = Softmax(z)")
    model = graph(body, "float[B,A,8] a, float[B,Q,8] q, float[B,Q,A] bias")
    bundle = check_fixed(model, {"query": ["q", "bias"]})
    assert operators(bundle) & FUSED


def test_steps_of_one_head_whose_batch_stands_in_for_the_heads():
    body = """k = MatMul(x, w0)  kt = Transpose<perm=[0,2,1]>(k)  s = MatMul(x, kt)
        shape = Shape(x)  n = Gather(shape, s1)  at = Range(s0, n, s1)  rows = Unsqueeze(at, i1)
        causal = LessOrEqual(at, rows)  real = Cast<to=9>(mask)  keys = Unsqueeze(real, i1)
        seen = And(causal, keys)  z = Where(seen, s, fill)  p = Softmax(z)
        v = MatMul(x, w1)  y = MatMul(p, v)"""
    model = in_float16(graph(body, "float[B,T,8] x, int64[B,T] mask", fill=-1e4))
    feeds = feeds_for(model, B=3, T=sum(SIZES))
    feeds["mask"][:, 0] = 1
    session = compiled(model, {"grow": {"x": 1, "mask": 1}})[1]
    assert_close(stepped(session, session.prime(), feeds), original(model).run(None, feeds)[0])
