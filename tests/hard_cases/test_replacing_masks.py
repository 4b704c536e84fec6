"""A mask that replaces scores is not one that adds to them.

They differ where a hidden score is NaN or huge, and in a row that sees no key.
"""

import numpy as np
import pytest
from support.graphs import Compiled, graph

import ortkv
from tools.graphs.oracle import assert_close, random_feeds

LOWEST = np.finfo("f4").min
FILLS = [-1e4, -1e9, LOWEST, -np.inf]
MASKINGS = {
    "replaces": "z = Where(m, s, fill)",
    "replaces, negated": "n = Not(m)  z = Where(n, fill, s)",
    "replaces, then scales": "t = Where(m, s, fill)  z = Mul(t, half)",
    "replaces, then adds": "t = Where(m, s, fill)  z = Add(t, extra)",
    "adds, then replaces": "t = Add(s, extra)  z = Where(m, t, fill)",
    "adds, then clamps": "b = Where(m, zero, fill)  t = Add(s, b)  z = Max(t, lowest)",
}
CLEARED = "r = Softmax(z)  bad = IsNaN(r)  p = Where(bad, zero, r)"


def cross(masking, fill, softmax="p = Softmax(z)"):
    """Cosine attention, so that a key of zeros scores NaN."""
    body = f"""
        size = ReduceL2(k, m1)  unit = Div(k, size)  kt = Transpose<perm=[0,2,1]>(unit)
        s = MatMul(q, kt)  {masking}  {softmax}  y = MatMul(p, v)
    """
    inputs = "float[B,Q,8] q, float[B,A,8] k, float[B,A,8] v, bool[B,1,A] m, float[B,1,A] extra"
    numbers = {"fill": fill, "half": 0.5, "zero": 0, "lowest": LOWEST}
    return graph(body, inputs, **{name: np.float32(x) for name, x in numbers.items()})


def awkward_feeds(model, queries):
    """The second item has padding whose scores are NaN, and the third sees no key."""
    feeds = random_feeds(model, B=3, Q=queries, A=70)
    feeds["m"][:] = True
    feeds["m"][1, :, 30:] = feeds["m"][2] = False
    feeds["q"] *= 40
    return feeds, {**feeds, "k": np.where(feeds["m"].transpose(0, 2, 1), feeds["k"], 0)}


def check_everywhere(model, monkeypatch, can_be_nan=True):
    """On the native kernel, on the function that stands in for it, and for the other targets."""
    compiled = Compiled(model)
    assert "CachedAttention" in compiled.operators("query")
    sessions = [
        compiled.session,
        *(Compiled(model, target=t).session for t in ("portable", "cuda")),
    ]
    monkeypatch.setenv("ORTKV_NO_NATIVE", "1")
    sessions.append(ortkv.Session(compiled.bundle, threads=1))
    for queries in (1, 40):
        for feeds in awkward_feeds(model, queries)[: 1 + can_be_nan]:
            for session in sessions:
                assert_close(session.run(None, feeds), compiled.original.run(None, feeds))


@pytest.mark.parametrize(
    ("masking", "fill"),
    [
        *(("replaces", fill) for fill in FILLS),
        *zip(list(MASKINGS)[1:], [-1e9, *FILLS], strict=True),
    ],
)
def test_a_cross_attention_gives_the_originals_answer(masking, fill, monkeypatch):
    check_everywhere(cross(MASKINGS[masking], fill), monkeypatch, "clamps" not in masking)


@pytest.mark.parametrize("masking", ["z = Identity(s)", MASKINGS["replaces"]])
def test_weights_that_are_nan_become_zeros_where_the_model_says_so(masking, monkeypatch):
    check_everywhere(cross(masking, -np.inf, CLEARED), monkeypatch)


@pytest.mark.parametrize(
    ("fill", "softmax"),
    [
        *((fill, "p = Softmax(z)") for fill in FILLS),
        (-1e4, "f = Flatten<axis=2>(z)  r = Softmax(f)  all = Shape(z)  p = Reshape(r, all)"),
    ],
)
def test_an_anchor_that_sees_no_key_averages_the_queries_too(fill, softmax):
    """Its row depends on the queries after all, so a guard stops the cache from answering."""
    body = f"""
        x = Concat<axis=1>(a, q)  h = MatMul(x, w0)  ht = Transpose<perm=[0,2,1]>(h)
        s = MatMul(h, ht)
        count = Shape<start=1, end=2>(q)  shape = Concat<axis=0>(i1, i1, count)
        none = ConstantOfShape<value=bool[1] {{0}}>(shape)  seen = Concat<axis=2>(m, none)
        z = Where(seen, s, fill)  {softmax}  o = MatMul(p, h)  y = MatMul(o, w1)
    """
    model = graph(body, "float[1,A,8] a, bool[1,1,A] m, float[1,Q,8] q", fill=np.float32(fill))
    compiled, feeds = Compiled(model), random_feeds(model, A=5, Q=3)
    assert compiled.saved > 0.4
    assert not compiled.check_or_guard({**feeds, "m": np.arange(5).reshape(1, 1, 5) < 3})
    assert compiled.check_or_guard({**feeds, "m": ~feeds["m"]}) == (fill > -np.inf)


@pytest.mark.parametrize("fill", FILLS)
def test_a_bias_counted_from_the_last_row_grows_under_any_mask(fill):
    layers = "".join(
        f"""k{i} = MatMul(x{i}, w{i})  t{i} = Transpose<perm=[0,2,1]>(k{i})
        r{i} = MatMul(x{i}, t{i})  c{i} = Add(r{i}, slopes)  z{i} = Where(m, c{i}, fill)
        p{i} = Softmax(z{i})  x{i + 1} = MatMul(p{i}, k{i}) """
        for i in range(2)
    )
    body = f"""
        shape = Shape(x0)  T = Gather(shape, s1)  at = Range(s0, T, s1)  rows = Unsqueeze(at, i1)
        m = LessOrEqual(at, rows)  back = Sub(at, T)  slopes = Cast<to=1>(back)
        {layers}  y = Identity(x2)
    """
    model = graph(body, "float[B,T,8] x0", fill=np.float32(fill))
    Compiled(model, grow={"x0": 1}).check_steps(random_feeds(model, B=2, T=7), [3, 1, 1, 2])
