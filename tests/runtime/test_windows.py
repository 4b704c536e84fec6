"""A decoder whose mask slides: its cache stops growing, and all else works as before."""

import json
from functools import cache

import pytest
from cuda.attention_graphs import LOWEST, WINDOW, feeds_for, growing

import ortkv
from ortkv._compression.policies import BUILT_IN
from ortkv._runtime.state.window import Window
from ortkv_format.codec import InvalidManifest, parse_manifest
from ortkv_format.manifest import Growth
from tools.graphs.oracle import assert_close, original

LENGTH, PADDING = 1400, 3
MODEL, ROLES = growing("windowed", fill=LOWEST)
FEEDS = feeds_for(MODEL, B=2, T=LENGTH)
FEEDS["mask"][:] = 1
FEEDS["mask"][1, :PADDING] = FEEDS["mask"][1, 7::11] = 0


@cache
def expected():
    return original(MODEL).run(None, FEEDS)[0]


@pytest.fixture(scope="module", params=["onnxruntime", "portable", "cuda"])
def session(request):
    bundle = ortkv.optimize(MODEL, **ROLES, target=request.param, check=False)
    return ortkv.Session(bundle, threads=1)


def rows(start, stop):
    return {name: x[:, start:stop] for name, x in FEEDS.items()}


def stepped(session, *sizes, cache=None):
    cache = cache or session.prime()
    for size in sizes:
        start = cache.length
        found = session.step(cache, rows(start, start + size))["y"]
        skipped = max(PADDING - start, 0)
        assert_close(found[:, skipped:], expected()[:, start + skipped : start + size])
    return cache


def capacity(cache):
    assert all(isinstance(holder, Window) for holder in cache.state.store.holders)
    return max(holder.shape[holder.axis] for holder in cache.state.store.holders)


def test_size_and_memory_stop_growing_and_rows_are_seldom_moved(session):
    cache = stepped(session, WINDOW - 1)
    size, moves = cache.nbytes, 0
    for count in [1, 1, 2, 9, 1, 21] * 39:
        store = cache.state.store
        stepped(session, count, cache=cache)
        moves += cache.state.store is not store
        assert cache.nbytes == size == sum(x.nbytes for x in cache.tensors().values())
        assert capacity(cache) <= 272
    assert moves <= 8


def test_a_long_step_holds_only_its_short_ones(session):
    cache = stepped(session, 1300)
    assert capacity(cache) < 640
    stepped(session, 1, 99, cache=cache)
    last = session.step(session.prime(), FEEDS, last=True)["y"]
    assert_close(last, expected()[:, -1:])


def test_forks_queries_and_files_continue(session, tmp_path):
    trunk = stepped(session, 60, 150, 150)
    assert trunk.state.store.dropped
    branch = stepped(session, 1, 300, cache=trunk.fork())
    for count in (1, 300, 700):
        assert_close(
            session.query(trunk, rows(360, 360 + count))["y"], expected()[:, 360:][:, :count]
        )
    trunk.save(tmp_path / "cache")
    assert (tmp_path / "cache").stat().st_size < trunk.nbytes + 2000
    for each in (session.load_cache(tmp_path / "cache"), trunk, branch):
        stepped(session, 1, 5, 280, cache=each)
    assert session.flush(trunk)["y"].shape[1] == 0


def test_a_step_that_fails_loses_no_row(session, monkeypatch):
    cache = stepped(session, 70)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("ortkv._runtime.plan.Plan._assemble", lambda *_: 1 / 0)
        session.step(cache, rows(70, 400))
    stepped(session, 1, 2, cache=cache)


@pytest.mark.parametrize("policy", [None, *BUILT_IN])
def test_dropped_rows_are_the_first_that_compression_evicts(session, policy):

    setting = ortkv.Compression(budget=32, policy=policy)
    small = session.compress(stepped(session, 150, 150), setting, sample=rows(300, 301))
    assert small.length == 300
    assert_close(session.step(small, rows(300, 310))["y"], expected()[:, 300:310])


def test_a_float16_cache_follows_dropped_rows(session):
    small = session.compress(stepped(session, 150, 150), ortkv.Compression(float16=True))
    assert_close(session.step(small, rows(300, 310))["y"], expected()[:, 300:310], 1e-2)


def test_windows_that_nothing_counts_are_refused(session):
    data = json.loads((session.bundle.folder / "manifest.json").read_text())
    assert "kept" not in data["controls"]  # which other runners must feed
    with pytest.raises(InvalidManifest, match="windows"):
        parse_manifest(data | {"kept": None, "shape_controls": {}})


@pytest.mark.parametrize("window", [WINDOW, 100])
def test_the_self_check_finds_a_window_that_is_too_short(window, monkeypatch):
    model, roles = growing("windowed", fill=LOWEST, window=window)
    ortkv.optimize(model, **roles)
    monkeypatch.setattr("ortkv_passes.emit.manifest.schema.Growth", _one_row_short)
    with pytest.raises(ortkv.Error, match="in steps to rows"):
        ortkv.optimize(model, **roles)


def _one_row_short(axis, name, window):
    return Growth(axis, name, window - 1)
