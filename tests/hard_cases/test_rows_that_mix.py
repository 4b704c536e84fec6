"""Graphs that look cacheable and are not: rows that mix, or that read their place or count."""

import numpy as np
import pytest
from support.graphs import CROSS, JOIN, Compiled, graph, joined

import ortkv
from tools.graphs.oracle import assert_close, random_feeds

ACROSS = {
    "ReduceMean": "[it] r = ReduceMean(h, i1)  m = Sub(h, r)",
    "ReduceMax": "[it] r = ReduceMax(h, m2)  m = Sub(h, r)",
    "ReduceSum": "[it] r = ReduceSum<keepdims=0>(h)  m = Mul(h, r)",
    "ReduceL2": "[it] r = ReduceL2(h, i1)  m = Div(h, r)",
    "ReduceLogSumExp": "[it] r = ReduceLogSumExp(h, i1)  m = Sub(h, r)",
    "Softmax": "[it] m = Softmax<axis=1>(h)",
    "LogSoftmax": "[it] m = LogSoftmax<axis=-2>(h)",
    "Hardmax": "[it] m = Hardmax<axis=1>(h)",
    "LpNormalization": "[it] m = LpNormalization<axis=1>(h)",
    "LayerNormalization": "[it] m = LayerNormalization<axis=1>(h, b0)",
    "MeanVarianceNormalization": "[it] m = MeanVarianceNormalization<axes=[1]>(h)",
    "InstanceNormalization": """t = Transpose<perm=[0,2,1]>(h)
        [it] n = InstanceNormalization(t, b0, b1)  m = Transpose<perm=[0,2,1]>(n)""",
    "GlobalAveragePool": """t = Transpose<perm=[0,2,1]>(h)  [it] n = GlobalAveragePool(t)
        r = Transpose<perm=[0,2,1]>(n)  m = Mul(h, r)""",
    "MaxPool": """t = Transpose<perm=[0,2,1]>(h)
        [it] n = MaxPool<kernel_shape=[3], pads=[1,1]>(t)  m = Transpose<perm=[0,2,1]>(n)""",
    "CumSum": "[it] m = CumSum<reverse=1>(h, s1)",
    "TopK": "n = Shape<start=1, end=2>(h)  [it] m, order = TopK<axis=1>(h, n)",
    "DynamicQuantizeLinear": """[it] n, scale, zero = DynamicQuantizeLinear(h)
        m = DequantizeLinear(n, scale, zero)""",
}


def assert_chunks_refused(compiled, node=""):
    feeds = random_feeds(compiled.model, A=5, Q=4)
    cache = compiled.session.prime({"a": feeds["a"]})
    if not compiled.manifest.passes:  # which `check` has compared in chunks
        with pytest.raises(ortkv.Error, match=f"could change the result.*node.*{node}"):
            compiled.session.query(cache, {"q": feeds["q"]}, chunk=2)
    with pytest.raises(ortkv.Error, match=f"could change the result.*node.*{node}"):
        compiled.session.stream(cache, [{"q": feeds["q"]}])


@pytest.mark.parametrize("op", ACROSS)
def test_mixing_across_the_join_is_exact_and_named(op):
    compiled = Compiled(joined(ACROSS[op])).check_lengths()
    assert {"node": "it", "op": op}.items() <= compiled.report["stops"][0].items()
    assert compiled.report["flops"]["prime"] == 2 * 1024 * 8 * 8  # the anchors' first projection
    assert_chunks_refused(compiled)


@pytest.mark.parametrize(
    "middle",
    [
        "r = ReduceMean(h, m1)  m = Sub(h, r)",
        "m = Softmax<axis=2>(h)",
        "m = Softmax<axis=0>(h)",
        "m = LayerNormalization(h, b0, b1)",
        "m = CumSum(h, s2)",
        "m, order = TopK(h, i8)",
    ],
)
def test_the_same_operators_along_another_axis_split(middle):
    compiled = Compiled(joined(middle)).check_lengths()
    assert (compiled.saved, compiled.stops) == (0.5, [])
    assert compiled.manifest.chunking.exact


COUNT = "n = Shape<start=1, end=2>(u)  c = Squeeze(n)"
QUERIES_MEET = {
    "attention": """ut = Transpose<perm=[0,2,1]>(u)  e = MatMul(u, ut)  f = Softmax(e)
        z = MatMul(f, u)""",
    "mean": "r = ReduceMean(u, i1)  z = Sub(u, r)",
    "running sum": "z = CumSum(u, s1)",
    "position": f"""{COUNT} r = Range(s0, c, s1)  f = Cast<to=1>(r)  e = Unsqueeze(f, i1)
        z = Add(u, e)""",
    "position table": f"{COUNT} r = Range(s0, c, s1)  e = Gather(w5, r)  z = Add(u, e)",
    "sliced table": f"{COUNT} e = Slice(w5, i0, n, i0)  z = Add(u, e)",
    "count": f"{COUNT} f = Cast<to=1>(c)  z = Div(u, f)",
    "size": "n = Size(u)  f = Cast<to=1>(n)  z = Mul(u, f)",
    "counted ones": """n = Shape(u)  e = ConstantOfShape<value=float[1]{1}>(n)
        f = ReduceSum(e, i1)  z = Mul(u, f)""",
    "first row": "e = Slice(u, i0, i1, i1)  z = Sub(u, e)",
    "last row": "e = Gather<axis=1>(u, m1)  z = Sub(u, e)",
    "reversal": "z = Slice(u, m1, m99, i1, m1)",
    "shift": "e = Slice(u, i1, i99, i1)  f = Slice(u, i0, i1, i1)  z = Concat<axis=1>(e, f)",
    "triangle": "z = Trilu(u)",
    "twice": "z = Concat<axis=1>(u, u)",
    "every other": "z = Slice(u, i0, i99, i1, i2)",
}


@pytest.mark.parametrize("kind", QUERIES_MEET)
def test_queries_that_meet_reuse_the_cache_and_refuse_chunks(kind):
    body = CROSS.replace("y =", "u =") + QUERIES_MEET[kind]
    compiled = Compiled(graph(body, outputs="float[] z")).check_lengths()
    assert compiled.report["flops"]["prime"] == 2 * 2 * 1024 * 8 * 8
    if kind != "twice":  # whose chunks can be put together again, part by part
        assert_chunks_refused(compiled)


TOTAL = "n = Shape<start=1, end=2>(x)  f = Cast<to=1>(n)"


@pytest.mark.parametrize(
    "middle",
    [
        f"{TOTAL} m = Div(h, f)",
        f"{TOTAL} g = Log(f)  m = Mul(g, h)",
        "n = Size(x)  f = Cast<to=1>(n)  m = Div(h, f)",
        "n = Shape<start=1, end=2>(q)  f = Cast<to=1>(n)  m = Add(h, f)",
        f"""{TOTAL} c = Squeeze(n)  r = Range(c, s0, down)  g = Cast<to=1>(r)
            e = Unsqueeze(g, i1)  m = Mul(h, e)""",
    ],
)
@pytest.mark.parametrize("sampled", [False, True])
def test_anchors_scaled_by_the_total_length(middle, sampled):
    model = joined(middle, down=-1)
    sample = random_feeds(model, A=5, Q=3) if sampled else None
    Compiled(model, sample=sample).check_lengths()


def test_a_switch_on_the_total_length_is_exact_on_both_sides():
    model = joined(f"{TOTAL} long = Greater(n, i7)  g = Where(long, b0, b1)  m = Mul(h, g)")
    compiled = Compiled(model, sample=random_feeds(model, A=4, Q=2))
    refused = [compiled.check_or_guard(random_feeds(model, A=4, Q=n)) for n in (1, 3, 4, 9)]
    assert refused[:2] == [False, False]


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 12])
@pytest.mark.parametrize("axis", ["", "<axis=0>", "<axis=-2>", "<axis=2>", "<axis=-1>"])
def test_old_softmax_couples_the_trailing_axes(op, opset, axis):
    compiled = Compiled(joined(f"m = {op}{axis}(h)", opset=opset, ir=6)).check_lengths()
    assert compiled.saved == (0.5 if axis in ("<axis=2>", "<axis=-1>") else 0.25)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
def test_old_softmax_in_a_branch_or_function(op):
    branch = f"""t = ReduceMax<keepdims=0>(h)  c = Greater(t, low)
        m = If(c) <then_branch = one () => (float[] u) {{ u = {op}(h) }},
                   else_branch = two () => (float[] v) {{ v = Neg(h) }}>"""
    Compiled(joined(branch, opset=12, ir=7, low=-9.0)).check_lengths()
    function = f'<domain: "local", opset_import: ["": 12]> F (u) => (v) {{ v = {op}(u) }}'
    Compiled(joined("m = local.F(h)", opset=12, ir=8, functions=function)).check_lengths()


DRAWS = {
    "normal": "r = RandomNormalLike(k)",
    "uniform": "r = RandomUniform<shape=[1,1,8]>()",
    "seeded": "r = RandomNormal<shape=[8], seed=1.0>()",
    "bernoulli": "g = Sigmoid(k)  r = Bernoulli(g)",
    "dropout": "r = Dropout(k, half, yes)",
    "multinomial": "g = Squeeze(k, i0)  e = Multinomial<sample_size=8>(g)  r = Cast<to=1>(e)",
    "in a function": "r = local.Noise(k)",
    "in a taken branch": """r = If(yes) <
        then_branch = one () => (float[] u) { u = RandomNormalLike(k) },
        else_branch = two () => (float[] v) { v = Neg(k) }>""",
    "in a loop": """r = Loop(s2, yes, k) <body = one (int64 i, bool c, float[] u)
        => (bool d, float[] v) { d = Identity(c)  v = RandomNormalLike(u) }>""",
}
NOISE = '<domain: "local", opset_import: ["": 18]> Noise (u) => (v) { v = RandomNormalLike(u) }'


@pytest.mark.parametrize("kind", DRAWS)
def test_random_anchors_are_drawn_on_each_call(kind):
    body = f"""k = MatMul(a, w0)  {DRAWS[kind]}  z = Add(k, r)
        zt = Transpose<perm=[0,2,1]>(z)  y = MatMul(q, zt)"""
    model = graph(body, outputs="float[] y, float[] z", functions=NOISE, half=0.5, yes=True)
    compiled, feeds = Compiled(model), random_feeds(model, A=9, Q=3)
    cache = compiled.session.prime({"a": feeds["a"]})
    first, second = (compiled.session.query(cache, {"q": feeds["q"]}) for _ in range(2))
    assert not np.array_equal(first["z"], second["z"])
    assert_close(second["y"], feeds["q"] @ second["z"].transpose(0, 2, 1))
    assert compiled.report["flops"]["prime"] > 0
    assert all(output.random for output in compiled.manifest.outputs)
    assert_chunks_refused(compiled)  # each item would see other anchors
    if compiled.manifest.passes:
        chunked = compiled.session.query(cache, {"q": feeds["q"]}, chunk=1)
        assert_close(chunked["y"], feeds["q"] @ chunked["z"].transpose(0, 2, 1))


def test_two_equal_draws_stay_two():
    body = "r = RandomNormalLike(a)  t = RandomNormalLike(a)  y = Sub(r, t)  z = Neg(q)"
    model = graph(body, outputs="float[] y, float[] z")
    assert Compiled(model).session.run(["y"], random_feeds(model, A=4, Q=2))[0].any()


@pytest.mark.parametrize("call", ["(h)", "(h, half)", "(h, half, no)", '(h, "", no)'])
def test_dropout_that_is_off_is_not_random(call):
    compiled = Compiled(joined(f"m = Dropout{call}", half=0.5, no=False)).check_lengths()
    assert compiled.saved == 0.5


SIGN = "t = ReduceSum<keepdims=0>(k)  c = Greater(t, zero)"
CAPTURES = {
    "If": f"""{SIGN} y = If(c) <then_branch = one () => (float[] u) {{ u = MatMul(NAME, w1) }},
        else_branch = two () => (float[] v) {{ v = MatMul(NAME, w2) }}>""",
    "nested If": f"""{SIGN} y = If(c) <else_branch = two () => (float[] v) {{ v = Neg(NAME) }},
        then_branch = one () => (float[] u) {{
            u = If(c) <then_branch = three () => (float[] e) {{ e = MatMul(NAME, w1) }},
                       else_branch = four () => (float[] f) {{ f = Abs(k) }}> }}>""",
    "constant If": """y = If(yes) <then_branch = one () => (float[] u) { u = MatMul(NAME, w1) },
        else_branch = two () => (float[] v) { v = Neg(k) }>""",
    "Loop": """y = Loop(s3, yes, k) <body = one (int64 i, bool c, float[] u)
        => (bool d, float[] v) { d = Identity(c)  e = ReduceMean(NAME, i1)  f = MatMul(u, w1)
        v = Add(f, e) }>""",
    "Loop of constants": """y = Loop(s2, "") <body = one (int64 i, bool c)
        => (bool d, float[] v) { d = Identity(c)  v = MatMul(NAME, w1) }>""",
    "Scan": """last, y = Scan(b0, k) <num_scan_inputs=1, scan_input_axes=[1],
        body = one (float[8] u, float[1,8] r) => (float[8] v, float[] o) {
        v = MatMul(u, w1)  e = Add(NAME, r)  o = Mul(e, v) }>""",
    "SequenceMap": """items = SequenceConstruct(k, k)
        mapped = SequenceMap(items) <body = one (float[] u) => (float[] v) {
        e = ReduceMean(NAME, i1)  v = Add(u, e) }>  y = ConcatFromSequence<axis=0>(mapped)""",
}


@pytest.mark.parametrize("kind", CAPTURES)
@pytest.mark.parametrize("captured", ["q", "h", "k"])
def test_captures_count_as_inputs(kind, captured):
    body = f"{JOIN} k = MatMul(a, w3)  z = Neg(q)" + CAPTURES[kind].replace("NAME", captured)
    model = graph(body, outputs="float[] y, float[] z", zero=0.0, yes=True)
    compiled = Compiled(model).check_lengths()
    if captured == "k":
        assert set(compiled.operators("query")) == {"Neg"}


def test_a_branch_on_a_query_value_caches_what_it_captures():
    body = """k = MatMul(a, w0)  t = ReduceSum<keepdims=0>(q)  c = Greater(t, zero)
        y = If(c) <then_branch = one () => (float[] u) { u = Relu(k) },
                   else_branch = two () => (float[] v) { v = Neg(k) }>"""
    assert Compiled(graph(body, zero=0.0)).check_lengths().saved == 1


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("body", [CROSS, JOIN + "y = Relu(h)"], ids=["cross", "joined"])
def test_two_lengths_under_one_symbol(body, sampled):
    model, honest = graph(body, "float[1,N,8] a, float[1,N,8] q"), graph(body)
    compiled = Compiled(model, sample=random_feeds(model, N=4) if sampled else None)
    for anchors, queries in [(4, 4), (5, 2), (2, 9)]:
        compiled.check(random_feeds(honest, A=anchors, Q=queries))
    assert compiled.manifest.chunking.exact and compiled.saved > 0


def test_stale_annotations_are_not_believed():
    model = joined("m = Relu(h)", outputs="float[1,Q,8] y")
    stale = graph("y = Neg(h)", "float[1,A,8] h, float[1,Q,8] m").graph.input
    model.graph.value_info.extend(stale)
    assert Compiled(model).check_lengths().saved == 0.5


EQUAL = {
    "cross": CROSS,
    "anchor attention": f"""{JOIN} k = Slice(h, i0, i8, i1)  kt = Transpose<perm=[0,2,1]>(k)
        s = MatMul(h, kt)  p = Softmax(s)  y = MatMul(p, k)""",
    "query rows": f"{JOIN} y = Slice(h, i8, i16, i1)",
    "last rows": f"{JOIN} y = Slice(h, m8, i16, i1)",
    "halves": f"{JOIN} e, y = Split<axis=1, num_outputs=2>(h)",
    "folded": f"{JOIN} f = Reshape(h, flat)  g = Gemm(f, w1, b0)  y = Reshape(g, tall)",
}


@pytest.mark.parametrize("kind", EQUAL)
def test_lengths_equal_at_export_are_not_confused(kind):
    """Anchors, queries and features all number 8, and a call has 19 queries."""
    inputs = "float[1,8,8] a, float[1,8,8] q"
    model = graph(EQUAL[kind], inputs, flat=[16, 8], tall=[1, 16, 8])
    compiled, feeds = Compiled(model, query=["q:1"]), random_feeds(model)
    compiled.check(feeds)
    many = np.random.default_rng(1).normal(size=(1, 24, 8)).astype("f4")
    blocks = [compiled.original.run(None, feeds | {"q": q})[0] for q in np.split(many, 3, 1)]
    rows = np.concatenate([blocks[0][:, :-8], *(block[:, -8:] for block in blocks)], 1)[:, :-5]
    cache = compiled.session.prime({"a": feeds["a"]})
    assert_close(compiled.session.query(cache, {"q": many[:, :19]})["y"], rows)


@pytest.mark.parametrize(
    "body",
    ["y = Add(q, k)", "y = Add(q, w1)", "t = Transpose<perm=[0,2,1]>(q)  y = Add(q, t)"],
)
def test_queries_paired_with_rows_of_an_equal_length_are_not_chunked(body):
    model = graph(f"k = MatMul(a, w0) {body}", "float[1,8,8] a, float[1,8,8] q")
    compiled = Compiled(model, query=["q:1"]).check(random_feeds(model))
    assert not compiled.manifest.chunking.exact
