"""Soft-capped attention is fused on every target, and gives the original's values."""

import numpy as np
import onnx
import pytest
from attention_graphs import LOWEST, feeds_for, fixed, growing
from support.graphs import Compiled, graph

import ortkv
from ortkv import _native
from tools.graphs.oracle import assert_close, original

CAP = 0.7  # most of these scores are beyond it
KERNELS = ["onnxruntime", "functions", "portable", "cuda"]


@pytest.fixture(params=KERNELS)
def target(request, monkeypatch):
    if request.param != "functions":
        return request.param
    monkeypatch.setenv("ORTKV_NO_NATIVE", "1")
    return "onnxruntime"


def assert_fused(compiled):
    operators = compiled.operators("query")
    if compiled.manifest.target != "portable":
        assert {"Attention", "CappedAttention"} & {*operators}
        assert not {"Softmax", "Tanh"} & {*operators}
    assert [pair.cap for pair in compiled.manifest.attention] == [pytest.approx(CAP)]


@pytest.mark.parametrize("mask", ["none", "added by key", "replaced by pair"])
def test_a_fixed_cache(mask, target):
    model, roles = fixed(mask, cap=CAP, fill=LOWEST, width=12)
    compiled = Compiled(model, **roles, target=target)
    assert_fused(compiled)
    compiled.check(feeds_for(model, B=3, A=9, Q=20))


@pytest.mark.parametrize("mask", ["windowed", "alibi"])
def test_a_growing_cache(mask, target):
    model, roles = growing(mask, cap=CAP, width=12)
    compiled, feeds = Compiled(model, **roles, target=target), feeds_for(model, B=3, T=40)
    feeds.get("mask", np.zeros((3, 40)))[:, ::4] = 1
    assert_fused(compiled)
    compiled.check_steps(feeds, [4, 1, 1, 32, 2])


def test_cuda_keeps_the_cap_at_an_opset_with_no_kernel_for_it():
    model, roles = fixed("added by key", cap=CAP, pool=True)
    Compiled(model, **roles, target="cuda").check(feeds_for(model, B=2, A=9, Q=3))


@pytest.mark.parametrize(
    ("setting", "limit"),
    [(ortkv.Compression(int8=True), 0.02), (ortkv.Compression(keep=1.0), 1e-4)],
)
def test_a_compressed_cache_keeps_the_cap(setting, limit):
    model, roles = growing("causal", cap=CAP)
    session, feeds = Compiled(model, **roles).session, feeds_for(model, B=2, T=30)
    cache = session.prime()
    session.step(cache, {"x": feeds["x"][:, :28]})
    found = session.step(session.compress(cache, setting), {"x": feeds["x"][:, 28:]})["y"]
    assert_close(found, original(model).run(None, feeds)[0][:, 28:], limit)


def test_a_policy_weighs_keys_by_their_capped_scores():
    """One query has a huge score for a key, and the others a smaller one for another key."""
    body = """kt = Transpose<perm=[0,2,1]>(a)  k = Neg(kt)  v = Relu(a)  s = MatMul(q, k)
        t = Tanh(s)  p = Softmax<axis=-1>(t)  y = MatMul(p, v)"""
    session = Compiled(graph(body)).session
    anchors, queries = np.eye(8, dtype="f4")[None, :4], np.zeros((1, 3, 8), "f4")
    queries[0, 0, 0], queries[0, 1:, 1] = -50, -0.8
    setting = ortkv.Compression(keep=0.25, policy="snapkv", merge=False, fit=False)
    small = session.compress(session.prime({"a": anchors}), setting, sample={"q": queries})
    assert_close(session.query(small, {"q": queries})["y"], anchors[:, [1, 1, 1]])


def test_integer_precision_leaves_a_capped_attention_in_float32():
    if _native.library_path() is None:
        pytest.skip("needs the native library")
    model, roles = fixed(cap=CAP, width=64)
    bundle = ortkv.optimize(model, **roles, precision="int8", check=False)
    nodes = onnx.load(bundle.graph_path("query"), load_external_data=False).graph.node
    assert "CappedAttention" in [node.op_type for node in nodes]


def test_the_standard_operators_softcap_grows():
    body = """q = MatMul(x, w0)  k = MatMul(x, w1)
        y = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1, softcap=0.7>(q, k, x)"""
    model = graph(body, "float[B,T,8] x", opset=23)
    compiled = Compiled(model, grow={"x": 1})
    assert_fused(compiled)
    compiled.check_steps(feeds_for(model, B=2, T=9), [5, 1, 3])


def test_points_that_meet_through_a_capped_attention_run_in_passes():
    body = """k = MatMul(q, w0)  kt = Transpose<perm=[0,2,1]>(k)  s = MatMul(a, kt)
        t = Tanh(s)  p = Softmax<axis=-1>(t)  latent = MatMul(p, q)
        mean = ReduceMean(latent, i1)  y = Add(q, mean)"""
    compiled = Compiled(graph(body))
    assert compiled.manifest.passes
    compiled.check_lengths()
