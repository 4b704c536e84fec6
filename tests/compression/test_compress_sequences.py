"""Eviction from growing caches and prefixes, against a reference that masks the evicted keys."""

import numpy as np
import onnx
import pytest
from attention_models import (
    SCALE,
    SLOPES,
    WINDOW,
    bundle,
    decode,
    decoder_model,
    held,
    normal,
    project,
    rotate,
)

import ortkv
from ortkv import Compression, TwinKV
from ortkv.policies import Policy, SnapKV
from tools.graphs.build import value_info
from tools.graphs.oracle import assert_close, original

POLICIES = ["uniform", "farthest", "streaming", "knorm", "keydiff", SnapKV(recent=2)]
REPAIR = TwinKV(0.6, window=1, sink=1, recent=2)
X, PROMPT = normal(2, 120, 8), 40
MASK = (np.arange(120) >= [[0], [7]]).astype(np.int64)  # The second row is padded on the left.


def rows(start, stop):
    return {"x": X[:, start:stop], "mask": MASK[:, start:stop]}


@pytest.fixture(scope="module")
def session():
    return ortkv.Session(bundle("decoder"), threads=1)


def prefilled(session, setting=None):
    cache = session.prime({}, setting)
    session.step(cache, rows(0, PROMPT), last=True)
    return cache


def check_step(session, cache, count, window=1 << 20):
    old, positions = cache.length, held(session, cache, "positions").copy()
    expected = decode(X[:, : old + count], MASK[:, : old + count], old, positions, window)
    np.testing.assert_allclose(
        session.step(cache, rows(old, old + count))["y"], expected, atol=1e-5
    )


@pytest.mark.parametrize("repair", [None, REPAIR])
@pytest.mark.parametrize("policy", POLICIES)
def test_rope_masks_and_biases_use_the_original_positions(session, policy, repair):
    full = prefilled(session)
    cache = session.compress(full, Compression(0.3, policy, repair), sample=rows(PROMPT, 50))
    positions = held(session, cache, "positions")
    assert positions.shape == (2, 2, 12) and cache.length == full.length == PROMPT
    assert positions[1].min() >= 7
    assert repair is None or cache.compression["receipts"]["swaps"] > 0
    for count in (1, 5, 1, 70):
        check_step(session, cache, count)
    assert held(session, cache, "keys").shape[2] == 12 + 77


def test_padding_is_found_with_no_sample(session):
    cache = session.compress(prefilled(session), Compression(0.2))
    positions = held(session, cache, "positions")[:, 0].tolist()
    assert positions == [[0, 1, 2, 3, 36, 37, 38, 39], [7, 8, 9, 10, 36, 37, 38, 39]]


@pytest.mark.parametrize("sample", [None, rows(PROMPT, 50)])
def test_evicting_only_what_a_window_hides_loses_nothing(sample):
    session = ortkv.Session(bundle("windowed"), threads=1)
    full = prefilled(session)
    cache = session.compress(full, Compression(budget=WINDOW - 1, policy="knorm"), sample=sample)
    for start in range(PROMPT, PROMPT + 1):
        expected = session.step(full, rows(start, start + 9))["y"]
        actual = session.step(cache, rows(start, start + 9))["y"]
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("policy", [None, *POLICIES])
def test_a_standing_budget_holds_after_every_step(session, policy):
    cache = prefilled(session, Compression(budget=16, policy=policy, repair=REPAIR))
    sizes = set()
    for count in [1] * 12 + [30, 2]:
        sizes.add(held(session, cache, "keys").shape[2])
        check_step(session, cache, count)
    assert sizes == {14, 15, 16} and cache.length == PROMPT + 44


def test_keep_stands_from_the_first_step_when_given_to_prime(session):
    cache = prefilled(session, Compression(0.5))
    assert held(session, cache, "keys").shape[2] == PROMPT // 2
    while cache.length < 120:
        check_step(session, cache, 1)
        assert 0 <= held(session, cache, "keys").shape[2] - round(cache.length / 2) <= 16


@pytest.mark.parametrize("recent", [0, 3])
def test_snapkv_observes_the_last_queries_of_a_prompt(session, recent):
    cache = prefilled(session, Compression(0.3, SnapKV(observed=5, pool=3, recent=recent)))
    q, k = (rotate(project(X[:, :PROMPT], name)) for name in "qk")
    distance = np.arange(PROMPT - 5, PROMPT)[:, None] - np.arange(PROMPT)
    scores = q[:, :, -5:] @ np.repeat(k, 2, 1).transpose(0, 1, 3, 2) * SCALE - SLOPES * distance
    shares = np.exp(scores) * (distance >= 0) * MASK[:, None, None, :PROMPT]
    votes = (shares / shares.sum(-1, keepdims=True)).reshape(2, 2, -1, PROMPT).mean(2)
    votes = np.apply_along_axis(np.convolve, 2, votes, np.ones(3), "same") * MASK[:, None, :PROMPT]
    votes[..., PROMPT - recent :] = np.inf
    expected = np.sort(np.argsort(-votes)[..., :12])
    np.testing.assert_array_equal(held(session, cache, "positions"), expected)


def test_a_budget_of_one_key(session):
    cache = session.prime({}, Compression(budget=1, repair=TwinKV(recent=0)))
    session.step(cache, rows(0, 9))
    for _ in range(3):
        assert held(session, cache, "keys").shape[2] == 1
        check_step(session, cache, 1)


class Earliest(Policy):
    def __init__(self, score=0.0):
        self.score = score

    def scores(self, op, tokens):
        return op.Identity(self.score)


def test_a_budget_survives_forks_and_files(session, tmp_path):
    cache = prefilled(session, Compression(budget=16, policy=SnapKV(recent=4), repair=REPAIR))
    cache.save(tmp_path / "cache")
    copies = [cache, cache.fork(), session.load_cache(tmp_path / "cache")]
    for copy in copies:
        check_step(session, copy, 9)
        assert copy.compression == cache.compression
        np.testing.assert_array_equal(*(held(session, c, "positions") for c in (copy, cache)))

    own = prefilled(session, Compression(budget=16, policy=Earliest()))
    check_step(session, own.fork(), 9)
    own.save(tmp_path / "own")
    with pytest.raises(ortkv.Error, match="'Earliest' is not built in"):
        session.step(session.load_cache(tmp_path / "own"), rows(PROMPT, 50))


def test_a_failed_eviction_undoes_its_step(session):
    cache = prefilled(session, Compression(budget=PROMPT, policy=Earliest(float("nan"))))
    with pytest.raises(ortkv.Error, match="as NaN"):
        session.step(cache, rows(PROMPT, 50))
    assert cache.length == held(session, cache, "keys").shape[2] == PROMPT
    with pytest.raises(ortkv.Error, match="Missing input"):
        session.step(cache, {"x": X})


def test_a_growing_cache_cannot_merge(session):
    with pytest.raises(ortkv.Error, match="cannot be merged"):
        session.prime({}, Compression(0.5, merge=True))


@pytest.mark.parametrize("policy", [None, "knorm"])
def test_a_shared_prefix(policy):
    session = ortkv.Session(bundle("prefix"), threads=1)
    cache = session.prime(rows(0, PROMPT), Compression(0.3, policy))
    positions = held(session, cache, "positions")
    assert positions.shape == (2, 2, 12) and positions[1].min() >= 7
    expected = decode(X[:, :50], MASK[:, :50], PROMPT, positions)
    np.testing.assert_allclose(session.query(cache, rows(PROMPT, 50))["y"], expected, atol=1e-5)


@pytest.mark.parametrize("folded", [False, True])
def test_last_gives_one_row_while_a_policy_watches_several(folded):
    model = decoder_model()
    if folded:  # [B, L, 4, 6] becomes [B * L, 24].
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([-1, 24]), "rows_of"))
        model.graph.node.append(onnx.helper.make_node("Reshape", ["y", "rows_of"], ["flat"]))
        model.graph.output.append(value_info("flat", np.float32, [None, 24]))
    session = ortkv.Session(ortkv.optimize(model, grow={"x": 1, "mask": 1}, check=False))
    feeds = {"x": normal(2, 60, 8), "mask": np.ones((2, 60), np.int64)}
    cache = session.prime({}, Compression(0.5, "snapkv"))
    last = original(model).run(["y"], feeds)[0][:, -1:]
    wanted = {"y": last, "flat": last.reshape(2, 24)} if folded else {"y": last}
    assert_close(session.step(cache, feeds, last=True), wanted)
    assert held(session, cache, "keys").shape[2] == 30
