"""Streams: steps that give the rows that became final, and `flush`."""

import numpy as np
import pytest
from support.graphs import Compiled, graph

import ortkv
from tools.graphs import examples
from tools.graphs.oracle import assert_close, random_feeds

RNG = np.random.default_rng(0)
WEIGHTS = {f"k{n}": RNG.normal(0, 0.5, (2, 2, n)).astype("f4") for n in (2, 3, 4, 7)}
WEIGHTS |= {"twice": np.float32([1, 1, 2]), "left": [0, 0, 3, 0, 0, 0], "both": [0, 0, 2, 0, 0, 2]}
WEIGHTS |= {"right": [0, 0, 0, 0, 0, 2], "gates": RNG.normal(0, 0.5, (1, 6, 2)).astype("f4")}
WEIGHTS |= {"pairs": [0, -1, 4], "hidden": -np.inf, "zero": 0.0, "half": 0.5, "side": [0, 0, 1]}
WEIGHTS |= {"end": [2**63 - 1]}
MASKED = """
    n = Shape<start=2>(x)  length = Squeeze(n)  j = Range(s0, length, s1)  i = Unsqueeze(j, i1)  {}
    t = Transpose<perm=[0,2,1]>(x)  s = MatMul(t, x)  m = Where(shown, s, hidden)  p = Softmax(m)
    o = MatMul(p, t)  y = Transpose<perm=[0,2,1]>(o)
"""
# Each body, and how many of its rows are final after n of the input's.
MODELS = {
    "centred": ("y = Conv<pads=[3,3]>(x, k7)", lambda n: max(n - 3, 0)),
    "strided": ("y = Conv<pads=[2,0], strides=[2]>(x, k4)", lambda n: n // 2),
    "cut off": (
        "c = Conv<pads=[4,4], dilations=[2]>(x, k3)  y = Slice(c, i0, m4, i2)",
        lambda n: n,
    ),
    "transposed": ("y = ConvTranspose<strides=[2]>(x, k4)", lambda n: 2 * n),
    "transposed, cropped": (
        "y = ConvTranspose<strides=[2], pads=[1,1]>(x, k4)",
        lambda n: 2 * n - 1,
    ),
    "averaged": ("y = AveragePool<kernel_shape=[3], pads=[1,1]>(x)", lambda n: n - 1),
    "linear": ('y = Resize<mode="linear">(x, , twice)', lambda n: 2 * n - 1),
    "nearest": ("y = Resize(x, , twice)", lambda n: 2 * n),
    "reflected": ('p = Pad<mode="reflect">(x, left)  y = Conv(p, k4)', lambda n: n * (n > 3)),
    "edges": ('y = Pad<mode="edge">(x, both)', lambda n: n + 2),
    "wrapped": ('y = Pad<mode="wrap">(x, right)', lambda n: n),
    "two delays": (
        "a = Conv<pads=[1,1]>(x, k3)  b = Conv<pads=[3,3]>(x, k7)  y = Sum(x, a, b)",
        lambda n: max(n - 3, 0),
    ),
    "recurrent": (
        "c = Conv<pads=[0,1]>(x, k2)  t = Transpose<perm=[2,0,1]>(c)"
        "  g = GRU<hidden_size=2>(t, gates, gates)  u = Squeeze(g, i1)"
        "  y = Transpose<perm=[1,2,0]>(u)",
        lambda n: n - 1,
    ),
    "less an early row": ("early = Slice(x, i2, i3, i2)  y = Sub(x, early)", lambda n: n * (n > 2)),
    "between its ends": (
        "a = Slice(x, i0, i2, i2)  b = Slice(x, m2, end, i2)  y = Concat<axis=2>(a, x, b)",
        lambda n: (n + 2) * (n > 1),
    ),
    "pads that are tiled": (
        'pads = Tile(side, i2)  y = Pad<mode="edge">(x, pads)',
        lambda n: n + 1,
    ),
    "shuffled": (
        "wide = Concat<axis=1>(x, x)  image = Unsqueeze(wide, i2)"
        "  large = DepthToSpace<blocksize=2>(image)  y = Squeeze(large, i1)",
        lambda n: 2 * n,
    ),
    "interpolated by gathers": (
        "n = Shape<start=2>(x)  length = Squeeze(n)  doubled = Mul(length, s2)"
        "  j = Range(s0, doubled, s1)  f = Cast<to=1>(j)  g = Sub(f, half)  h = Mul(g, half)"
        "  place = Clip(h, zero)  low = Cast<to=7>(place)  next = Add(low, s1)"
        "  last = Sub(length, s1)  high = Min(next, last)"
        "  a = Gather<axis=2>(x, low)  b = Gather<axis=2>(x, high)  y = Add(a, b)",
        lambda n: (2 * n - 1) * (n > 1),
    ),
    "running sum": ("y = CumSum(x, s2)", lambda n: n),
    "a window that looks ahead": (
        MASKED.format("d = Sub(i, j)  far = Abs(d)  shown = LessOrEqual(far, s2)"),
        lambda n: max(n - 2, 0),
    ),
    "chunks": (
        MASKED.format(
            "a = Div(i, s4)  b = Div(j, s4)  d = Sub(a, b)  past = GreaterOrEqual(d, s0)"
            "  near = Less(d, s2)  shown = And(past, near)"
        ),
        lambda n: n // 4 * 4,
    ),
}


def stream(body, inputs="float[B,2,T] x", grow=("x",), **options):
    weights = {name: value for name, value in WEIGHTS.items() if name in body}
    model = graph(body, inputs, opset=19, **weights)
    return Compiled(model, grow=dict.fromkeys(grow, 2), **options)


def signal(rows, batch=2):
    return np.random.default_rng(rows).normal(size=(batch, 2, rows)).astype("f4")


def finished(compiled, cache, x, sizes):
    """The rows of steps of those sizes and of the rest of x, and the flush."""
    pieces = np.split(x, np.cumsum(sizes), 2)
    rows = [compiled.session.step(cache, {"x": piece})["y"] for piece in pieces]
    return np.concatenate([*rows, compiled.session.flush(cache)["y"]], 2)


@pytest.fixture(scope="module")
def vocoder():
    return stream("c = Conv<pads=[3,3]>(x, k7)  y = ConvTranspose<strides=[2], pads=[1,1]>(c, k4)")


@pytest.mark.parametrize("name", MODELS)
def test_each_row_comes_as_soon_as_it_is_final_and_the_state_stays_flat(name):
    body, final = MODELS[name]
    compiled, x, rows, sizes = stream(body), signal(48), [], []
    cache = compiled.session.prime()
    for n in range(1, 49):
        rows.append(compiled.session.step(cache, {"x": x[:, :, n - 1 : n]})["y"])
        assert sum(y.shape[2] for y in rows) == final(n)
        sizes.append(cache.nbytes)
    rows.append(compiled.session.flush(cache)["y"])
    assert_close(np.concatenate(rows, 2), compiled.original.run(None, {"x": x})[0])
    assert max(sizes[32:]) == max(sizes[16:32]) <= 2 * sum(compiled.report["cache_bytes"].values())


@pytest.mark.parametrize("target", ["onnxruntime", "portable", "cuda"])
@pytest.mark.parametrize("name", ["two delays", "recurrent", "chunks"])
def test_every_total_length_on_every_target(name, target):
    compiled = stream(MODELS[name][0], target=target)
    for rows in range(1, 10):
        found = finished(compiled, compiled.session.prime(), signal(rows), [0, 1, 0, 3])
        assert_close(found, compiled.original.run(None, {"x": signal(rows)})[0])


def test_the_manifest_states_the_rate_and_the_delay(vocoder):
    stated = vocoder.manifest.stream
    assert (stated.period, stated.outputs["y"].rows, stated.outputs["y"].delay) == ({"x": 1}, 2, 4)


def test_a_stream_forks_saves_and_loads(vocoder, tmp_path):
    x, cache = signal(20), vocoder.session.prime()
    first = vocoder.session.step(cache, {"x": x[:, :, :9]})["y"]
    cache.save(tmp_path / "cache")
    (expected,) = vocoder.original.run(None, {"x": x})
    for other in (cache.fork(), vocoder.session.load_cache(tmp_path / "cache"), cache):
        rest = finished(vocoder, other, x[:, :, 9:], [2])
        assert_close(np.concatenate([first, rest], 2), expected)


def test_a_flushed_stream_has_ended_also_once_saved(vocoder, tmp_path):
    finished(vocoder, cache := vocoder.session.prime(), signal(5), [])
    cache.save(tmp_path / "cache")
    for ended in (cache, cache.fork(), vocoder.session.load_cache(tmp_path / "cache")):
        assert vocoder.session.flush(ended)["y"].shape == (2, 2, 0)
        with pytest.raises(ortkv.Error, match="has ended"):
            vocoder.session.step(ended, {"x": signal(1)})


def test_query_changes_nothing_and_run_gives_the_whole(vocoder):
    cache, feeds = vocoder.session.prime(), {"x": signal(9)}
    assert vocoder.session.query(cache, feeds)["y"].shape[2] == 11 and cache.length == 0
    assert vocoder.session.step(cache, feeds, last=True)["y"].shape[2] == 1
    vocoder.check(feeds)


def test_a_long_step_runs_as_several(vocoder):
    x = signal(2 * vocoder.manifest.stream.most_periods + 5, batch=1)
    assert_close(
        finished(vocoder, vocoder.session.prime(), x, []), vocoder.original.run(None, {"x": x})[0]
    )
    vocoder.check({"x": x})


def test_a_stream_that_is_too_short_says_so_and_can_go_on():
    compiled, x = stream(MODELS["reflected"][0]), signal(6)
    cache = compiled.session.prime()
    assert compiled.session.flush(cache)["y"].shape[2] == 0
    compiled.session.step(cache, {"x": x[:, :, :3]})
    with pytest.raises(ortkv.Error, match="needs at least 4"):
        compiled.session.flush(cache)
    assert_close(
        finished(compiled, cache, x[:, :, 3:], []), compiled.original.run(None, {"x": x})[0]
    )


def test_rows_that_the_original_could_not_fold_are_not_dropped_in_silence():
    compiled = stream("t = Transpose<perm=[0,2,1]>(x)  y = Reshape(t, pairs)")
    cache = compiled.session.prime()
    assert compiled.session.step(cache, {"x": signal(5)})["y"].shape == (2, 2, 4)
    with pytest.raises(ortkv.Error, match="may not take 5 rows"):
        compiled.session.flush(cache)


def test_inputs_of_different_rates_may_run_ahead_of_each_other():
    body = "c = ConvTranspose<strides=[4]>(slow, k4)  y = Mul(x, c)"
    compiled = stream(body, "float[1,2,T] x, float[1,2,S] slow", grow=("x", "slow"))
    feeds, cache = random_feeds(compiled.model, T=20, S=5), compiled.session.prime()
    assert compiled.manifest.stream.period == {"x": 4, "slow": 1}
    pieces = zip(
        np.split(feeds["x"], [0, 3, 17], 2), np.split(feeds["slow"], [2, 2, 3], 2), strict=True
    )
    rows = [compiled.session.step(cache, {"x": x, "slow": slow})["y"] for x, slow in pieces]
    assert [y.shape[2] for y in rows] == [0, 3, 9, 8]
    assert_close(np.concatenate(rows, 2), compiled.original.run(None, feeds)[0])
    compiled.session.step(cache, {"x": feeds["x"][:, :, :1], "slow": feeds["slow"][:, :, :0]})
    with pytest.raises(ortkv.Error, match="equals"):
        compiled.session.flush(cache)


def test_a_failed_step_changes_nothing(vocoder):
    cache, x = vocoder.session.prime(), signal(12)
    first = vocoder.session.step(cache, {"x": x[:, :, :5]})["y"]
    with pytest.raises(ortkv.Error, match="must have"):
        vocoder.session.step(cache, {"x": signal(2, batch=3)})
    rest = finished(vocoder, cache, x[:, :, 5:], [])
    assert_close(np.concatenate([first, rest], 2), vocoder.original.run(None, {"x": x})[0])


def test_flush_gives_a_decoder_no_rows_and_lets_it_go_on():
    model = examples.decoder()
    session = examples.session(examples.decoder)
    name = next(entry.name for entry in session.manifest.inputs if entry.role == "grow")
    feeds = random_feeds(model, B=2, T=3, A=2)
    anchors, queries = session.partition(feeds)
    cache = session.prime(anchors)
    rows, rest = session.step(cache, queries), session.flush(cache)
    for key, none in rest.items():
        assert_close(np.concatenate([rows[key], none], 1), rows[key])
    assert rest and session.step(cache, queries) and cache.length == 2 * queries[name].shape[1]


@pytest.mark.parametrize("name", ["strided", "reflected", "chunks"])
def test_the_self_check_runs_steps_and_the_flush(name):
    report = ortkv.optimize(stream(MODELS[name][0]).model, grow={"x": 2}).manifest.report
    assert report["checked"] and any("shortest" in case for case in report["check"]["cases"])


@pytest.mark.parametrize(
    "rest",
    [
        'scales = Constant<value=float[2]{1.5,1}>()  y = Resize<mode="linear">(f, , scales)',
        """n = Shape<end=1>(f)  count = Squeeze(n)  r = Range(s0, count, s1)  c = Unsqueeze(r, i1)
        places = Cast<to=1>(c)  y = Add(f, places)""",
        """scales = Constant<value=float[3]{1.5,1,1}>()  more = Resize(t, , scales)
        y = Reshape(more, flat)""",
    ],
)
def test_rows_that_meet_across_a_folded_batch_are_refused(rest):
    fold = """t = Transpose<perm=[0,2,1]>(x)  flat = Constant<value=int64[2]{-1,2}>()
        f = Reshape(t, flat)"""
    with pytest.raises(ortkv.Error, match=r"not (causal|supported)"):
        stream(f"{fold}  {rest}")


def test_a_state_whose_batch_is_folded_with_another_axis():
    """As in a dual-path network, which runs each band as an entry of the batch."""
    compiled = stream(
        """n = Shape<start=2>(x)  shape = Concat<axis=0>(m1, i1, n)  bands = Reshape(x, shape)
        kernel = Slice(k3, i0, i1, i1)  y = Conv<pads=[2,1]>(bands, kernel)"""
    )
    x = signal(9, batch=3)
    found = finished(compiled, compiled.session.prime(), x, [1, 4])
    assert_close(found, compiled.original.run(None, {"x": x})[0])


@pytest.mark.parametrize("target", ["onnxruntime", "portable"])
@pytest.mark.parametrize("skipped", [2**30, 2**31, 3 * 2**31, 2**40])
def test_a_stream_goes_on_after_days(target, skipped):
    body = """a = Conv<pads=[3,3]>(x, k7)  b = ConvTranspose<strides=[2], pads=[1,1]>(a, k4)
        c = Conv<pads=[1,1]>(b, k3)  d = Conv<pads=[3,3]>(b, k7)  y = Add(c, d)"""
    session, feeds = stream(body, target=target).session, {"x": signal(20)}
    session.step(cache := session.prime(), feeds)
    later, counts = cache.fork(), cache.state.counts
    counters = {
        n: np.empty((0, 20 + skipped), "f4") for n, x in counts.carried.items() if x.ndim == 2
    }
    counts = counts._replace(length=20 + skipped, carried={**counts.carried, **counters})
    later.state = later.state._replace(counts=counts)
    assert counters
    np.testing.assert_equal(session.step(later, feeds), session.step(cache, feeds))
    np.testing.assert_equal(session.flush(later), session.flush(cache))


def test_a_trial_on_too_few_rows_does_not_abort_the_compiler():
    compiled = stream(
        """some = Slice(x, i2, m1, i2, i3)  sums = CumSum<exclusive=1>(some, s2)
        fewer = Slice(sums, i0, m4, i2)  t = Transpose<perm=[2,0,1]>(fewer)
        flat = Constant<value=int64[3]{1,6,2}>()  own = Reshape(k3, flat)
        g = GRU<hidden_size=2>(t, own, own)  u = Squeeze(g, i1)
        y = Transpose<perm=[1,2,0]>(u)"""
    )
    found = finished(compiled, compiled.session.prime(), x := signal(40), [1, 20])
    assert_close(found, compiled.original.run(None, {"x": x})[0])
