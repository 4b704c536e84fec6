"""Masks and positions that a caller fills, or that come from token values."""

import numpy as np
import pytest
from support.graphs import Compiled, graph

import ortkv
from tools.graphs.oracle import assert_close, random_feeds

LOWEST = float(np.finfo("f4").min)
ATTEND = """
    k = MatMul(h, w1)  v = MatMul(h, w2)  kt = Transpose<perm=[0,2,1]>(k)  s = MatMul(h, kt)
    {}  p = Softmax(t)  o = MatMul(p, v)  y = MatMul(o, w3)
"""
JOIN = "x = Concat<axis=1>(a, q)  h = MatMul(x, w0)"
MASKS = {
    "added": ("float", "t = Add(s, mask)", lambda seen: np.where(seen, 0, -np.inf).astype("f4")),
    "lowest": ("float", "t = Add(mask, s)", lambda seen: np.where(seen, 0, LOWEST).astype("f4")),
    "chosen": ("bool", "t = Where(mask, s, lowest)", lambda seen: seen),
    "inverted": ("bool", "t = Where(mask, lowest, s)", lambda seen: ~seen),
    "ones": (
        "int64",
        "f = Cast<to=1>(mask)  g = Sub(one, f)  e = Mul(g, lowest)  t = Add(s, e)",
        lambda seen: seen.astype("i8"),
    ),
}


def anchors_only(anchors, total):
    return np.broadcast_to(np.arange(total) < anchors, (1, total, total)).copy()


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("mask_role", ["anchor", "query"])
def test_a_mask_input_is_guarded(kind, mask_role):
    dtype, masking, fill = MASKS[kind]
    inputs = f"float[1,5,8] a, float[1,3,8] q, {dtype}[1,8,8] mask"
    model = graph(JOIN + ATTEND.format(masking), inputs, lowest=LOWEST, one=1.0)
    seen, names = anchors_only(5, 8), ["q", "mask"] if mask_role == "query" else ["q"]
    compiled = Compiled(model, query=names, sample=random_feeds(model) | {"mask": fill(seen)})
    feeds = random_feeds(model, 1)
    compiled.check(feeds | {"mask": fill(seen)})
    assert compiled.saved > 0.4
    for row, column in [(0, 7), (4, 5), (6, 7), (1, 2), (7, 0)]:
        other = seen.copy()
        other[0, row, column] ^= True
        refused = compiled.check_or_guard(feeds | {"mask": fill(other)})
        assert refused or not row < 5 <= column


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_input_without_a_sample_is_exact(kind):
    dtype, masking, fill = MASKS[kind]
    inputs = f"float[1,A,8] a, float[1,Q,8] q, {dtype}[1,T,T] mask"
    model = graph(JOIN + ATTEND.format(masking), inputs, lowest=LOWEST, one=1.0)
    compiled = Compiled(model, query=["q", "mask"])
    for seen in (anchors_only(4, 7), np.ones((1, 7, 7), bool), np.tri(7, dtype=bool)[None]):
        compiled.check_or_guard(random_feeds(model, A=4, Q=3, T=7) | {"mask": fill(seen)})


@pytest.mark.parametrize("kind", MASKS)
def test_a_padding_mask_over_the_keys_is_guarded(kind):
    dtype, masking, fill = MASKS[kind]
    model = graph(
        "h = MatMul(x, w0)" + ATTEND.format(masking),
        f"float[1,T,8] x, {dtype}[1,1,T] mask",
        lowest=LOWEST,
        one=1.0,
    )
    sample = random_feeds(model, T=8) | {"mask": fill(anchors_only(5, 8)[:, :1])}
    compiled = Compiled(model, split={"x": 1, "mask": 2}, sample=sample, anchors=5)
    feeds = random_feeds(model, 1, T=7)
    for seen in ([1, 1, 1, 1, 0, 0, 0], [1, 0, 1, 1, 0, 0, 0]):
        compiled.check(feeds | {"mask": fill(np.array([[seen]], bool))}, anchors=4)
    assert compiled.saved > 0.4
    assert compiled.check_or_guard(feeds | {"mask": fill(np.ones((1, 1, 7), bool))}, anchors=4)


def test_a_mild_mask_is_stated_as_an_assumption():
    mask = np.where(anchors_only(5, 8), 0, -1e4).astype("f4")
    body = JOIN + ATTEND.format("t = Add(s, mask)")
    model = graph(body, "float[1,5,8] a, float[1,3,8] q", mask=mask)
    compiled = Compiled(model).check(random_feeds(model))
    assert any("finite value" in note for note in compiled.report["notes"])


@pytest.mark.parametrize("penalty", [-1.0, -10.0, -30.0])
def test_a_penalty_is_not_a_mask(penalty):
    mask = np.where(anchors_only(5, 8), 0, penalty).astype("f4")
    body = JOIN + ATTEND.format("t = Add(s, mask)")
    model = graph(body, "float[1,5,8] a, float[1,3,8] q", mask=mask)
    feeds = random_feeds(model)
    Compiled(model).check(feeds | {"q": 30 * feeds["q"]})


CAUSAL = """
    n = Shape<start=1>(ids)  c = Squeeze(n)  r = Range(s0, c, s1)  rows = Unsqueeze(r, i1)
    past = LessOrEqual(r, rows)  pad = Equal(ids, s0)  real = Not(pad)  ones = Cast<to=7>(real)
    words = Gather(w4, ids)
"""
PLAIN = "h = Identity(words)  seen = Identity(past)"
FROM_TOKENS = {
    "positions skip padding": """count = CumSum(ones, s1)  at = Mul(count, ones)
        e = Gather(w5, at)  h = Add(words, e)  seen = Identity(past)""",
    "padding is hidden": """h = Identity(words)  keys = Unsqueeze(real, i1)
        seen = And(past, keys)""",
    "padding starts a document": """h = Identity(words)  starts = Cast<to=7>(pad)
        document = CumSum(starts, s1)  e = Unsqueeze(document, i1)  f = Unsqueeze(document, i2)
        same = Equal(e, f)  seen = And(past, same)""",
    "padding is seen by all": """h = Identity(words)  keys = Unsqueeze(pad, i1)
        seen = Or(past, keys)""",
    "padding shifts every position": """starts = Cast<to=7>(pad)  total = ReduceSum(starts, i1)
        at = Add(r, total)  inside = Min(at, s7)  e = Gather(w5, inside)  h = Add(words, e)
        seen = Identity(past)""",
}
NOT_CAUSAL = ("padding is seen by all", "padding shifts every position")


def language_model(middle):
    body = CAUSAL + middle + ATTEND.format("t = Where(seen, s, lowest)")
    return graph(body, "int64[1,T] ids", lowest=LOWEST)


@pytest.mark.parametrize("kind", FROM_TOKENS)
@pytest.mark.parametrize("padded", [(), (1,), (4,), (2, 3, 6)])
def test_steps_with_padding_tokens_are_exact_or_raise(kind, padded):
    model = language_model(FROM_TOKENS[kind])
    try:
        compiled = Compiled(model, grow={"ids": 1}, sample=random_feeds(model, T=6))
    except ortkv.Error as error:
        assert kind in NOT_CAUSAL and "not causal" in str(error), error
        return
    feeds = random_feeds(model, 1, T=7)
    feeds["ids"][0, list(padded)] = 0
    if kind not in NOT_CAUSAL or not padded:
        compiled.check_steps(feeds, [3, 1, 1, 2])
        return
    cache, start = compiled.session.prime({}), 0
    for stop in (3, 4, 5, 7):
        try:
            actual = compiled.session.step(cache, {"ids": feeds["ids"][:, start:stop]})["y"]
        except ortkv.GuardError:
            assert not feeds["ids"][:, :stop].all()
            break
        whole = compiled.original.run(None, {"ids": feeds["ids"][:, :stop]})[0]
        assert_close(actual, whole[:, start:])
        start = stop


@pytest.mark.parametrize("kind", FROM_TOKENS)
def test_a_split_with_padding_tokens_is_exact_or_raises(kind):
    model = language_model(FROM_TOKENS[kind])
    compiled = Compiled(model, split={"ids": 1}, sample=random_feeds(model, T=6), anchors=3)
    for padded in [(), (1,), (5,), (2, 4, 6)]:
        feeds = random_feeds(model, 1, T=7)
        feeds["ids"][0, list(padded)] = 0
        refused = compiled.check_or_guard(feeds, anchors=4)
        assert not refused or (padded and kind in NOT_CAUSAL)
    assert compiled.saved > 0.3 or kind == "padding shifts every position"


def test_a_plain_causal_model_steps():
    model = language_model(PLAIN)
    Compiled(model, grow={"ids": 1}).check_steps(random_feeds(model, T=7), [1, 4, 1, 1])


def test_a_model_that_looks_ahead_cannot_grow():
    model = language_model("h = Identity(words)  seen = GreaterOrEqual(r, rows)")
    with pytest.raises(ortkv.Error, match="not causal"):
        Compiled(model, grow={"ids": 1})


def test_the_self_check_accepts_steps_whose_rows_are_folded_under_the_batch():
    model = graph("h = MatMul(x, w0)  y = Flatten<axis=2>(h)", "float[3,T,8] x")
    assert ortkv.optimize(model, grow={"x": 1}).manifest.report["checked"]
