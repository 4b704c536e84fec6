"""An int8 cache rounds each key and value to its own scale, and changes nothing else."""

import numpy as np
import onnx
import pytest
from attention_models import SLOPES, attend, bundle, field_model, held, normal, project, rotate

import ortkv
from ortkv import Compression

BYTES = Compression(int8=True)
ANCHORS, POINTS = normal(2, 40, 8), {"points": normal(2, 90, 8)}
X = normal(2, 100, 8)
KERNELS = [("onnxruntime", "0"), ("onnxruntime", "1"), ("portable", "0")]


@pytest.fixture(params=KERNELS, ids=["native", "functions", "portable"])
def target(request, monkeypatch):
    monkeypatch.setenv("ORTKV_NO_NATIVE", request.param[1])
    return request.param[0]


def rows(start, stop, x=X):
    return {"x": x[:, start:stop], "mask": np.ones((2, stop - start), np.int64)}


def decoded(session, cache):
    """As docs/bundle.md says."""
    stored = [np.float64(held(session, cache, role)) for role in ("keys", "values")]
    return [x[..., :-2] * x[..., -2:-1] * 2 ** x[..., -1:] for x in stored]


def assert_rounded(found, exact):
    assert (abs(found - exact) <= abs(exact).max(-1, keepdims=True) / 245).all()


def test_a_fixed_cache_is_rounded_and_survives_a_file(tmp_path, target):
    session = ortkv.Session(bundle("masked field", target), threads=1)
    full = session.prime({"anchors": ANCHORS, "bias": np.zeros((2, 40))})
    session.compress(full, BYTES).save(tmp_path / "small")
    small = session.load_cache(tmp_path / "small")
    for role, rounded in zip(("keys", "values"), decoded(session, small), strict=True):
        exact = held(session, full, role)
        assert held(session, small, role).nbytes == exact.size + 2 * exact[..., 0].size
        assert_rounded(rounded, exact)
    for count in (3, 90):  # The kernel widens the cache first for many rows.
        points = POINTS["points"][:, :count]
        expected = attend(project(points, "q"), *decoded(session, small))
        found = session.query(small, {"points": points})["y"]
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_growing_cache_rounds_each_step_as_it_joins(target):
    session = ortkv.Session(bundle("decoder", target), threads=1)
    cache = session.prime({}, BYTES)
    session.step(cache, rows(0, 30))
    q, k, v = rotate(project(X, "q")), rotate(project(X, "k")), project(X, "v")
    for old, stop in ((30, 31), (31, 100)):
        keys, values = (
            np.concatenate([before, x[:, :, old:stop]], 2)
            for before, x in zip(decoded(session, cache), (k, v), strict=True)
        )
        distance = np.arange(old, stop)[:, None] - np.arange(stop)
        bias = np.where(distance < 0, -1e30, -SLOPES * distance)
        expected = attend(q[:, :, old:stop], keys, values, bias)
        np.testing.assert_allclose(session.step(cache, rows(old, stop))["y"], expected, atol=2e-5)
    for rounded, exact in zip(decoded(session, cache), (k, v), strict=True):
        assert_rounded(rounded, exact)


@pytest.mark.parametrize("scale", [0, 1e-25, 1e15])
def test_rows_of_any_size_keep_their_digits(target, scale):
    session, x = ortkv.Session(bundle("decoder", target), threads=1), X * np.float32(scale)
    session.step(cache := session.prime({}, BYTES), rows(0, 9, x))
    assert_rounded(decoded(session, cache)[1], project(x[:, :9], "v"))


def test_a_row_that_is_not_finite_stays_so(target):
    session, x = ortkv.Session(bundle("decoder", target), threads=1), X.copy()
    x[0, 2, 0] = np.nan
    session.step(cache := session.prime({}, BYTES), rows(0, 5, x))
    y = session.step(cache, rows(5, 6, x))["y"]
    assert np.isnan(y[0]).all() and np.isfinite(y[1]).all()


def test_evicting_again_and_again_does_not_wear_the_rows_down():
    session = ortkv.Session(bundle("decoder"), threads=1)
    cache = session.prime({}, Compression(budget=8, policy="streaming", int8=True))
    for start in range(0, 100, 2):
        session.step(cache, rows(start, start + 2))
    positions = held(session, cache, "positions")[..., None]
    exact = np.take_along_axis(project(X, "v"), positions, 2)
    assert positions.min() == 0
    assert (abs(decoded(session, cache)[1] - exact) <= abs(exact).max(-1)[..., None] / 80).all()


def test_it_composes_with_fitting_float16_and_integer_attention():
    made = ortkv.optimize(field_model(), query=["points"], precision="int16", check=False)
    session = ortkv.Session(made, threads=1)
    full = session.prime({"anchors": ANCHORS})
    half = session.compress(full, Compression(float16=True))
    small = session.compress(half, BYTES)
    expected = attend(project(POINTS["points"], "q"), *decoded(session, small))
    np.testing.assert_allclose(session.query(small, POINTS)["y"], expected, atol=5e-3)
    fitted = session.compress(small, Compression(0.5), sample=POINTS)
    keys = held(session, fitted, "keys")
    assert (keys.dtype, keys.shape[2], fitted.compression["int8"]) == (np.int8, 20, True)


@pytest.mark.parametrize("graph", ["float16", "int8"])
def test_attention_reads_a_narrow_cache_with_no_wide_copy(graph):
    made = bundle("decoder")
    nodes = onnx.load(made.graph_path(graph), load_external_data=False).graph.node
    readers = {node.op_type for node in nodes if made.manifest.attention[0].keys in node.input}
    assert readers - {"Shape"} == {"CachedAttention"}


def test_refusals():
    with pytest.raises(ortkv.Error, match="Choose one"):
        Compression(float16=True, int8=True)
    made = ortkv.optimize(field_model(), query=["points"], target="cuda", check=False)
    with pytest.raises(ortkv.Error, match="read no int8"):
        ortkv.Session(made, threads=1).prime({"anchors": ANCHORS}, BYTES)
