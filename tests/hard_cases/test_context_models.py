"""Ways of reading the anchors other than attention: pooling, lookups and joined features."""

import numpy as np
import pytest
from support.graphs import JOIN, Compiled, graph, joined

from tools.graphs.oracle import assert_close, random_feeds

FIXED = "float[1,6,8] a, float[1,4,8] q"
COUNTS = """n = Shape<start=1, end=2>(a)  all = Shape<start=1, end=2>(x)  count = Squeeze(all)
    at = Range(s0, count, s1)  column = Unsqueeze(at, i1)  seen = Less(column, n)
    keep = Cast<to=1>(seen)"""
POOLS = {
    "mean": "e = Mul(h, keep)  t = ReduceSum(e, i1)  c = ReduceSum(keep, i0)  r = Div(t, c)",
    "sum": "e = Where(seen, h, zero)  r = ReduceSum(e, i1)",
    "maximum": "e = Where(seen, h, lowest)  r = ReduceMax(e, i1)",
    "maximum with a floor": "e = Where(seen, h, zero)  r = ReduceMax(e, i1)",
    "minimum with a ceiling": "e = Where(seen, h, zero)  r = ReduceMin(e, i1)",
    "linear attention": """e = Mul(h, keep)  t = Transpose<perm=[0,2,1]>(e)  c = MatMul(t, h)
        r = MatMul(h, c)""",
}
NEAREST = "t = ReduceSum<keepdims=0>(a, ends)  v, top = TopK(t, i1)"
LOOKUPS = {
    "stride": "e = Slice(h, i0, n, i1, i2)",
    "top rows": f"{NEAREST} e = Gather<axis=1>(h, top)",
    "best row": "best = ArgMax<axis=1>(a)  e = GatherElements<axis=1>(h, best)",
    "first row": "e = Gather<axis=1>(h, repeated)",
}
NUMBERS = {"zero": 0.0, "lowest": -np.inf, "ends": [0, 2], "repeated": [0, 0]}


def assert_cached_whole(compiled):
    assert compiled.saved >= 0.5
    assert compiled.manifest.chunking.exact and not compiled.stops


@pytest.mark.parametrize("kind", POOLS)
def test_pooling_that_masks_the_queries(kind):
    body = f"{COUNTS} {POOLS[kind]}  m = Add(h, r)"
    assert_cached_whole(Compiled(joined(body, **NUMBERS)).check_lengths())
    model = joined(body, inputs=FIXED, **NUMBERS)
    assert_cached_whole(Compiled(model).check(random_feeds(model)))


def test_pooling_that_only_weakens_the_queries_is_exact():
    body = f"{COUNTS} g = Add(keep, small)  e = Mul(h, g)  r = ReduceSum(e, i1)  m = Add(h, r)"
    assert Compiled(joined(body, small=0.01)).check_lengths().stops[0] == "ReduceSum"


@pytest.mark.parametrize("kind", LOOKUPS)
def test_lookups_among_the_anchors(kind):
    body = f"{COUNTS} {LOOKUPS[kind]}  r = ReduceMean(e, i1)  m = Add(h, r)"
    model = joined(body, inputs=FIXED, **NUMBERS)
    assert_cached_whole(Compiled(model).check(random_feeds(model)))
    compiled = Compiled(joined(body, **NUMBERS)).check_lengths()
    assert kind == "first row" or compiled.saved == 0.5


def test_a_lookup_that_may_reach_a_query_is_exact():
    body = f"{NEAREST.replace('(a,', '(x,')} e = Gather<axis=1>(h, top)  m = Add(h, e)"
    assert not Compiled(joined(body, **NUMBERS)).check_lengths().manifest.chunking.exact


def test_indices_that_are_an_input_are_guarded():
    body = "e = Gather<axis=1>(h, picked)  r = ReduceMean(e, i1)  m = Add(h, r)"
    model = joined(body, inputs=FIXED + ", int64[3] picked")
    feeds = random_feeds(model) | {"picked": np.array([0, 5, 2])}
    compiled = Compiled(model, sample=feeds).check(feeds)
    assert_cached_whole(compiled)
    for outside in (6, -1):
        assert compiled.check_or_guard(feeds | {"picked": np.array([0, outside, 2])})


SUMMARY = """k = MatMul(a, w0)  r = ReduceMean(k, i1)  shape = Shape(q)  e = Expand(r, shape)
    c = Concat<axis=2>(q, e)"""
LAYERS = {
    "MatMul": "y = MatMul(c, tall)",
    "Gemm": "f = Flatten<axis=2>(c)  y = Gemm<alpha=0.5>(f, tall, b0)",
    "transposed Gemm": "f = Flatten<axis=2>(c)  y = Gemm<transB=1>(f, wide, b0)",
    "Conv": "t = Transpose<perm=[0,2,1]>(c)  y = Conv(t, kernel, b0)",
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_summary_beside_each_query_is_projected_once(kind):
    wide = np.random.default_rng(0).normal(0, 0.3, (8, 16)).astype("f4")
    model = graph(SUMMARY + LAYERS[kind], wide=wide, tall=wide.T.copy(), kernel=wide[..., None])
    compiled = Compiled(model).check_lengths()
    assert compiled.report["flops"]["query"] == 2 * 1024 * 8 * 8
    assert compiled.manifest.chunking.exact and not compiled.stops


def test_anchors_picked_by_a_range_after_the_queries():
    body = """x = Concat<axis=1>(q, a)  h = MatMul(x, w0)  n = Shape<start=1, end=2>(a)
        skip = Shape<start=1, end=2>(q)  count = Squeeze(n)  at = Range(s0, count, s1)
        rows = Add(at, skip)  e = Gather<axis=1>(h, rows)  r = ReduceMean(e, i1)
        m = Add(h, r)  y = MatMul(m, w1)"""
    assert_cached_whole(Compiled(graph(body)).check_lengths())
    short = graph(body, "float[1,5,8] a, float[1,Q,8] q")
    assert Compiled(short).check_lengths().manifest.chunking.exact


def test_a_trace_that_wrote_in_the_total_length_takes_any_number_of_queries():
    model = graph(f"{JOIN} f = Reshape(h, flat)  y = MatMul(f, w1)", flat=[12, 8])
    sample = random_feeds(model, A=7, Q=5)
    compiled = Compiled(model, sample=sample).check(sample)
    expected = compiled.original.run(None, sample)[0]
    cache = compiled.session.prime({"a": sample["a"]})
    assert_close(compiled.session.query(cache, {"q": sample["q"][:, :2]})["y"], expected[:9])
    other = random_feeds(model, A=4, Q=8)
    assert_close(compiled.session.run(None, other), compiled.original.run(None, other))


GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent(op, outputs="e, last", direction="forward", more=""):
    gates, rng = GATES[op], np.random.default_rng(0)
    inward, back = rng.normal(0, 0.4, (2, 1, 8 * gates, 8)).astype("f4")
    result = "m = Add(e, last)" if outputs.startswith("e") else "m = Relu(last)"
    body = f"""t = Transpose<perm=[1,0,2]>(h)
        {outputs} = {op}<hidden_size=8, direction="{direction}">(t, inward, back{more})  {result}"""
    start = rng.normal(size=(1, 1, 8)).astype("f4")
    return joined(body, inward=inward, back=back, start=start, two=np.array([2], "i4"))


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("outputs", ["e, last", '"", last'])
@pytest.mark.parametrize("more", ["", ', "", "", start'])
def test_a_recurrent_layer_goes_on_from_the_anchors(op, outputs, more):
    compiled = Compiled(recurrent(op, outputs, more=more)).check_lengths()
    assert compiled.report["flops"]["prime"] == 2 * 1024 * 8 * 8 * (1 + 2 * GATES[op])
    assert not compiled.manifest.chunking.exact


@pytest.mark.parametrize("options", [{"direction": "reverse"}, {"more": ', "", two'}])
def test_a_recurrent_layer_that_runs_back_or_stops_early_is_exact(options):
    assert Compiled(recurrent("GRU", **options)).check_lengths().stops[0] == "GRU"
