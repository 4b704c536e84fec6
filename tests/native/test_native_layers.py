"""The attention, rotary and linear kernels against float64, at each instruction set."""

import functools
import math
import os

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper
from support.native import INSTRUCTION_SETS, cpu_library, open_session

from tools.graphs.build import node_model

pytestmark = pytest.mark.parametrize("isa", INSTRUCTION_SETS)

SCALE = 0.3
LOWEST = np.finfo(np.float32).min
WIDTHS = [1, 3, 8, 16, 17, 24, 32, 48, 64, 100, 128]
ROWS = [1, 1, 2, 3, 5, 8, 11, 13, 17, 33, 64, 70]


@functools.cache
def session(isa, op_type, types, threads, attributes):
    feeds = {name: np.zeros(0, dtype) for name, dtype in types}
    model = node_model(op_type, feeds, {"Y": np.dtype("f4")}, **dict(attributes))
    if op_type.endswith("Attention"):
        ports = ("Q", "K", "V", "bias", "K_new", "V_new", "length", "shown")
        model.graph.node[0].input[:8] = [port if port in feeds else "" for port in ports]
        model.graph.node[0].input[8:] = ["last"] * ("last" in feeds)
    return open_session(model, cpu_library(isa), isa=isa, threads=threads)


def run(isa, op_type, feeds, threads=1, **attributes):
    attributes = attributes or {"scale": SCALE}
    types = tuple((name, x.dtype) for name, x in feeds.items())
    runner = session(isa, op_type, types, threads, tuple(attributes.items()))
    return runner.run(None, feeds)[0]


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5)


def attention(q, k, v, bias=0.0, shown=True, cap=None):
    """q is [B, Lq, H, D], k and v are [B, Hk, Lk, *]. Rows that see nothing give zeros."""
    k, v = (
        np.repeat(x.astype(np.float64), q.shape[2] // (x.shape[1] or 1), axis=1) for x in (k, v)
    )
    scores = SCALE * q.transpose(0, 2, 1, 3) @ k.transpose(0, 1, 3, 2)
    scores = np.where(shown, cap * np.tanh(scores / cap) if cap else scores, 0) + bias
    weights = np.exp(scores - scores.max(axis=3, keepdims=True, initial=LOWEST))
    totals = weights.sum(axis=3, keepdims=True)
    return (weights / np.where(totals == 0, 1, totals) @ v).transpose(0, 2, 1, 3)


def cached_feeds(q, k, v, bias=None, past=None, spare=3):
    """With `past`, the later rows come as K_new and V_new, and the buffers have spare rows."""

    def buffer(x):
        return np.pad(x[:, :, :past], [(0, 0), (0, 0), (0, spare), (0, 0)], constant_values=np.nan)

    feeds = {"Q": q, "K": k, "V": v}
    if bias is not None:
        feeds["bias"] = bias.astype(np.float32)
    if past is not None:
        feeds |= {"K": buffer(k), "V": buffer(v)}
        feeds |= {"K_new": k[:, :, past:].copy(), "V_new": v[:, :, past:].copy()}
        feeds |= {"length": np.array(past)} if spare else {}
    return feeds


def attend(isa, *operands, threads=1, **layout):
    return run(isa, "CachedAttention", cached_feeds(*operands, **layout), threads)


def tensors(rows, keys, d=16, dv=16, batch=1, kv_batch=1, kv_heads=1, group=1, seed=0):
    rng = np.random.default_rng(seed)
    q = normal(rng, batch, rows, kv_heads * group, d)
    return q, normal(rng, kv_batch, kv_heads, keys, d), normal(rng, kv_batch, kv_heads, keys, dv)


def random_tensors(rng, shared_batch):
    batch, kv_heads, group = rng.integers(1, [3, 3, 4])
    keys = rng.choice([1, 2, 63, 64, 65, 150, 600])
    d, dv = rng.choice(WIDTHS, 2)
    kv_batch = 1 if shared_batch else batch
    return tensors(rng.choice(ROWS), keys, d, dv, batch, kv_batch, kv_heads, group, seed=rng)


def random_bias(rng, shape):
    kind = rng.choice(["none", "dense", "by key", "causal", "padded"])
    if kind == "none":
        return None
    if kind == "dense":
        return normal(rng, *(rng.choice([1, size]) for size in shape))
    batch, heads, rows, keys = shape
    if kind == "by key":
        bias = normal(rng, rng.choice([1, batch]), rng.choice([1, heads]), 1, keys)
        bias[..., : rng.integers(keys)] = rng.choice([-np.inf, LOWEST, -1e30])
        return bias
    column = np.arange(keys)
    visible = (column <= np.arange(rows)[:, None] + keys - rows)[None, None]
    if kind == "padded":
        visible = visible & (column >= rng.integers(keys + 1, size=(batch, 1, 1, 1)))
    return np.where(visible, 0, rng.choice([-np.inf, LOWEST]))


def test_attention(isa):
    for seed in range(300):
        rng = np.random.default_rng(seed)
        q, k, v = random_tensors(rng, shared_batch=seed % 3 == 0)
        keys = k.shape[2]
        past = rng.choice([None, None, 0, keys, keys - 1, rng.integers(keys)])
        bias = random_bias(rng, (q.shape[0], q.shape[2], q.shape[1], keys))
        y = attend(isa, q, k, v, bias, past=past, spare=rng.choice([0, 5]))
        assert_close(y, attention(q, k, v, 0.0 if bias is None else bias))


def test_scores_that_are_not_shown_count_as_zero(isa):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        q, k, v = random_tensors(rng, shared_batch=seed % 3 == 0)
        shape = q.shape[0], q.shape[2], q.shape[1], k.shape[2]
        shown = rng.random([rng.choice([1, size]) for size in shape]) < rng.choice([0.1, 0.9])
        k[:, :, np.broadcast_to(~shown.any(axis=(0, 1, 2)), shape[3])] = np.nan
        bias = np.where(shown, 0, rng.choice([-3, LOWEST]))
        feeds = cached_feeds(q, k, v, bias, past=rng.choice([None, shape[3] // 2]))
        y = run(isa, "CachedAttention", {**feeds, "shown": shown})
        assert_close(y, attention(q, k, v, bias, shown))


def causal_case(rng, q, k):
    """Masks of two rows and `last`, and the whole bias and `shown` that they stand for."""
    (batch, rows, heads, _), keys = q.shape, k.shape[2]
    shape, hidden = (rng.choice([1, batch]), rng.choice([1, heads]), 2, keys), [-np.inf, LOWEST, -3]
    bias = normal(rng, *shape) * rng.integers(2)
    bias[:, :, 0, : rng.choice([0, rng.integers(keys + 1)])] = rng.choice(hidden)
    bias[:, :, 1] = rng.choice(hidden)
    last = np.arange(keys - rows, keys) if rng.random() < 0.7 else rng.integers(-3, keys + 3, rows)
    masks = {"bias": bias.astype("f4")} | ({"shown": bias > -3} if rng.random() < 0.3 else {})
    sees = np.arange(keys) <= last[:, None]
    whole = [np.where(sees, x[:, :, :1], x[:, :, 1:]) for x in masks.values()]
    return masks | {"last": last}, whole


def test_causal_attention(isa):
    for seed in range(150):
        rng = np.random.default_rng(seed)
        q, k, v = random_tensors(rng, shared_batch=seed % 3 == 0)
        masks, whole = causal_case(rng, q, k)
        feeds = cached_feeds(q, k, v, past=rng.choice([None, max(0, k.shape[2] - q.shape[1])]))
        assert_close(run(isa, "CausalAttention", feeds | masks), attention(q, k, v, *whole))
        if seed % 3 == 1:
            y = run(isa, "IntegerAttention", feeds | masks, scale=SCALE, bits=16)
            np.testing.assert_allclose(y, attention(q, k, v, *whole), atol=1e-2)


def test_causal_attention_reads_no_hidden_block(isa):
    q, k, v = tensors(300, 300)
    expected = attention(q, k, v, np.where(np.tri(300), 0, LOWEST))
    v[:, :, 256:] = np.nan
    bias = np.broadcast_to([[0], [LOWEST]], (1, 1, 2, 300))
    y = run(isa, "CausalAttention", cached_feeds(q, k, v, bias) | {"last": np.arange(300)})
    assert_close(y[:, :256], expected[:, :256])


def stored_as(dtype, x, rng):
    """Something like x as a cache would store it, and the numbers that that stands for."""
    if dtype == "float16":
        return x.astype(dtype), x.astype(dtype)
    m, e = (rng.integers(*ends, (*x.shape[:3], 1)) for ends in ((64, 128), (-13, -11)))
    whole = np.clip(np.rint(x * 40), -127, 127)
    return np.concatenate([whole, m, e], 3).astype(dtype), whole * m * 2.0**e


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_narrow_keys_and_values(isa, dtype):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        q, k, v = random_tensors(rng, shared_batch=seed % 3 == 0)
        past = rng.choice([0, k.shape[2] - 1, k.shape[2]])
        masks, whole = causal_case(rng, q, k) if seed % 2 else ({}, ())
        feeds = cached_feeds(q, k, v, past=past) | masks
        for name, x in (("K", k), ("V", v)):
            feeds[name], wide = stored_as(dtype, np.nan_to_num(feeds[name]), rng)
            x[:, :, :past] = wide[:, :, :past]
        y = run(isa, "CausalAttention" if masks else "CachedAttention", feeds, threads=2)
        assert_close(y, attention(q, k, v, *whole))


def test_capped_attention(isa):
    for seed in range(90):
        rng, cap = np.random.default_rng(seed), [0.5, 6.0, 1e4][seed // 30]
        q, k, v = random_tensors(rng, shared_batch=seed % 3 == 0)
        past = rng.choice([0, k.shape[2] - 1, k.shape[2]])
        masks, whole = causal_case(rng, q, k)
        if seed % 2:
            bias = random_bias(rng, (q.shape[0], q.shape[2], q.shape[1], k.shape[2]))
            masks, whole = ({}, ()) if bias is None else ({"bias": bias.astype("f4")}, [bias])
        feeds = cached_feeds(q, k, v, past=past) | masks
        for name, x in (("K", k), ("V", v)) if seed % 5 == 0 else ():
            feeds[name], wide = stored_as("int8", np.nan_to_num(feeds[name]), rng)
            x[:, :, :past] = wide[:, :, :past]
        y = run(isa, "CappedAttention", feeds, threads=2, scale=SCALE, cap=cap)
        assert_close(y, attention(q, k, v, *whole, cap=cap))


@pytest.mark.parametrize("rows", [1, 40])
def test_a_cap_bounds_infinite_scores_and_keeps_nan(isa, rows):
    q, k, v = tensors(rows + 1, 70, d=1)
    k[:, :, :2], q[:, 0] = [[np.inf], [-np.inf]], np.nan
    y = run(isa, "CappedAttention", cached_feeds(q, k, v), scale=SCALE, cap=2.0)
    assert_close(y, attention(q, k, v, cap=2.0))
    with pytest.raises(Exception, match="cap must be positive"):
        run(isa, "CappedAttention", cached_feeds(q, k, v), scale=SCALE, cap=0.0)


@pytest.mark.parametrize(("rows", "keys"), [(2, 70), (2, 700), (40, 70)])
@pytest.mark.parametrize(
    ("blind", "unseeing", "undefined"), [(0, 0, np.nan), (1, np.nan, np.nan), (2, 0, 0)]
)
def test_rows_with_no_weights(isa, rows, keys, blind, unseeing, undefined):
    q, k, v = tensors(rows, keys)
    bias = np.zeros((1, 1, rows, keys))
    expected = attention(q, k, v)
    bias[:, :, 0], q[:, 1] = -np.inf, np.nan
    expected[:, 0], expected[:, 1] = unseeing, undefined
    feeds = cached_feeds(q, k, v, bias)
    assert_close(run(isa, "CachedAttention", feeds, 2, scale=SCALE, blind=blind), expected)


def test_many_small_problems(isa):
    q, k, v = tensors(14, 14, batch=301, kv_batch=301, kv_heads=2)
    assert_close(attend(isa, q, k, v, threads=2), attention(q, k, v))


@pytest.mark.parametrize("hidden", [-np.inf, LOWEST])
def test_prefill_skips_hidden_blocks(isa, hidden):
    q, k, v = tensors(300, 300, group=3)
    bias = np.where(np.tri(300), 0, hidden)[None, None]
    expected = attention(q, k, v, bias)
    v[:, :, 256:] = np.nan  # Reaches the early rows unless the last block is skipped for them.
    y = attend(isa, q, k, v, bias, past=0)
    assert_close(y[:, :256], expected[:, :256])


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("keys", [70, 700])
class TestSpecialValues:
    def test_nan_reaches_only_what_depends_on_it(self, isa, rows, keys):
        for which in range(3):
            q, k, v = inputs = tensors(rows, keys, kv_heads=2)
            inputs[which][0, 0, -1, 3] = np.nan
            expected = attention(q, k, v)
            assert 0 < np.isnan(expected).sum() < expected.size
            assert_close(attend(isa, q, k, v, past=keys - 1), expected)

    @pytest.mark.parametrize("around", [0, -np.inf, LOWEST])
    def test_nan_in_the_bias(self, isa, rows, keys, around):
        q, k, v = tensors(rows, keys)
        bias = np.full((1, 1, rows, keys), around, np.float32)
        bias[..., 0], bias[0, 0, 0, 66] = 0, np.nan
        y = attend(isa, q, k, v, bias, past=keys - 1)
        assert_close(y, attention(q, k, v, bias))

    def test_everything_hidden(self, isa, rows, keys):
        q, k, v = tensors(rows, keys)
        assert not attend(isa, q, k, v, np.full((1, 1, 1, keys), -np.inf), past=5).any()

    @pytest.mark.parametrize("rise", [-64, -0.1, 0.01, 0.05, 0.2, 64])
    def test_scores_that_rise_or_fall(self, isa, rows, keys, rise):
        q, k, v = tensors(rows, keys)
        bias = np.arange(keys, dtype=np.float32)[None, None, None] * rise
        assert_close(attend(isa, q, k, v, bias), attention(q, k, v, bias))


@pytest.mark.parametrize(
    "sizes",
    [{"rows": 0}, {"keys": 0}, {"d": 0}, {"dv": 0}, {"batch": 0, "kv_batch": 0}, {"kv_heads": 0}],
    ids=str,
)
def test_empty_axes(isa, sizes):
    q, k, v = tensors(**{"rows": 3, "keys": 5} | sizes)
    assert_close(attend(isa, q, k, v), attention(q, k, v))
    assert_close(attend(isa, q, k, v, past=0), attention(q, k, v))


@pytest.mark.parametrize("rows", [1, 200])
def test_same_bits_at_any_thread_count(isa, rows):
    q, k, v = tensors(rows, 1500, d=32, dv=32, kv_heads=2, group=2)
    results = [attend(isa, q, k, v, past=99, threads=threads) for threads in (1, 2, 5)]
    assert len({result.tobytes() for result in results}) == 1
    assert_close(results[0], attention(q, k, v))


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary(isa, interleaved):
    for seed in range(80):
        rng = np.random.default_rng(seed)
        shape = (rng.integers(1, 3), rng.choice([0, 1, 7, 150]), rng.integers(1, 4))
        rotated = rng.choice([0, 2, 6, 16, 24, 32, 42, 64, 128])
        x = normal(rng, *shape, rotated + rng.choice([0, 0, 5]))
        widths = rng.permutation([rotated, rng.choice([rotated] * 4 + [1])])
        cos, sin = (normal(rng, *(rng.choice([1, n]) for n in shape), width) for width in widths)

        half, expected = rotated // 2, x.astype(np.float64)
        first, second = np.s_[..., :half], np.s_[..., half:rotated]
        if interleaved:
            first, second = np.s_[..., 0:rotated:2], np.s_[..., 1:rotated:2]
        turned = np.empty((*shape, rotated))
        turned[first], turned[second] = -x[second], x[first]
        expected[..., :rotated] = expected[..., :rotated] * cos + turned * sin
        feeds = {"X": x, "Cos": cos, "Sin": sin}
        assert_close(run(isa, "Rotary", feeds, threads=2, interleaved=interleaved), expected)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


ACTIVATIONS = [
    lambda x: x,
    lambda x: np.maximum(x, 0),
    lambda x: x * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))) / 2,
    lambda x: x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
    lambda x: x * sigmoid(x),
]


def linear(isa, x, weights, threads=1, activation=0, transposed=0, **added):
    """The weight is an initializer, as in a bundle, and NumPy feeds cannot be bfloat16."""
    feeds = {"X": x} | added
    attributes = {"activation": activation, "transposed": transposed}
    model = node_model("Linear", feeds, {"Y": np.dtype("f4")}, **attributes)
    ports = ("X", "W", "bias", "factor", "residual")
    model.graph.node[0].input[:] = [port if port in {*feeds, "W"} else "" for port in ports]
    model.graph.initializer.append(numpy_helper.from_array(weights, "W"))
    return open_session(model, cpu_library(isa), isa=isa, threads=threads).run(None, feeds)[0]


def test_linear(isa):
    leading = [(), (0,), (1, 1), (2,), (5,), (8,), (3, 3), (2, 53), (401,)]
    for seed in range(180):
        rng = np.random.default_rng(seed)
        k = rng.choice([0, 1, 7, 64, 65, 200, 385, 1100, 9601])
        n = rng.choice([0, 1, 9, 64, 70, 200, *[4200] * int(k < 100)])
        x, y_shape = normal(rng, *leading[seed % 9], k), (*leading[seed % 9], n)
        if "ASAN_OPTIONS" in os.environ and x.size * n > 2e7:
            continue  # These take a sanitizer a minute, and the rest have each length too.
        stored = [np.float32, np.float16, ml_dtypes.bfloat16][rng.integers(3)]
        weights = (normal(rng, k, n) / np.float32(max(k, 1) ** 0.5)).astype(stored)
        shapes = {"bias": (n,), "factor": y_shape, "residual": y_shape}
        options = {name: normal(rng, *s) for name, s in shapes.items() if rng.random() < 0.5}
        options |= {"activation": seed % 5, "transposed": int(rng.integers(2))}
        expected = x.astype(np.float64) @ weights.astype(np.float64) + options.get("bias", 0)
        expected = ACTIVATIONS[seed % 5](expected) * options.get("factor", 1)
        weights = weights.T.copy() if options["transposed"] else weights
        y = linear(isa, x, weights, **options)
        assert_close(y, expected + options.get("residual", 0))
        assert linear(isa, x, weights, threads=3, **options).tobytes() == y.tobytes()


@pytest.mark.parametrize("stored", [np.float16, ml_dtypes.bfloat16])
def test_every_narrow_weight_is_widened_exactly(isa, stored):
    weights = np.arange(1 << 16, dtype=np.uint16).view(stored)[None]
    y = linear(isa, np.ones((1, 1), "f4"), weights)
    np.testing.assert_array_equal(y, weights.astype(np.float32))


@pytest.mark.parametrize("activation", range(1, 5))
def test_activations_over_their_whole_range(isa, activation):
    x = np.float32([*np.linspace(-12, 12, 4001), 1e-20, 1e30, -1e30, np.inf, np.nan])[:, None]
    y = linear(isa, x, np.ones((1, 1), "f4"), activation=activation)
    np.testing.assert_allclose(y, ACTIVATIONS[activation](x.astype("f8")), rtol=2e-7, atol=4e-7)


def test_wrong_shapes_are_errors(isa):
    q, k, v = tensors(3, 70, batch=2, kv_batch=2, kv_heads=2, group=2)
    nodes = {
        "CachedAttention": cached_feeds(q, k, v, np.zeros((2, 4, 3, 70)), past=67),
        "Rotary": {"X": q, "Cos": q, "Sin": q},
        "Linear": {"X": k[0, 0], "W": v[0, 0].T.copy(), "bias": k[0, 0, :, 0].copy()}
        | dict.fromkeys(("factor", "residual"), np.zeros((70, 70), "f4")),
    }
    free_axes = {
        "CachedAttention": set(),
        "Rotary": {("X", 3)},
        "Linear": set(),
    }
    for op_type, feeds in nodes.items():
        attributes = {"interleaved": 0} if op_type == "Rotary" else {}
        run(isa, op_type, feeds, **attributes)
        for name, good in feeds.items():
            shapes = [(*good.shape, 2), good.shape[1:] or (0,)]
            for axis in range(good.ndim):
                if (name, axis) not in free_axes[op_type]:
                    shapes.append(np.add(good.shape, 65 * (np.arange(good.ndim) == axis)))
            for shape in shapes:
                with pytest.raises(Exception, match=r"has shape \[.*\], expected"):
                    run(isa, op_type, feeds | {name: np.zeros(shape, good.dtype)}, **attributes)
    for past in (-1, 71):
        with pytest.raises(Exception, match=f"length is {past}, expected 0 to 70"):
            run(isa, "CachedAttention", nodes["CachedAttention"] | {"length": np.array([past])})
    causal = cached_feeds(q, k, v, np.zeros((1, 1, 2, 70))) | {"last": np.arange(3)}
    for wrong in ({"last": np.arange(2)}, {"bias": np.zeros((1, 1, 1, 70), "f4")}):
        with pytest.raises(Exception, match=r"has shape \[.*\], expected"):
            run(isa, "CausalAttention", causal | wrong)
    with pytest.raises(Exception, match="one type"):
        run(isa, "CachedAttention", {"Q": q, "K": k.astype("f2"), "V": v})
    with pytest.raises(Exception, match="come together"):
        run(isa, "CachedAttention", {"Q": q, "K": k, "V": v, "K_new": k})
    with pytest.raises(Exception, match="even R"):
        run(isa, "Rotary", {"X": q, "Cos": q[..., :3], "Sin": q[..., :3]}, interleaved=0)
    with pytest.raises(Exception, match="attribute scale is missing"):
        run(isa, "CachedAttention", nodes["CachedAttention"], other=1)
