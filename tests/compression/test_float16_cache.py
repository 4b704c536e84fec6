"""A float16 cache rounds its keys and values, and changes nothing else."""

import numpy as np
import pytest
from attention_models import SLOPES, attend, bundle, held, normal, project, rotate

import ortkv
from ortkv import Compression

HALF = Compression(float16=True)
ANCHORS, POINTS = normal(2, 40, 8), {"points": normal(2, 9, 8)}
X = normal(1, 100, 8)


def rows(start, stop, scale=1):
    return {"x": scale * X[:, start:stop], "mask": np.ones((1, stop - start), np.int64)}


def stored(session, cache):
    return [held(session, cache, role) for role in ("keys", "values")]


@pytest.mark.parametrize("target", ["onnxruntime", "portable"])
def test_a_fixed_cache_is_rounded_and_survives_a_file(tmp_path, target):
    session = ortkv.Session(bundle("masked field", target), threads=1)
    full = session.prime({"anchors": ANCHORS, "bias": np.zeros((2, 40))})
    session.compress(full, HALF).save(tmp_path / "half")
    half = session.load_cache(tmp_path / "half")
    for rounded, exact in zip(stored(session, half), stored(session, full), strict=True):
        assert rounded.nbytes == exact.nbytes // 2
        np.testing.assert_array_equal(rounded, exact.astype(np.float16))
    expected = attend(project(POINTS["points"], "q"), *stored(session, half))
    np.testing.assert_allclose(session.query(half, POINTS)["y"], expected, atol=1e-5)
    assert half.compression["lossy"] and "lossy" in repr(half)


def test_it_composes_with_merging_in_either_order():
    session = ortkv.Session(bundle("field"), threads=1)
    merged = session.prime({"anchors": ANCHORS}, Compression(0.25))
    both = session.prime({"anchors": ANCHORS}, Compression(0.25, float16=True))
    later = session.compress(merged, HALF)
    np.testing.assert_array_equal(stored(session, both), np.float16(stored(session, merged)))
    np.testing.assert_array_equal(*(session.query(c, POINTS)["y"] for c in (both, later)))
    again = session.compress(both, Compression(0.5), sample=POINTS)
    keys = held(session, again, "keys")
    assert (keys.dtype, keys.shape[2], again.compression["float16"]) == (np.float16, 5, True)


@pytest.mark.parametrize("target", ["onnxruntime", "portable"])
def test_a_growing_cache_rounds_each_step_as_it_joins(target):
    session = ortkv.Session(bundle("decoder", target), threads=1)
    cache = session.prime({}, HALF)
    session.step(cache, rows(0, 30))
    q, k, v = rotate(project(X, "q")), rotate(project(X, "k")), project(X, "v")
    for old, stop in ((30, 31), (31, 100)):
        keys, values = (
            np.concatenate([before, x[:, :, old:stop]], 2)
            for before, x in zip(stored(session, cache), (k, v), strict=True)
        )
        distance = np.arange(old, stop)[:, None] - np.arange(stop)
        bias = np.where(distance < 0, -1e30, -SLOPES * distance)
        expected = attend(q[:, :, old:stop], keys, values, bias)
        np.testing.assert_allclose(session.step(cache, rows(old, stop))["y"], expected, atol=1e-5)
    for rounded, exact in zip(stored(session, cache), (k, v), strict=True):
        assert rounded.dtype == np.float16
        np.testing.assert_allclose(rounded, exact, rtol=2**-10, atol=1e-5)


def test_it_composes_with_a_standing_budget():
    session = ortkv.Session(bundle("decoder"), threads=1)
    caches = [session.prime({}, Compression(budget=16, float16=half)) for half in (False, True)]
    for start, stop in ((0, 30), *((n, n + 1) for n in range(30, 36))):
        exact, rounded = (session.step(cache, rows(start, stop))["y"] for cache in caches)
        np.testing.assert_allclose(rounded, exact, atol=1e-2)
    np.testing.assert_array_equal(*(held(session, cache, "positions") for cache in caches))
    assert held(session, caches[1], "keys").dtype == np.float16


def test_overflow_is_refused():
    with pytest.raises(ortkv.Error, match="too large for float16"):
        ortkv.Session(bundle("field"), threads=1).prime({"anchors": 1e5 * ANCHORS}, HALF)
    session = ortkv.Session(bundle("decoder"), threads=1)
    cache = session.prime({}, HALF)
    session.step(cache, rows(0, 5))
    expected = session.query(cache, rows(5, 7))["y"]
    with pytest.raises(ortkv.Error, match="too large for float16"):
        session.step(cache, rows(5, 9, scale=1e5))
    np.testing.assert_array_equal(session.step(cache, rows(5, 7))["y"], expected)
