"""Small graphs with no cache, one for each mode, and the original's answers for them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import onnxruntime
from onnx import ModelProto

import ortkv
from tools.graphs import oracle
from tools.graphs.build import parse, random_weights
from tools.graphs.oracle import Feeds

Example = Callable[..., ModelProto]


def field(seed: int = 0) -> ModelProto:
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
    return parse(text, random_weights(seed, wq=(4, 8), wk=(4, 8), wv=(4, 8)))


def field_feeds(
    points: int = 7, probes: int = 3, anchors: int = 5, batch: int = 2, seed: int = 1
) -> tuple[Feeds, Feeds]:
    """The anchors, and the queries."""
    rng = np.random.default_rng(seed)
    shapes = {
        "anchors": (anchors, 4),
        "points": (points, 4),
        "gain": (points, 1),
        "probes": (probes, 4),
    }
    feeds = {n: rng.normal(size=(batch, *s)).astype(np.float32) for n, s in shapes.items()}
    return {"anchors": feeds.pop("anchors")}, feeds


def lookup() -> ModelProto:
    """Integer queries, and an anchor that has a default."""
    text = """lookup (float[4] shift, float[4] scale, int64[Q] ids) => (float[Q, 4] y)
        <float[4] scale = {1, 2, 3, 4}> {
        rows = Gather(table, ids)
        factor = Mul(shift, scale)
        y = Mul(rows, factor)
    }"""
    return parse(text, random_weights(table=(6, 4)))


def coupled() -> ModelProto:
    """Each query adds up those before it, so they cannot run in chunks."""
    text = """coupled (float[A, 4] anchors, float[Q, 4] points) => (float[Q, A] y) {
        keys = MatMul(anchors, w)
        turned = Transpose(keys)
        scores = MatMul(points, turned)
        [across_queries] y = CumSum(scores, rows)
    }"""
    return parse(text, random_weights(w=(4, 4)) | {"rows": 0})


def table() -> ModelProto:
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
    return parse(text, random_weights(w=(4, 8), wk=(8, 8)))


def table_feeds(known: int = 6, new: int = 4, seed: int = 1) -> Feeds:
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


def decoder(layers: int = 2) -> ModelProto:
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
    return parse(text, random_weights(0, **weights, **tables))


def tokens(length: int, batch: int = 2, seed: int = 1) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, VOCABULARY, (batch, length))


ROLES: dict[Example, dict[str, Any]] = {
    field: {"query": ["points", "gain", "probes"]},
    lookup: {"query": ["ids"]},
    coupled: {"query": ["points"]},
    table: {"split": {"rows": 0}},
    decoder: {"grow": {"ids": 1}},
}


@cache
def bundle(graph: Example) -> ortkv.Bundle:
    return ortkv.optimize(graph(), check=False, **ROLES[graph])


def session(graph: Example, **options: Any) -> ortkv.Session:
    return ortkv.Session(bundle(graph), threads=1, **options)


@cache
def original(graph: Example) -> onnxruntime.InferenceSession:
    return oracle.original(graph(), optimize=True)


def expected(graph: Example, *feeds: Feeds) -> Feeds:
    return oracle.answers(original(graph), {n: x for part in feeds for n, x in part.items()})


def assert_same(actual: Feeds | list[np.ndarray], wanted: Feeds) -> None:
    oracle.assert_close(actual, wanted, 1e-5)


def slice_mixer(layers: int = 4, width: int = 64, heads: int = 4, slices: int = 32) -> ModelProto:
    """Points that are summed into a few slices, which attend to each other, as in Transolver."""
    size, shapes = width // heads, {"lift": (3, width), "drop": (width, 4)}
    body = "x0 = MatMul(points, lift)"
    for n in range(layers):
        body += _MIXER_LAYER.replace("#", str(n)).replace("next", f"x{n + 1}")
        shapes |= {f"{name}{n}": (width, width) for name in ("to_keys", "to_values", "to_out")}
        shapes |= {f"to_slices{n}": (size, slices), f"to_mixed{n}": (size, size)}
        shapes |= {f"up{n}": (width, 4 * width), f"down{n}": (4 * width, width)}
    constants = {"ones": np.ones(width, np.float32), "small": 0.01, "rows": [1]}
    constants |= {"by_head": [0, 0, heads, size], "flat": [0, 0, width]}
    return parse(
        f"""mixer (float[1, N, 3] points) => (float[1, N, 4] field) {{
            {body} field = MatMul(x{layers}, drop)
        }}""",
        random_weights(**shapes) | constants,
    )


_MIXER_LAYER = """
    normed# = LayerNormalization(x#, ones)
    k# = MatMul(normed#, to_keys#)  keys# = Reshape(k#, by_head)
    v# = MatMul(normed#, to_values#)  split# = Reshape(v#, by_head)
    values# = Transpose<perm=[0,2,1,3]>(split#)
    logits# = MatMul(keys#, to_slices#)  weights# = Softmax(logits#)
    mass# = ReduceSum(weights#, rows)  safe# = Add(mass#, small)  shares# = Div(weights#, safe#)
    gathering# = Transpose<perm=[0,2,3,1]>(shares#)  tokens# = MatMul(gathering#, values#)
    asked# = MatMul(tokens#, to_mixed#)  columns# = Transpose<perm=[0,1,3,2]>(tokens#)
    scores# = MatMul(asked#, columns#)  chosen# = Softmax(scores#)
    mixed# = MatMul(chosen#, tokens#)
    spreading# = Transpose<perm=[0,2,1,3]>(weights#)  back# = MatMul(spreading#, mixed#)
    turned# = Transpose<perm=[0,2,1,3]>(back#)  joined# = Reshape(turned#, flat)
    out# = MatMul(joined#, to_out#)  middle# = Add(x#, out#)
    again# = LayerNormalization(middle#, ones)  wide# = MatMul(again#, up#)  active# = Gelu(wide#)
    narrow# = MatMul(active#, down#)  next = Add(middle#, narrow#)
"""
