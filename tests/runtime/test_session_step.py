"""Growing caches: steps, forks and interruptions."""

import copy
import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import handmade_bundles as handmade
import numpy as np
import pytest

import ortkv
from tools.graphs import examples as graphs
from tools.graphs.build import parse, random_weights
from tools.graphs.examples import assert_same, decoder, expected, field, field_feeds, tokens
from tools.graphs.oracle import original


@pytest.fixture
def session():
    return graphs.session(decoder)


def logits(ids, start):
    return {"logits": expected(decoder, {"ids": ids})["logits"][:, start:]}


def started(session, ids):
    cache = session.prime()
    session.step(cache, {"ids": ids})
    return cache


@pytest.mark.parametrize("batch", [1, 3])
def test_steps_of_any_size_match_the_whole_sequence(placement, session, batch):
    ids, cache = tokens(260, batch), session.prime()
    assert (cache.length, cache.nbytes) == (0, 0)
    for start, stop in itertools.pairwise([0, 4, 5, 6, 13, *range(60, 70), 200, 260]):
        assert_same(session.step(cache, {"ids": ids[:, start:stop]}), logits(ids[:, :stop], start))
    assert cache.length == 260
    assert cache.nbytes == 2 * 2 * batch * 260 * 8 * 4


def test_the_cache_is_not_copied_on_each_step(session):
    cache, places = started(session, tokens(1)), []
    for _ in range(280):
        session.step(cache, {"ids": tokens(1)})
        places.append(next(iter(cache.tensors().values())).ctypes.data)
    assert len(list(itertools.groupby(places))) <= 4


def test_the_last_row_only(session):
    ids, cache = tokens(12), session.prime()
    assert_same(session.step(cache, {"ids": ids[:, :7]}, last=True), logits(ids[:, :7], 6))
    assert_same(session.step(cache, {"ids": ids[:, 7:]}), logits(ids, 7))


def test_query_does_not_extend(session):
    ids = tokens(9)
    cache = started(session, ids[:, :5])
    session.query(cache, {"ids": tokens(3, seed=8)})
    assert_same(session.query(cache, {"ids": ids[:, 5:]}), logits(ids, 5))
    assert cache.length == 5


def test_forks_are_independent(placement, session):
    prefix = tokens(6)
    cache = started(session, prefix)
    branches = [(cache.fork(), prefix), (copy.deepcopy(cache), prefix), (cache, prefix)]
    for turn, index in itertools.product(range(3), range(3)):
        branch, ids = branches[index]
        new = tokens(2, seed=10 * turn + index)
        branches[index] = branch, np.concatenate([ids, new], 1)
        assert_same(session.step(branch, {"ids": new}), logits(branches[index][1], ids.shape[1]))


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (np.full((2, 1), 99), "'ids' indexes 11 rows"),
        (tokens(1, batch=3), "is 2 in the cache"),
        (tokens(0), "has no rows"),
        (tokens(graphs.POSITIONS), "from 5 to 305 rows|guard"),
    ],
)
def test_a_step_that_raises_changes_nothing(session, ids, message):
    whole = tokens(8)
    cache = started(session, whole[:, :5])
    with pytest.raises(ortkv.Error, match=message):
        session.step(cache, {"ids": ids})
    assert_same(session.step(cache, {"ids": whole[:, 5:]}), logits(whole, 5))


def test_a_failed_guard_changes_nothing(placement, tmp_path):
    session = ortkv.Session(handmade.running_sum(tmp_path))
    cache, ones = session.prime(), np.ones((1, 1, 2, 2))
    session.step(cache, {"x": ones})
    with pytest.raises(ortkv.GuardError, match=r"'largest'.*x is below 100"):
        session.step(cache, {"x": 500 * ones})
    assert session.step(cache, {"x": ones})["y"].ravel().tolist() == [3, 3, 4, 4]


def interrupt_at(line):
    """A tracer that raises KeyboardInterrupt at the runtime's `line`th executed line."""
    counter = itertools.count()

    def trace(frame, event, _):
        # Session.step's last line only releases a lock, and is as good as having returned.
        if (
            "_runtime" not in frame.f_code.co_filename
            or "session" in Path(frame.f_code.co_filename).name
        ):
            return None
        if event == "line" and next(counter) == line:
            raise KeyboardInterrupt
        return trace

    return trace


@pytest.mark.parametrize("rows", [1, 90])
def test_an_interrupt_at_any_line_changes_nothing(session, rows):
    ids = tokens(4 + rows)
    parent, wanted = started(session, ids[:, :3]), logits(ids, 4)
    for line in itertools.count():
        cache = parent.fork()
        session.step(cache, {"ids": ids[:, 3:4]})
        fork, tracer = cache.fork(), sys.gettrace()
        sys.settrace(interrupt_at(line))
        try:
            session.step(cache, {"ids": tokens(rows, seed=7)})
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        assert cache.length == fork.length == 4, line
        assert_same(session.step(cache, {"ids": ids[:, 4:]}), wanted)
    assert line > 20
    assert_same(session.step(fork, {"ids": ids[:, 4:]}), wanted)


def test_eight_threads_continue_one_prefix(session):
    prefix = tokens(5)
    cache = started(session, prefix)

    def work(seed):
        fork, ids = cache.fork(), tokens(80, seed=seed)
        rows = [session.step(fork, {"ids": ids[:, i : i + 1]})["logits"] for i in range(80)]
        return np.concatenate([prefix, ids], 1), np.concatenate(rows, 1)

    with ThreadPoolExecutor(8) as pool:
        for ids, result in pool.map(work, range(8)):
            assert_same({"logits": result}, logits(ids, 5))


@pytest.mark.parametrize("length", [0, 5])
def test_a_saved_cache_goes_on_growing(placement, session, tmp_path, length):
    ids = tokens(9)
    cache = started(session, ids[:, :length]) if length else session.prime()
    cache.save(tmp_path / "cache")
    loaded = session.load_cache(tmp_path / "cache")
    assert (loaded.length, loaded.nbytes) == (length, cache.nbytes)
    assert_same(session.step(loaded, {"ids": ids[:, length:]}), logits(ids, length))


def test_misuse(session):
    with pytest.raises(ortkv.Error, match=r"goes to step\(\)"):
        session.prime({"ids": tokens(3)})
    with pytest.raises(ortkv.Error, match=r"cache\.save"):
        pickle.dumps(session.prime())
    fixed, (anchors, queries) = graphs.session(field), field_feeds()
    with pytest.raises(ortkv.Error, match="does not grow"):
        fixed.step(fixed.prime(anchors), queries)


def test_a_square_mask_must_span_every_row():
    text = """g (float[B, T, 4] x, bool[B, T, T] mask) => (float[B, T, 4] y)
        <float never = {-inf}> {
        keys = MatMul(x, w)
        turned = Transpose<perm=[0, 2, 1]>(keys)
        scores = MatMul(x, turned)
        masked = Where(mask, scores, never)
        shares = Softmax<axis=-1>(masked)
        y = MatMul(shares, keys)
    }"""
    model = parse(text, random_weights(w=(4, 4)))
    x, mask = np.float32(tokens(24).reshape(2, 6, 4) / 5), np.stack([np.tri(6, dtype=bool)] * 2)
    session = ortkv.Session(ortkv.optimize(model, grow={"x": 1, "mask": 1}, check=False))
    assert [entry.columns for entry in session.manifest.inputs] == [None, 2]
    cache = session.prime()
    session.step(cache, {"x": x[:, :4], "mask": mask[:, :4, :4]})
    for columns in (1, 2, 5):
        with pytest.raises(ortkv.Error, match="axis 2 must have 6 columns"):
            session.step(cache, {"x": x[:, 4:], "mask": mask[:, 4:, :columns]})
    (wanted,) = original(model).run(None, {"x": x, "mask": mask})
    assert_same(session.step(cache, {"x": x[:, 4:], "mask": mask[:, 4:]}), {"y": wanted[:, 4:]})
