"""Query rows that meet through sums, run in chunks."""

import tempfile

import numpy as np
import pytest
from support.graphs import CROSS, JOIN, Compiled, graph, in_float16

import ortkv
from ortkv._runtime.passes import shelves
from ortkv._runtime.session import passes_of
from ortkv_format.codec import InvalidManifest, parse_manifest
from tools.graphs.examples import slice_mixer
from tools.graphs.oracle import assert_close, random_feeds

H = "h = MatMul(q, w0)  t = Transpose<perm=[0,2,1]>(h)\n"
LATENTS = np.random.default_rng(0).normal(size=(1, 3, 8)).astype("f4")
ATTEND = "s = MatMul(latents, t)  {}  p = Softmax(m)  o = MatMul(p, h)  y = MatMul(o, w1)"
CELLS = """
    first = Slice(h, i0, i1, i2)  large = Abs(first)  whole = Cast<to=7>(large)
    cell = Min(whole, s3)  shape = Shape(h)  cells = Expand(cell, shape)
"""
REDUCTIONS = ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
# Each body, and how many times it must read the rows.
MEETINGS = {
    **{name: (f"m = Reduce{name}(h, i1)  y = Sub(h, m)", 2) for name in REDUCTIONS},
    "a summary alone": ("e = Exp(h)  y = ReduceLogSum<keepdims=0>(e, i1)", 1),
    "all axes": ("y = ReduceMean<keepdims=0>(h)", 1),
    "two that share a pass": ("m = ReduceMax(h, i1)  n = ReduceMin(h, i1)  y = Sum(h, m, n)", 2),
    "softmax": ("y = Softmax<axis=1>(h)", 2),
    "log softmax": ("y = LogSoftmax<axis=2>(t)", 2),
    "unit length": ("y = LpNormalization<axis=1>(h)", 2),
    "variance": (
        "m = ReduceMean(h, i1)  d = Sub(h, m)  e = Mul(d, d)  v = ReduceMean(e, i1)  y = Div(d, v)",
        2,
    ),
    "instance norm": ("y = InstanceNormalization(t, b0, b1)", 2),
    "group norm": ("y = GroupNormalization<num_groups=2>(t, b0, b1)", 2),
    "batch statistics": ("y, u, v = BatchNormalization<training_mode=1>(t, b0, b1, b2, b3)", 2),
    "global pools": ("m = GlobalMaxPool(t)  n = GlobalAveragePool(t)  y = Add(m, n)", 1),
    "gram matrix": ("g = MatMul(t, h)  y = MatMul(h, g)", 2),
    "einsum": (
        'u = ReduceMax<keepdims=0>(q, i2)  y = Einsum<equation="bnc,bnd,bn->cd">(h, q, u)',
        1,
    ),
    "gemm": ("r = Squeeze(h, i0)  y = Gemm<transA=1, alpha=2.0, beta=3.0>(r, r, b0)", 1),
    "weights that sum to 1": (
        "e = Exp(t)  z = ReduceSum(e, i2)  p = Div(e, z)  o = MatMul(p, h)  y = MatMul(h, o)",
        2,
    ),
    "weights of a softmax": ("p = Softmax<axis=1>(h)  e = Mul(q, p)  y = ReduceSum(e, i1)", 1),
    "attention of latents": (ATTEND.format("m = Identity(s)"), 1),
    "attention that sees no key in some chunks": (
        ATTEND.format("u = Slice(t, i0, i1, i1)  c = Greater(u, zero)  m = Where(c, s, low)"),
        1,
    ),
    "the number of rows": ("n = Shape<start=1, end=2>(q)  f = Cast<to=1>(n)  y = Div(h, f)", 1),
    "positions": (
        "n = Shape<start=1, end=2>(q)  c = Squeeze(n)  r = Range(s0, c, s1)  f = Cast<to=1>(r)"
        "  y = Mul(t, f)",
        1,
    ),
    **{
        f"cells by {how}": (
            f'{CELLS} g = ScatterElements<axis=1, reduction="{how}">(grid, cells, h)'
            "  y = GatherElements<axis=1>(g, cells)",
            2,
        )
        for how in ("add", "max", "min", "mul")
    },
    "a grid": (f'{CELLS} r = Squeeze(grid, i0)  y = ScatterND<reduction="add">(r, cell, h)', 1),
}


def pooling(body, inputs="float[1,Q,8] q", **roles):
    stock = {"latents": LATENTS, "grid": np.ones((1, 4, 8), "f4"), "zero": 0.0, "low": -np.inf}
    used = {name: value for name, value in stock.items() if name in body}
    return Compiled(graph(H + body, inputs, opset=21, **used), **roles)


def reads(compiled):
    return sum(each.group is not None for each in compiled.manifest.passes.order)


def check(compiled, chunks=(1, 4, 12), tolerance=None, **lengths):
    feeds = random_feeds(compiled.model, **{"A": 5, "Q": 13, "R": 6, "B": 2} | lengths)
    expected = compiled.original.run(None, feeds)
    for chunk in chunks:
        assert_close(compiled.session.run(None, feeds, chunk=chunk), expected, tolerance)
    assert compiled.session.fallbacks == 0
    return compiled


@pytest.fixture(scope="module")
def mixer():
    return Compiled(slice_mixer(layers=3, width=16, heads=2, slices=4), query=["points"])


@pytest.mark.parametrize("name", MEETINGS)
def test_rows_that_meet_in_a_sum_are_exact_in_chunks(name):
    body, passes = MEETINGS[name]
    assert reads(check(pooling(body))) == passes


@pytest.mark.parametrize("target", ["portable", "cuda"])
def test_on_every_target(target):
    check(Compiled(slice_mixer(2, 16, 2, 4), query=["points"], target=target), N=13)


def test_a_layer_takes_one_pass_and_the_work_is_linear_in_the_depth(mixer):
    assert reads(check(mixer, N=13)) == 4
    work = mixer.report["flops"]
    assert sum(work[each.graph] for each in mixer.manifest.passes.order) < 1.3 * work["query"]


def test_many_rows_run_in_passes_unasked_and_few_do_not(mixer):
    cache, calls = mixer.session.prime({}), []
    for rows in (100, 300_000):
        feeds, seen = random_feeds(mixer.model, N=rows), []
        found = mixer.session.query(cache, feeds, progress=lambda *n, seen=seen: seen.append(n))
        assert_close([*found.values()], mixer.original.run(None, feeds), 1e-3)
        calls.append(seen)
    assert len(calls[0]) == 1 and len(calls[1]) > 16 and calls[1][-1] == (1_200_000, 1_200_000)


def test_rows_past_the_memory_budget_go_through_files_which_are_removed(
    mixer, monkeypatch, tmp_path
):
    monkeypatch.setattr(shelves, "MEMORY_BYTES", 100)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    feeds, seen = random_feeds(mixer.model, N=50), []
    found = mixer.session.query(
        mixer.session.prime({}),
        feeds,
        7,
        progress=lambda *_: seen.append(len([*tmp_path.glob("*/*")])),
    )
    assert_close([*found.values()], mixer.original.run(None, feeds))
    assert 0 < max(seen) <= 2 and not [*tmp_path.iterdir()]


def test_sums_do_not_drift_and_a_variance_does_not_cancel():
    compiled = pooling("r = Transpose<perm=[0,2,1]>(q)  y = InstanceNormalization(r, b0, b1)")
    q = (1000 + np.random.default_rng(0).normal(size=(1, 3000, 8))).astype("f4")
    (y,) = compiled.session.run(None, {"q": q}, chunk=3)
    (centred,) = compiled.original.run(None, {"q": q - 1000})
    assert_close(y, centred)


def test_a_softmax_of_large_scores_does_not_overflow():
    compiled = pooling("y = Softmax<axis=1>(q)")
    q = (np.random.default_rng(0).normal(size=(1, 30, 8)) + 5000).astype("f4")
    q[:, :6] = -np.inf
    assert_close(
        compiled.session.run(None, {"q": q}, chunk=4), compiled.original.run(None, {"q": q})
    )


def test_it_composes_with_an_anchor_cache():
    body = CROSS.replace("y =", "o =") + "m = ReduceMean(o, i1)  y = Sub(o, m)"
    compiled = check(Compiled(graph(body)))
    assert len(compiled.manifest.cache) >= 2 and reads(compiled) == 2
    cache = compiled.session.prime({"a": np.ones((1, 8, 8), "f4")})
    small = compiled.session.compress(cache, ortkv.Compression(keep=0.5))
    with pytest.raises(ortkv.Error, match="compressed cache cannot be read in passes"):
        compiled.session.query(small, {"q": np.ones((1, 9, 8), "f4")}, chunk=2)


@pytest.mark.parametrize(
    "middle", ["m = Softmax<axis=1>(h)", "s = ReduceMean(h, i1)  m = Sub(h, s)"]
)
def test_anchors_count_once_in_a_sum_over_joined_rows(middle):
    check(Compiled(graph(f"{JOIN} {middle}  y = MatMul(m, w1)")))


def test_groups_of_different_lengths_share_a_sum_and_no_row_counts_twice():
    body = "x = Concat<axis=1>(h, r)  m = ReduceSum(x, i1)  y = Add(r, m)"
    compiled = check(pooling(body, "float[1,Q,8] q, float[1,R,8] r", query=["q", "r"]))
    assert len(compiled.manifest.passes.groups) == 2 and len(compiled.manifest.passes.sums) == 1


def test_a_fixed_length_is_chunked_but_not_freed():
    compiled = check(pooling("y = MaxPool<kernel_shape=[13]>(t)", "float[1,13,8] q"))
    with pytest.raises(ortkv.Error, match="must have"):
        compiled.session.query(compiled.session.prime({}), {"q": np.ones((1, 14, 8), "f4")}, 4)


def test_a_free_batch_is_chunked_as_before_and_its_points_in_passes():
    compiled = check(pooling("y = Softmax<axis=1>(h)", "float[B,Q,8] q"))
    assert compiled.manifest.chunking.exact and compiled.manifest.passes.groups[0].axes == {"q": 1}
    with passes_of(compiled.session).in_chunks_of(3):
        check(compiled, chunks=(None, 1))


def test_float16():
    check(
        Compiled(in_float16(graph(H + MEETINGS["variance"][0], "float[1,Q,8] q"))), tolerance=1e-2
    )


@pytest.mark.parametrize(
    "body",
    [
        "s = MatMul(h, t)  p = Softmax(s)  y = MatMul(p, h)",
        "y = CumSum(h, s1)",
        "f = Slice(h, i0, i1, i1)  y = Sub(h, f)",
        f"{CELLS} y = ScatterElements<axis=1>(grid, cells, h)",
    ],
)
def test_other_meetings_are_refused_by_their_own_name(body):
    compiled = pooling("m = ReduceMean(h, i1)  c = Sub(h, m)\n" + body.replace("(h,", "(c,"))
    assert (
        compiled.manifest.passes is None and "ReduceMean" not in compiled.manifest.chunking.reason
    )
    with pytest.raises(ortkv.Error, match="could change the result"):
        check(compiled)


def test_a_stream_sees_each_item_once_and_so_refuses(mixer):
    with pytest.raises(ortkv.Error, match="several passes"):
        mixer.session.stream(mixer.session.prime({}), [])


def test_values_drawn_for_each_row_leave_rows_independent():
    compiled = pooling("r = RandomUniformLike(h)  y = Add(r, q)")
    assert compiled.manifest.chunking.exact
    (y,) = compiled.session.run(None, {"q": np.zeros((1, 400, 8), "f4")}, chunk=4)
    assert len(np.unique(y)) > 3000 and 0.45 < y.mean() < 0.55


@pytest.mark.parametrize("draw", ["RandomUniformLike(q)", "RandomUniform<shape=[1,1,8]>()"])
def test_every_pass_sees_the_same_draw(draw):
    compiled = pooling(f"r = {draw}  x = Add(q, r)  m = ReduceMean(x, i1)  y = Sub(x, m)")
    (y,) = compiled.session.run(None, {"q": np.zeros((1, 40, 8), "f4")}, chunk=4)
    assert np.abs(y.mean(1)).max() < 1e-6
    assert (np.abs(y).max() > 0.1) == ("Like" in draw)


def test_the_self_check_runs_the_passes():
    report = ortkv.optimize(slice_mixer(1, 16, 2, 4), query=["points"]).manifest.report
    assert any("in passes" in case for case in report["check"]["cases"])


@pytest.mark.parametrize(("key", "value"), [("reads", ["nothing"]), ("group", 3), ("adds", [99])])
def test_a_manifest_whose_passes_do_not_fit_together_is_refused(mixer, key, value):
    data = mixer.bundle.to_json()
    data["passes"]["order"][0][key] = value
    with pytest.raises(InvalidManifest, match="pass_1"):
        parse_manifest(data)


def test_anchor_rows_that_take_a_length_from_the_queries_come_out_once():
    body = """x = Concat<axis=1>(a, q)  mean = ReduceMean(x, i1)  c = Sub(x, mean)
        scales = Constant<value=float[3]{1.5,1,1}>()  r = Resize(c, , scales)
        pads = Constant<value=int64[6]{0,0,1,0,0,0}>()  p = Pad(r, pads)  y = Softmax<axis=0>(p)"""
    compiled = pooling(body, "float[B,A,8] a, float[B,Q,8] q")
    check(compiled, chunks=(1, 4) if compiled.manifest.passes else (None,))
