"""The update `write`, in which every call puts its rows into the cache's own memory."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import handmade_bundles as handmade
import numpy as np
import pytest

import ortkv


@pytest.fixture
def session(placement, tmp_path):
    return ortkv.Session(handmade.written_sum(tmp_path / "bundle"), threads=1)


def rows(count, seed=0):
    return np.random.default_rng(seed).integers(-9, 9, (2, 1, count, 2)).astype(np.float32)


def started(session, x):
    cache = session.prime()
    session.step(cache, {"x": x})
    return cache


def assert_continues(call, cache, old, new):
    wanted = np.concatenate([old, new], 2).cumsum(2)[:, :, old.shape[2] :]
    np.testing.assert_array_equal(call(cache, {"x": new})["y"], wanted)


def test_steps_of_any_size_then_the_last_row(session):
    x, cache = rows(3000), session.prime()
    for start, stop in itertools.pairwise([0, 3, 4, *range(70, 90), 400, 2900]):
        assert_continues(session.step, cache, x[:, :, :start], x[:, :, start:stop])
    last = session.step(cache, {"x": x[:, :, 2900:]}, last=True)["y"]
    np.testing.assert_array_equal(last, x.sum(2, keepdims=True))
    np.testing.assert_array_equal(cache.tensors()["keys"], x)


@pytest.mark.parametrize("count", [9, 200, 2100])
def test_a_query_leaves_nothing_behind(session, count):
    cache = started(session, old := rows(5))
    assert_continues(session.query, cache, old, rows(count, 1))
    with pytest.raises(ortkv.GuardError):
        session.query(cache, {"x": rows(count) + np.inf})
    assert (cache.length, cache.nbytes) == (5, old.nbytes)
    assert_continues(session.step, cache, old, rows(1, 2))


@pytest.mark.parametrize("count", [9, 200, 2100])
def test_a_failed_step_commits_nothing(session, count):
    cache, bad = started(session, old := rows(5)), rows(count)
    bad[:, :, -1] = np.inf
    with pytest.raises(ortkv.GuardError, match="'small'"):
        session.step(cache, {"x": bad})
    assert_continues(session.step, cache, old, rows(1, 2))


def test_a_step_and_a_warm_query_move_nothing(session):
    cache = started(session, rows(5))
    session.query(cache, {"x": rows(200)})
    store = cache.state.store
    session.query(cache, {"x": rows(200)})
    session.step(cache, {"x": rows(1)})
    assert cache.state.store is store


def test_forks_and_saved_caches_are_independent(session, tmp_path):
    cache = started(session, old := rows(5))
    cache.save(tmp_path / "cache")
    branches = [cache.fork(), session.load_cache(tmp_path / "cache"), cache]
    for seed, branch in enumerate(branches):
        session.step(branch, {"x": rows(3, seed)})
    for seed, branch in enumerate(branches):
        assert_continues(session.step, branch, np.concatenate([old, rows(3, seed)], 2), rows(2))


def test_queries_take_turns_with_steps(session):
    cache, x = started(session, np.ones((2, 1, 1, 2))), rows(40)

    def work(seed):
        for _ in range(50):
            if seed == 0:
                session.step(cache, {"x": np.ones((2, 1, 1, 2))})
            else:
                assert np.ptp(session.query(cache, {"x": x})["y"] - x.cumsum(2)) == 0

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    np.testing.assert_array_equal(cache.tensors()["keys"], np.ones((2, 1, 51, 2)))
