"""Session.run: recent caches, split inputs, and the uncached answer when a guard fails."""

import numpy as np
import onnxruntime as ort
import pytest

import ortkv
from tools.graphs import examples as graphs
from tools.graphs.build import parse
from tools.graphs.examples import (
    assert_same,
    decoder,
    expected,
    field,
    field_feeds,
    table,
    table_feeds,
)


def all_feeds(**sizes):
    anchors, queries = field_feeds(**sizes)
    return anchors | queries


def test_anchors_are_recognised_by_content():
    session, feeds = graphs.session(field), all_feeds()
    assert_same(session.run(None, feeds), expected(field, feeds))
    session.run(None, {name: array.astype(np.float64) for name, array in feeds.items()})
    assert (session.hits, session.misses) == (1, 1)
    feeds["anchors"][1, 4, 3] += 1
    assert_same(session.run(None, feeds), expected(field, feeds))
    assert (session.hits, session.misses) == (1, 2)


@pytest.mark.parametrize(("room", "misses"), [(10, 3), (2.5, 5), (0.5, 6), (0, 7)])
def test_recent_caches_are_bounded_in_bytes(room, misses):
    cache = graphs.session(field).prime(field_feeds()[0])
    size = cache.nbytes + sum(part.nbytes for part in cache.parts.values())
    session = graphs.session(field, recent_bytes=int(room * size))
    for seed in (1, 1, 2, 3, 2, 1, 3):
        session.run(None, all_feeds(seed=seed))
    assert session.misses == misses


def test_outputs_by_name():
    session, feeds = graphs.session(field), all_feeds()
    wanted = expected(field, feeds)
    assert_same(session.run(["mean", "joined"], feeds), {n: wanted[n] for n in ("mean", "joined")})
    with pytest.raises(ortkv.Error, match="Did you mean 'mean'"):
        session.run(["maen"], feeds)


def test_a_broken_length_tie_runs_uncached_if_the_original_allows_it():
    session, feeds = graphs.session(field), all_feeds()
    feeds["gain"] = feeds["gain"][:, :1]
    assert_same(session.run(None, feeds), expected(field, feeds))
    assert session.fallbacks == 1
    with pytest.raises(ortkv.Error, match="share their rows"):
        session.run(None, {**feeds, "gain": np.ones((2, 3, 1))})


def test_run_options_reach_the_graphs():
    session, options = graphs.session(field), ort.RunOptions()
    session.run(None, all_feeds(), options)
    options.terminate = True
    with pytest.raises(ortkv.Error, match="terminate"):
        session.run(None, all_feeds(), options)


@pytest.mark.parametrize(("known", "new"), [(6, 4), (3, 9), (4, 0)])
def test_a_split_input(placement, known, new):
    session, feeds = graphs.session(table), table_feeds(known, new)
    wanted = expected(table, feeds)
    assert_same(session.run(None, feeds), wanted)
    anchors, queries = session.partition(feeds)
    assert_same(session.query(session.prime(anchors), queries), {"y": wanted["y"][known:]})
    # These rows are coupled, and the proofs take every length to be at least 1.
    assert session.fallbacks == (new == 0)


def test_a_boundary_that_contradicts_the_graph():
    with pytest.raises(ortkv.Error, match="the boundary is 6, the length of 'labels'"):
        graphs.session(table).run(None, table_feeds(), anchors=5)


def test_a_boundary_that_the_caller_chooses():
    session = ortkv.Session(ortkv.optimize(decoder(), split={"ids": 1}, check=False))
    feeds = {"ids": graphs.tokens(9)}
    with pytest.raises(ortkv.Error, match="anchors=N"):
        session.run(None, feeds)
    for anchors in (2, 7):
        assert_same(session.run(None, feeds, anchors=anchors), expected(decoder, feeds))
    assert session.fallbacks == 0
    assert_same(session.run(None, feeds, anchors=0), expected(decoder, feeds))


def test_a_failed_guard(placement):
    session, good, bad = graphs.session(table), table_feeds(), table_feeds()
    bad["rows"][-1, 0] = 5000
    anchors, queries = session.partition(good)
    cache = session.prime(anchors)
    with pytest.raises(ortkv.GuardError):
        session.query(cache, session.partition(bad)[1])
    assert_same(session.query(cache, queries), {"y": expected(table, good)["y"][6:]})
    assert_same(session.run(None, bad), expected(table, bad))
    assert session.fallbacks == 1


def test_a_decoder_takes_any_batch():
    session = graphs.session(decoder)
    for ids in (graphs.tokens(5), graphs.tokens(8, batch=3)):
        assert_same(session.run(None, {"ids": ids}), expected(decoder, {"ids": ids}))
    assert (session.hits, session.fallbacks) == (1, 0)


def test_a_call_that_only_the_cached_graph_fails_on_is_answered_uncached():
    """A computed length of 0 tells Reshape to copy that axis, which the compiler does not model."""
    model = parse("""g (float[A] a, float[Q] q) => (float[N] y) {
        length = Shape (a)\n two = Constant <value = int64[1] {2}> ()\n less = Sub (length, two)
        rest = Constant <value = int64[1] {-1}> ()\n shape = Concat <axis = 0> (less, rest)
        joined = Concat <axis = 0> (a, q)\n folded = Reshape (joined, shape)
        sums = ReduceSum <keepdims = 0> (folded, rest)\n y = Tanh (sums) }""")
    session = ortkv.Session(ortkv.optimize(model, query="q", check=False))
    feeds = {"a": np.float32([0.1, 0.2]), "q": np.float32([0.3, 0.4, 0.5])}
    original = ort.InferenceSession(model.SerializeToString())
    assert_same(session.run(None, feeds), {"y": original.run(None, feeds)[0]})
    assert session.fallbacks == 1
