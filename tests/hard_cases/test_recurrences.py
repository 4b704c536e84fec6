"""Scans and other recurrences: under anchors, in a growing cache, and in a stream."""

import numpy as np
import pytest
from support.graphs import Compiled, graph, joined

import ortkv
from tools.graphs.oracle import assert_close, random_feeds

TOKENS = "int64[B,T] x"
TABLE = np.random.default_rng(1).normal(size=(8, 8)).astype("f4")
ZEROS = "n = Shape<end=1>(h)  size = Concat<axis=0>(n, i8)  zeros = ConstantOfShape(size)"
TURN = """body = turn (float[] s, float[] gate, float[] row) => (float[] next, float[] out) {
    kept = Mul(s, gate)  pushed = MatMul(row, w2)  next = Add(kept, pushed)  out = %s }"""


def scan(out="Tanh(next)", attributes="", first=ZEROS):
    """From `h` to `m`, along axis 1."""
    return f"""{first}  g = Sigmoid(h)  last, m = Scan(zeros, g, h) <num_scan_inputs=2, {attributes}
        scan_input_axes=[1, -2], scan_output_axes=[-2], {TURN % out}>"""


def linear_attention(domain, rule, extra):
    return f"""g = Sigmoid(h)  decay = Neg(g)  beta = Slice(g, i0, i2, i2)  k = Mul(h, tenth)
        m, last = {domain}LinearAttention<q_num_heads=2, kv_num_heads=2, update_rule="{rule}">
            (h, k, g{extra})"""


LAYER = """t = Transpose<perm=[1,0,2]>(h)  rows = %s<hidden_size=8>(t, gates%d, gates%d)
    flat = Squeeze(rows, i1)  m = Transpose<perm=[1,0,2]>(flat)"""
RECURRENCES = {
    "scan": scan(),
    "scan from a learned state": scan(first=ZEROS.replace("ConstantOfShape(", "Expand(b0, ")),
    "GRU": LAYER % ("GRU", 3, 3),
    "LSTM": LAYER % ("LSTM", 4, 4),
    "gated delta": linear_attention("com.microsoft.", "gated_delta", ", , decay, beta"),
    "linear": linear_attention("com.microsoft.", "linear", ""),
}
ATTENTION = """k2 = MatMul(m, w3)  kt = Transpose<perm=[0,2,1]>(k2)  scores = MatMul(m, kt)
    square = Shape(scores)  hidden = Expand(lowest, square)  mask = Trilu(hidden, s1)
    masked = Add(scores, mask)  p = Softmax(masked)  o = MatMul(p, m)"""


def model_of(body, inputs, **options):
    rng = np.random.default_rng(0)
    weights = {f"gates{n}": rng.normal(0, 0.4, (1, 8 * n, 8)).astype("f4") for n in (3, 4)}
    weights |= {"table": TABLE, "tenth": np.float32(0.1), "lowest": np.float32(-np.inf)}
    return graph(body, inputs, **{n: x for n, x in weights.items() if n in body}, **options)


def language_model(middle, attends=False):
    end = f"{ATTENTION}  y = MatMul(o, w1)" if attends else "y = MatMul(m, w1)"
    return model_of(f"h = Gather(table, x)  {middle}  {end}", TOKENS)


def updates(compiled):
    return sorted(entry.update for entry in compiled.manifest.cache)


@pytest.mark.parametrize("name", RECURRENCES)
def test_a_language_model_carries_its_state_and_stops_growing(name):
    model = language_model(RECURRENCES[name])
    compiled = Compiled(model, grow={"x": 1})
    feeds = random_feeds(model, B=3, T=17)
    compiled.check_steps(feeds, [1, 5, 1, 9, 1])
    assert compiled.manifest.stream is None and "replace" in updates(compiled)
    assert not any("again" in note for note in compiled.report["notes"])
    assert all(compiled.report["cache_bytes"].values())
    cache, sizes = compiled.session.prime(), set()
    for _ in range(3):
        last = compiled.session.step(cache, feeds, last=True)["y"]
        sizes.add(cache.nbytes)
    assert len(sizes) == 1
    assert_close(last, compiled.original.run(None, {"x": np.tile(feeds["x"], 3)})[0][:, -1:])


@pytest.mark.parametrize("target", ["onnxruntime", "portable", "cuda"])
def test_a_hybrid_keeps_keys_beside_its_state(target, tmp_path):
    model = language_model(scan(), attends=True)
    compiled = Compiled(model, grow={"x": 1}, target=target)
    feeds, session = random_feeds(model, B=2, T=12), compiled.session
    compiled.check_steps(feeds, [4, 1, 7])
    assert compiled.manifest.stream is None and updates(compiled).count("replace") == 1
    cache = session.prime()
    session.step(cache, {"x": feeds["x"][:, :5]})
    cache.save(tmp_path / "cache")
    for other in (cache.fork(), session.load_cache(tmp_path / "cache"), cache):
        rest = session.step(other, {"x": feeds["x"][:, 5:]})["y"]
        assert_close(rest, compiled.original.run(None, feeds)[0][:, 5:])


def test_a_hybrids_keys_can_be_compressed():
    model = language_model(scan(), attends=True)
    compiled, x = Compiled(model, grow={"x": 1}), random_feeds(model, B=1, T=41)["x"]
    cache = compiled.session.prime()
    compiled.session.step(cache, {"x": x[:, :40]})
    halves = compiled.session.compress(cache, ortkv.Compression(float16=True))
    assert halves.nbytes < 0.7 * cache.nbytes
    found = compiled.session.step(halves, {"x": x[:, 40:]})["y"]
    assert_close(found, compiled.original.run(None, {"x": x})[0][:, 40:], 5e-3)


def test_the_state_goes_on_from_a_prompt_of_anchors():
    body = f"e = Gather(table, x)  h = Concat<axis=1>(prompt, e)  {scan()}  y = MatMul(m, w1)"
    model = model_of(body, f"float[B,P,8] prompt, {TOKENS}")
    compiled, feeds = Compiled(model, grow={"x": 1}), random_feeds(model, B=2, P=5, T=6)
    assert compiled.operators("prime").count("Scan") == compiled.operators("query").count("Scan")
    cache = compiled.session.prime({"prompt": feeds["prompt"]})
    steps = [compiled.session.step(cache, {"x": x})["y"] for x in np.split(feeds["x"], [2, 3], 1)]
    assert_close(np.concatenate(steps, 1), compiled.original.run(None, feeds)[0][:, 5:])


@pytest.mark.parametrize("name", RECURRENCES)
def test_a_stream_carries_the_state_over_steps_that_finish_no_row(name):
    body = f"""c = Transpose<perm=[0,2,1]>(x)  pooled = MaxPool<kernel_shape=[4], strides=[3]>(c)
        h = Transpose<perm=[0,2,1]>(pooled)  {RECURRENCES[name]}  y = MatMul(m, w1)"""
    model = model_of(body, "float[B,T,8] x")
    compiled, feeds = Compiled(model, grow={"x": 1}), random_feeds(model, B=2, T=25)
    session, cache = compiled.session, compiled.session.prime()
    pieces = np.split(feeds["x"], [1, 2, 4, 5, 16, 17], 1)
    rows = [*(session.step(cache, {"x": x})["y"] for x in pieces), session.flush(cache)["y"]]
    assert_close(np.concatenate(rows, 1), compiled.original.run(None, feeds)[0])
    assert cache.nbytes <= 2 * 4 * (32 + 3 * 8)


@pytest.mark.parametrize("name", ["scan", "linear"])
def test_queries_go_on_from_the_anchors_last_state(name):
    body = f"x = Concat<axis=1>(a, q)  h = MatMul(x, w0)  {RECURRENCES[name]}  y = MatMul(m, w1)"
    compiled = Compiled(model_of(body, "float[B,A,8] a, float[B,Q,8] q")).check_lengths()
    assert compiled.saved > 0.45 and not compiled.manifest.chunking.exact
    compiled.check_or_guard(random_feeds(compiled.model, B=1, A=3, Q=0))


@pytest.mark.parametrize(
    "attributes", ["scan_input_directions=[0, 1],", "scan_output_directions=[1],"]
)
def test_a_backward_scan_is_not_causal(attributes):
    with pytest.raises(ortkv.Error, match=r"not causal.*\(Scan\)"):
        Compiled(language_model(scan(attributes=attributes)), grow={"x": 1})
    assert Compiled(joined(scan(attributes=attributes))).check_lengths().stops == ["Scan"]


def test_a_body_that_reads_every_row_is_not_causal():
    first = f"{ZEROS}  mean = ReduceMean<keepdims=0>(h, i1)"
    with pytest.raises(ortkv.Error, match="not causal"):
        Compiled(language_model(scan("Add(next, mean)", first=first)), grow={"x": 1})


def test_a_first_state_that_differs_by_entry_is_refused():
    first = f"""{ZEROS.replace("zeros", "none")}  count = Squeeze(n)  places = Range(s0, count, s1)
        column = Unsqueeze(places, i1)  floats = Cast<to=1>(column)  zeros = Add(none, floats)"""
    with pytest.raises(ortkv.Error, match="cannot be made before the first step"):
        Compiled(language_model(scan(first=first)), grow={"x": 1})


@pytest.mark.parametrize(
    ("out", "apart"),
    [("Tanh(next)", True), ("Softmax<axis=0>(next)", False), ("Reshape(next, size)", False)],
)
def test_entries_are_chunked_only_if_the_body_keeps_them_apart(out, apart):
    body = f"bias = MatMul(a, w0)  h = Add(q, bias)  {scan(out)}  y = MatMul(m, w1)"
    compiled = Compiled(graph(body, "float[1,5,8] a, float[Q,5,8] q"))
    assert compiled.manifest.chunking.exact == apart
    compiled.check_lengths([(1, 5), (1, 1)])
