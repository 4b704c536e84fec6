"""The runner's side of docs/bundle.md, on bundles that were written by hand."""

import handmade_bundles as handmade
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ortkv
from ortkv_format.encodings import lossy_encodings


def rows(*shape, start=0):
    return np.arange(start, start + np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize("chunk", [None, 1, 2, 100])
@pytest.mark.parametrize(("first", "second"), [(5, 2), (1, 4), (0, 3), (0, 0)])
def test_parts_and_groups_are_joined(tmp_path, placement, chunk, first, second):
    session = ortkv.Session(handmade.two_groups(tmp_path))
    a, x, z = rows(3, 2), rows(first, 2), rows(second, 2, start=9)
    cache = session.prime({"a": a})
    result = session.query(cache, {"x": x, "z": z}, chunk)
    assert_array_equal(result["y"], np.concatenate([-a, x + a.sum(0)]), strict=True)
    assert_array_equal(result["flat"], (z * a.sum(0)).ravel(), strict=True)
    assert result["largest"] == cache.outputs["largest"] == 5
    (part,) = session.stream(cache, [{"x": x, "z": z}], chunk)
    assert list(part) == ["y", "flat"]
    assert_array_equal(part["y"], x + a.sum(0), strict=True)


def test_values_that_pass_through_are_copied(tmp_path, placement):
    session = ortkv.Session(handmade.passing_through(tmp_path / "bundle"))
    a, x = rows(2), rows(3, 2)
    cache = session.prime({"a": a, "h": [4.0, 8.0]})
    a[:] = 99
    cache.save(tmp_path / "cache")
    for each in (cache, session.load_cache(tmp_path / "cache")):
        result = session.query(each, {"x": x})
        assert not np.shares_memory(result["x"], x)
        assert_array_equal(result["a"], [0, 1])
        assert result["y"].dtype == ml_dtypes.bfloat16
        assert_array_equal(result["y"].astype(np.float32), x + np.array([4, 9]))
        result["a"][:] = 7
        assert_array_equal(each.outputs["a"], [0, 1])


def test_sequences_and_strings(tmp_path):
    session = ortkv.Session(handmade.non_tensors(tmp_path / "bundle"))
    items = [rows(2), rows(2, start=5)]
    cache = session.prime({"items": items, "suffix": ["é"]})
    items[0][:] = 99
    cache.save(tmp_path / "cache")
    for each in (cache, session.load_cache(tmp_path / "cache")):
        result = session.query(each, {"words": np.array(["a", "bc", "d"])}, chunk=2)
        assert result["joined"].tolist() == ["aé", "bcé", "dé"]
        assert result["flat"].tolist() == [0, 1, 5, 6]
    with pytest.raises(ortkv.Error, match="'words' takes strings"):
        session.query(cache, {"words": np.array([1, 2])})


def test_growth_from_an_input_and_last_without_a_tail(tmp_path, placement):
    session = ortkv.Session(handmade.running_sum(tmp_path))
    x = rows(2, 1, 200, 2) % 7
    cache = session.prime()
    for start, stop in [(0, 3), (3, 4), (4, 150), (150, 200)]:
        y = session.step(cache, {"x": x[:, :, start:stop]}, last=True)["y"]
        assert_array_equal(y, x[:, :, :stop].sum(2, keepdims=True))
    assert_array_equal(cache.tensors()["keys"], x)
    assert cache.nbytes == 2 * x.nbytes


def test_a_compressed_cache_keeps_original_positions(tmp_path, placement):
    session = ortkv.Session(handmade.running_sum(tmp_path / "bundle"))
    x, kept = rows(1, 1, 100, 2) % 7, [1, 4]
    cache = session.prime()
    session.step(cache, {"x": x[:, :, :6]})
    shorter = {name: tensor[:, :, kept] for name, tensor in cache.tensors().items()}
    encodings = lossy_encodings(session.manifest)
    with pytest.raises(ortkv.Error, match="'positions'"):
        cache.state.recoded(encodings, shorter)
    state = cache.state.recoded(encodings, {**shorter, "positions": np.array([[kept]])})
    small = cache.holding(state, {"keep": 2})
    session.step(small, {"x": x[:, :, 6:99]})
    small.save(tmp_path / "cache")
    small = session.load_cache(tmp_path / "cache").fork()
    assert (small.length, small.compression, cache.compression) == (99, {"keep": 2}, None)
    result = session._plan.step(small, {"x": x[:, :, 99:]}, "query", extra=("seen",))
    held = [*kept, *range(6, 99)]
    assert result["seen"].ravel().tolist() == held
    assert_array_equal(result["y"], x[:, :, [*held, 99]].sum(2, keepdims=True))
