"""Compression of fixed caches whose tokens are a set."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from attention_models import SCALE, attend, bundle, field_model, held, normal, project, rows_of

import ortkv
from ortkv import Compression, TwinKV
from ortkv._apps.demo import flow
from ortkv._runtime.ort import engine
from ortkv._runtime.ort.accelerator import Accelerator
from ortkv.policies import Policy
from tools.graphs.build import parse

POLICIES = ["uniform", "farthest", "streaming", "knorm", "keydiff", "snapkv"]
ANCHORS, POINTS = normal(2, 40, 8), {"points": normal(2, 9, 8)}


@pytest.fixture(scope="module")
def session():
    return ortkv.Session(bundle("field"), threads=1)


@pytest.fixture(scope="module")
def masked():
    return ortkv.Session(bundle("masked field"), threads=1)


def kept_rows(session, setting, anchors=ANCHORS, **feeds):
    cache = session.prime({"anchors": anchors, **feeds}, setting, sample=POINTS)
    return rows_of(held(session, cache, "keys"), project(np.nan_to_num(anchors, nan=1e3), "k"))


def top(scores, count):
    return np.sort(np.argsort(-scores, kind="stable")[..., :count])


@pytest.mark.parametrize("repair", [None, TwinKV(0.7)])
@pytest.mark.parametrize("policy", POLICIES)
def test_eviction_attends_to_exactly_the_kept_keys(session, policy, repair):
    setting = Compression(0.25, policy, repair, merge=False)
    cache = session.prime({"anchors": ANCHORS}, setting, sample=POINTS)
    keys, values = project(ANCHORS, "k"), project(ANCHORS, "v")
    rows = rows_of(held(session, cache, "keys"), keys)
    assert rows.shape == (2, 2, 10) and (np.diff(rows) > 0).all()
    kept = [np.take_along_axis(x, rows[..., None], 2) for x in (keys, values)]
    expected = attend(project(POINTS["points"], "q"), *kept)
    np.testing.assert_allclose(session.query(cache, POINTS)["y"], expected, atol=1e-5)


def test_policies_match_their_definitions_for_each_key_head(session):
    keys = project(ANCHORS, "k")
    unit = keys / np.linalg.norm(keys, axis=-1, keepdims=True)
    queries = project(POINTS["points"], "q").reshape(2, 2, -1, 6)
    shares = np.exp(queries @ keys.transpose(0, 1, 3, 2) * SCALE)
    scores = {
        "knorm": -np.linalg.norm(keys, axis=-1),
        "keydiff": -(unit * unit.mean(2, keepdims=True)).sum(-1),
        "snapkv": (shares / shares.sum(-1, keepdims=True)).mean(2),
    }
    for policy, score in scores.items():
        rows = kept_rows(session, Compression(0.25, policy, merge=False))
        np.testing.assert_array_equal(rows, top(score, 10))
        assert (rows[:, 0] != rows[:, 1]).any()
    streaming = kept_rows(session, Compression(0.25, "streaming", merge=False))
    assert (streaming == [0, 1, 2, 3, 34, 35, 36, 37, 38, 39]).all()
    assert np.diff(kept_rows(session, Compression(0.25, "uniform", merge=False))).max() <= 8


@pytest.mark.parametrize("copies", [5, 300])  # One cell, and several.
def test_farthest_points_find_every_cluster(session, copies):
    cluster = np.random.default_rng(0).permutation(np.repeat(np.arange(8), copies))
    anchors = 3 * normal(2, 8, 8)[:, cluster] + 1e-2 * normal(2, 8 * copies, 8)
    count = 8 if copies == 5 else 24
    rows = kept_rows(session, Compression(budget=count, merge=False), anchors)
    assert all(len(set(cluster[head])) == 8 for head in rows.reshape(-1, count))


@pytest.mark.parametrize("keep_twins", [False, True])
def test_repair_is_the_primitive_with_no_order(session, keep_twins):
    chosen = kept_rows(session, Compression(0.5, "knorm", merge=False))
    setting = Compression(0.5, "knorm", TwinKV(0.6, keep_twins=keep_twins), merge=False)
    expected = ortkv.twinkv_repair(
        project(ANCHORS, "k").astype(np.float32), chosen, threshold=0.6, window=0, sink=0,
        recent=0, keep_twins=keep_twins,
    )  # fmt: skip
    receipts = session.prime({"anchors": ANCHORS}, setting).compression["receipts"]
    assert receipts == {
        "swaps": sum(len(head) for heads in expected.swaps for head in heads),
        "orphans": np.sum(expected.orphan_count),
        "donors": np.sum(expected.donor_count),
    }
    assert receipts["swaps"] > 0
    keys = held(session, session.prime({"anchors": ANCHORS}), "keys")
    again = ortkv.twinkv_repair(
        keys, chosen, threshold=0.6, window=0, sink=0, recent=0, keep_twins=keep_twins
    )
    np.testing.assert_array_equal(kept_rows(session, setting), again.retained)


@pytest.mark.parametrize("rounds", [1, None])
def test_merging_duplicates_loses_nothing_but_evicting_them_does(session, rounds):
    anchors = normal(2, 10, 8)[:, np.repeat(np.arange(10), [1, 9, 2, 8, 3, 7, 4, 4, 1, 1])]
    full = session.prime({"anchors": anchors})
    expected = session.query(full, POINTS)["y"]
    merged = session.compress(full, Compression(0.25, rounds=rounds))
    np.testing.assert_allclose(session.query(merged, POINTS)["y"], expected, atol=1e-5)
    evicted = session.compress(full, Compression(0.25, merge=False))
    assert np.abs(session.query(evicted, POINTS)["y"] - expected).max() > 0.1
    assert full.compression is None and merged.compression["lossy"]


def test_merging_keeps_the_mass_and_the_means_also_the_second_time(session):
    anchors = normal(2, 700, 8)
    cache = session.prime({"anchors": anchors})
    for count in (210, 63):
        cache = session.compress(cache, Compression(0.3, "uniform"))
        weights = np.exp(held(session, cache, "log_counts"))[..., None]
        assert weights.shape[2] == count
        np.testing.assert_allclose(weights.sum(2), 700, rtol=1e-5)
        for role, name in (("keys", "k"), ("values", "v")):
            total = (weights * held(session, cache, role)).sum(2)
            np.testing.assert_allclose(total, project(anchors, name).sum(2), atol=1e-3)


def test_an_empty_group_is_masked(session):
    anchors = normal(2, 3, 8)[:, np.arange(40) % 3]
    cache = session.prime({"anchors": anchors}, Compression(0.5))
    assert (held(session, cache, "log_counts") < -1e20).any()
    expected = session.query(session.prime({"anchors": anchors}), POINTS)["y"]
    np.testing.assert_allclose(session.query(cache, POINTS)["y"], expected, atol=1e-5)


@pytest.mark.parametrize("policy", POLICIES)
def test_padding_is_never_scored_kept_or_a_twin(masked, session, policy):
    real = np.arange(40) % 4 != 1
    bias = np.broadcast_to(np.where(real, 0, -1e4), (2, 40))
    anchors = np.where(real[:, None], ANCHORS, np.roll(ANCHORS, 1, 1))  # Perfect twins.
    anchors[:, 1], anchors[:, 5] = 0, np.nan
    for repair in (None, TwinKV(0.7)):
        setting = Compression(budget=10, policy=policy, repair=repair, merge=False)
        cache = masked.prime({"anchors": anchors, "bias": bias}, setting, sample=POINTS)
        unpadded = kept_rows(session, setting, ANCHORS[:, real])
        rows = held(masked, cache, "positions")
        assert real[rows].all()
        if policy != "farthest":  # Its first key depends on the order of the cells.
            np.testing.assert_array_equal(rows, np.flatnonzero(real)[unpadded])


@pytest.mark.parametrize("merge", [False, True])
def test_padding_that_fills_the_budget_stays_hidden(masked, merge):
    bias = np.where(np.arange(40) < [[6], [10]], 0, -np.inf)
    full = masked.prime({"anchors": ANCHORS, "bias": bias})
    small = masked.compress(full, Compression(0.25, repair=TwinKV(), merge=merge))
    expected = masked.query(full, POINTS)["y"]
    np.testing.assert_allclose(masked.query(small, POINTS)["y"], expected, atol=1e-5)


def test_merging_weighs_keys_by_their_bias(masked):
    feeds = {"anchors": normal(2, 10, 8)[:, np.arange(40) % 10], "bias": 2 * normal(2, 40)}
    expected = masked.query(masked.prime(feeds), POINTS)["y"]
    merged = masked.prime(feeds, Compression(0.25))
    np.testing.assert_allclose(masked.query(merged, POINTS)["y"], expected, atol=1e-5)


@pytest.mark.parametrize("policy", POLICIES)
def test_at_least_one_key_stays(session, policy):
    setting = Compression(1e-3, policy, TwinKV(recent=0))
    for count in (1, 2, 3):
        cache = session.prime({"anchors": ANCHORS[:, :count]}, setting, sample=POINTS)
        assert held(session, cache, "keys").shape[2] == 1
        mean = np.repeat(project(ANCHORS[:, :count], "v").mean(2), 2, 1)[:, None]
        np.testing.assert_allclose(session.query(cache, POINTS)["y"] - mean, 0, atol=1e-5)


def test_float16_keys_are_scored_in_float32():
    model = field_model()
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            half = onnx.numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(onnx.numpy_helper.from_array(half, tensor.name))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    session = ortkv.Session(ortkv.optimize(model, query=["points"], check=False), threads=1)
    full = session.prime({"anchors": 1000 * ANCHORS})  # The keys' squares overflow float16.
    keys = held(session, full, "keys")
    small = session.compress(full, Compression(0.25, "knorm", merge=False))
    expected = top(-np.linalg.norm(keys.astype(np.float64), axis=-1), 10)
    np.testing.assert_array_equal(rows_of(held(session, small, "keys"), keys), expected)


def test_a_fixed_anchor_length_shrinks_too_and_survives_a_file(tmp_path):
    session = ortkv.Session(bundle("fixed field"), threads=1)
    full = session.prime({"anchors": ANCHORS})
    small = session.compress(full, Compression(0.25))
    assert small.nbytes == full.nbytes // 4 + held(session, small, "log_counts").nbytes
    small.save(tmp_path / "small")
    loaded = session.load_cache(tmp_path / "small")
    assert str(loaded.compression) == str(small.compression)
    expected = session.query(small, POINTS)["y"]
    np.testing.assert_allclose(session.query(loaded, POINTS, chunk=4)["y"], expected, atol=1e-6)


def test_the_cache_stays_in_device_memory(session, monkeypatch):
    setting = Compression(0.25, repair=TwinKV())
    expected = session.query(session.prime({"anchors": ANCHORS}, setting, sample=POINTS), POINTS)
    monkeypatch.setattr(
        engine.Engine,
        "_choose_device",
        lambda self: Accelerator(self.opener, "cpu", 0),
    )
    placed = ortkv.Session(bundle("field"), threads=1)
    monkeypatch.setattr(ort.OrtValue, "numpy", lambda _: pytest.fail("copied to the host"))
    cache = placed.prime({"anchors": ANCHORS}, setting, sample=POINTS)
    assert all(isinstance(x, ort.OrtValue) for x in cache.state.tensors().values())
    np.testing.assert_array_equal(placed.query(cache, POINTS)["y"], expected["y"])


@dataclass
class LongestValues(Policy):
    sign: float = 1.0

    def scores(self, op, tokens):
        return op.ReduceL2(tokens.values, [3], keepdims=0) * self.sign


def test_a_users_policy(session):
    policy, norms = LongestValues(), np.linalg.norm(project(ANCHORS, "v"), axis=-1)
    for policy.sign in (1.0, -1.0):
        rows = kept_rows(session, Compression(0.25, policy, merge=False))
        np.testing.assert_array_equal(rows, top(policy.sign * norms, 10))
    with pytest.raises(ortkv.Error, match="as NaN"):
        kept_rows(session, Compression(0.25, LongestValues(float("nan"))))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: Compression(), "how much stays"),
        (lambda _: Compression(policy="knorm", float16=True), "how much stays"),
        (lambda _: Compression(25), "`keep` is a fraction"),
        (lambda _: Compression(float("nan")), "`keep` is a fraction"),
        (lambda _: Compression(budget=0), "`budget` must be"),
        (lambda _: Compression(0.5, "knrom"), "Did you mean 'knorm'"),
        (lambda _: Compression(0.5, repair=0.85), "`repair` takes"),
        (lambda _: TwinKV(threshold=1.5), "cosine"),
        (lambda _: TwinKV(recent=-1), "`recent` must be"),
        (lambda s: s.prime({"anchors": ANCHORS}, 0.25), "Expected ortkv.Compression"),
        (lambda s: s.prime({"anchors": ANCHORS}, "stored"), "stores no compression"),
        (lambda s: s.prime({"anchors": ANCHORS}, sample=POINTS), "Pass `compress`"),
        (lambda s: s.prime({"anchors": ANCHORS}, Compression(0.5, "snapkv")), "as `sample`"),
        (lambda s: s.prime({"anchors": ANCHORS * np.nan}, Compression(0.5)), "NaN or infinite"),
        (lambda s: s.prime({"anchors": 0 * ANCHORS}, Compression(0.5, repair=True)), "direction"),
    ],
)
def test_refusals(session, call, message):
    with pytest.raises(ortkv.Error, match=message):
        call(session)


def test_a_cache_with_no_attention_is_refused():
    model = parse("g (float[4] a, float[Q, 4] x) => (float[Q, 4] y) { e = Exp(a) y = Mul(x, e) }")
    session = ortkv.Session(ortkv.optimize(model, query=["x"], check=False))
    with pytest.raises(ortkv.Error, match="nothing to compress"):
        session.prime({"a": np.ones(4)}, Compression(0.5))


def test_a_quarter_of_the_flow_models_cache_beats_a_quarter_of_its_anchors():
    session = ortkv.Session(ortkv.optimize(flow.MODEL, query=flow.QUERIES, check=False), threads=1)
    anchors, queries = session.partition(flow.sample_feeds(flow.Body(), queries=256))
    full = session.prime(anchors)
    small = session.compress(full, Compression(keep=0.25))
    assert 0.245 < small.nbytes / full.nbytes < 0.26
    fewer = session.prime({n: x[:, :256] if "anchors" in n else x for n, x in anchors.items()})
    expected, merged, baseline = (session.query(c, queries) for c in (full, small, fewer))
    for name, value in expected.items():
        error = flow.relative_l2(merged[name], value)
        assert error < min(0.02, flow.relative_l2(baseline[name], value) / 2)
    # With longer attentions to take the loss, the 64 supernodes stay whole.
    cache = session.prime(
        anchors | {"supernodes": anchors["supernodes"][:, :64]}, Compression(0.25)
    )
    lengths = sorted(cache.tensors()[pair.keys].shape[2] for pair in session.manifest.attention)
    assert lengths == [64] + [248] * 6
