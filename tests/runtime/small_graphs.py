"""Small graphs with no cache, one for each mode, and the original's answers for them."""

from functools import cache

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort

import ortkv


def build(text, seed=0, **weights):
    """Parse a graph, and give it random weights of these shapes."""
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 20]>\n' + text)
    rng = np.random.default_rng(seed)
    for name, shape in weights.items():
        values = rng.normal(0, shape[0] ** -0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def field(seed=0):
    """Points attend to anchors. `points` and `gain` share rows, and `probes` has its own."""
    text = """field (float[B, A, 4] anchors, float[B, Q, 4] points, float[B, Q, 1] gain,
        float[B, R, 4] probes)
        => (float[B, N, 8] joined, float[B, R, 8] probed, float[B, 1, 8] mean)
        <int64[1] one = {1}> {
        keys = MatMul(anchors, wk)
        values = MatMul(anchors, wv)
        turned = Transpose<perm=[0, 2, 1]>(keys)
        scaled = Mul(points, gain)
        tokens = Concat<axis=1>(anchors, scaled)
        asked = MatMul(tokens, wq)
        scores = MatMul(asked, turned)
        shares = Softmax<axis=-1>(scores)
        joined = MatMul(shares, values)
        mean = ReduceMean(values, one)
        lifted = MatMul(probes, wq)
        probed = Mul(lifted, mean)
    }"""
    return build(text, seed, wq=(4, 8), wk=(4, 8), wv=(4, 8))


def field_feeds(points=7, probes=3, anchors=5, batch=2, seed=1):
    rng = np.random.default_rng(seed)
    shapes = {
        "anchors": (anchors, 4),
        "points": (points, 4),
        "gain": (points, 1),
        "probes": (probes, 4),
    }
    feeds = {n: rng.normal(size=(batch, *s)).astype(np.float32) for n, s in shapes.items()}
    return {"anchors": feeds.pop("anchors")}, feeds


def lookup():
    """Integer queries, and an anchor that has a default."""
    text = """lookup (float[4] shift, float[4] scale, int64[Q] ids) => (float[Q, 4] y)
        <float[4] scale = {1, 2, 3, 4}> {
        rows = Gather(table, ids)
        factor = Mul(shift, scale)
        y = Mul(rows, factor)
    }"""
    return build(text, table=(6, 4))


def coupled():
    """Queries are normalised against each other, so they cannot run in chunks."""
    text = """coupled (float[A, 4] anchors, float[Q, 4] points) => (float[Q, A] y) {
        keys = MatMul(anchors, w)
        turned = Transpose(keys)
        scores = MatMul(points, turned)
        [across_queries] y = Softmax<axis=0>(scores)
    }"""
    return build(text, w=(4, 4))


def table():
    """The first rows have labels. Every row is halved if any is huge, which needs a guard."""
    text = """table (float[N, 4] rows, float[A, 8] labels) => (float[N, 8] y)
        <int64[1] zero = {0}, float limit = {1000}, float half = {0.5}, float one = {1}> {
        largest = ReduceMax<keepdims=0>(rows)
        huge = Greater(largest, limit)
        factor = Where(huge, half, one)
        scaled = Mul(rows, factor)
        lifted = MatMul(scaled, w)
        hidden = Tanh(lifted)
        count = Shape<start=0, end=1>(labels)
        known = Slice(hidden, zero, count, zero)
        keys = MatMul(known, wk)
        turned = Transpose(keys)
        scores = MatMul(hidden, turned)
        shares = Softmax<axis=-1>(scores)
        y = MatMul(shares, labels)
    }"""
    return build(text, w=(4, 8), wk=(8, 8))


def table_feeds(known=6, new=4, seed=1):
    rng = np.random.default_rng(seed)
    shapes = {"rows": (known + new, 4), "labels": (known, 8)}
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


_LAYER = """
    q{i} = MatMul(x{i}, wq{i})
    k{i} = MatMul(x{i}, wk{i})
    v{i} = MatMul(x{i}, wv{i})
    qs{i} = Reshape(q{i}, heads)
    ks{i} = Reshape(k{i}, heads)
    vs{i} = Reshape(v{i}, heads)
    qh{i} = Transpose<perm=[0, 2, 1, 3]>(qs{i})
    kh{i} = Transpose<perm=[0, 2, 3, 1]>(ks{i})
    vh{i} = Transpose<perm=[0, 2, 1, 3]>(vs{i})
    scores{i} = MatMul(qh{i}, kh{i})
    masked{i} = Where(visible, scores{i}, never)
    shares{i} = Softmax<axis=-1>(masked{i})
    mixed{i} = MatMul(shares{i}, vh{i})
    back{i} = Transpose<perm=[0, 2, 1, 3]>(mixed{i})
    flat{i} = Reshape(back{i}, merged)
    total{i} = Add(x{i}, flat{i})
    x{j} = Tanh(total{i})
"""
VOCABULARY, POSITIONS = 11, 300


def decoder(layers=2):
    """A causal decoder with learned positions."""
    text = f"""decoder (int64[B, T] ids) => (float[B, T, {VOCABULARY}] logits)
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] first = {{0}}, int64[1] second = {{1}},
         int64[4] heads = {{0, 0, 2, 4}}, int64[3] merged = {{0, 0, 8}}, float never = {{-inf}}> {{
        shape = Shape(ids)
        length = Gather(shape, one)
        positions = Range(zero, length, one)
        columns = Unsqueeze(positions, first)
        lines = Unsqueeze(positions, second)
        visible = LessOrEqual(columns, lines)
        words = Gather(embedding, ids)
        places = Gather(placement, positions)
        x0 = Add(words, places)
        {"".join(_LAYER.format(i=i, j=i + 1) for i in range(layers))}
        logits = MatMul(x{layers}, out)
    }}"""
    weights = {f"w{kind}{i}": (8, 8) for i in range(layers) for kind in "qkv"}
    tables = {"embedding": (VOCABULARY, 8), "placement": (POSITIONS, 8), "out": (8, VOCABULARY)}
    return build(text, **weights, **tables)


def tokens(length, batch=2, seed=1):
    return np.random.default_rng(seed).integers(0, VOCABULARY, (batch, length))


ROLES = {
    field: {"query": ["points", "gain", "probes"]},
    lookup: {"query": ["ids"]},
    coupled: {"query": ["points"]},
    table: {"split": {"rows": 0}},
    decoder: {"grow": {"ids": 1}},
}


@cache
def bundle(graph):
    return ortkv.optimize(graph(), check=False, **ROLES[graph])


def session(graph, **options):
    return ortkv.Session(bundle(graph), threads=1, **options)


@cache
def original(graph):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(graph().SerializeToString(), options)


def expected(graph, *feeds):
    merged = {name: array for part in feeds for name, array in part.items()}
    names = [output.name for output in original(graph).get_outputs()]
    return dict(zip(names, original(graph).run(None, merged), strict=True))


def assert_same(actual, wanted):
    """Dicts of outputs, or a list against a dict, within 1e-5 of each one's largest value."""
    if isinstance(actual, list):
        actual = dict(zip(wanted, actual, strict=True))
    assert list(actual) == list(wanted)
    for name, value in wanted.items():
        tolerance = 1e-5 * np.abs(value).max(initial=0)
        np.testing.assert_allclose(actual[name], value, 0, tolerance, err_msg=name, strict=True)
