"""Small attention graphs with no cache, and float64 references that know nothing of ortkv."""

from functools import cache

import numpy as np

import ortkv
from tools.graphs.build import parse

HEADS, KEY_HEADS, WIDTH, FEATURES = 4, 2, 6, 8
WINDOW = 24
SCALE = WIDTH**-0.5
SLOPES = np.float32([0.3, 0.1, 0.03, 0.01]).reshape(1, HEADS, 1, 1)
FREQUENCIES = np.float32([1, 0.3, 0.1] * 2)
_rng = np.random.default_rng(0)
WEIGHTS = {
    name: _rng.normal(0, 0.5, (FEATURES, heads * WIDTH)).astype(np.float32)
    for name, heads in (("wq", HEADS), ("wk", KEY_HEADS), ("wv", KEY_HEADS))
}
_CONSTANTS = {
    "split": np.int64([0, 0, -1, WIDTH]),
    "copies": np.int64([1, 1, HEADS // KEY_HEADS, 1, 1]),
    "joined": np.int64([0, HEADS, -1, WIDTH]),
    "axis_1": np.int64([1]),
    "axis_2": np.int64([2]),
    "axes_1_2": np.int64([1, 2]),
    "halves": np.int64([WIDTH // 2] * 2),
    "zero": np.int64(0),
    "one": np.int64(1),
    "scale": np.float32(SCALE),
    "hidden": np.float32(np.finfo(np.float32).min),
    "shown": np.float32(0),
    "slopes": SLOPES,
    "frequencies": FREQUENCIES,
}


def _heads(name, source):
    return f"""
        {name}_flat = MatMul({source}, w{name})
        {name}_split = Reshape({name}_flat, split)
        {name} = Transpose<perm=[0, 2, 1, 3]>({name}_split)"""


def _rotated(x):
    return f"""
        {x}_a, {x}_b = Split<axis=3>({x}, halves)
        {x}_n = Neg({x}_b)
        {x}_t = Concat<axis=3>({x}_n, {x}_a)
        {x}_c = Mul({x}, cos)
        {x}_s = Mul({x}_t, sin)
        {x}r = Add({x}_c, {x}_s)"""


def _attention(q, k, bias=None):
    text = ""
    for x in (k, "v"):
        text += f"""
            {x}_5 = Unsqueeze({x}, axis_2)
            {x}_copied = Expand({x}_5, copies)
            {x}_all = Reshape({x}_copied, joined)"""
    return f"""{text}
        turned = Transpose<perm=[0, 1, 3, 2]>({k}_all)
        product = MatMul({q}, turned)
        scaled = Mul(product, scale)
        scores = {f"Add(scaled, {bias})" if bias else "Identity(scaled)"}
        shares = Softmax<axis=-1>(scores)
        mixed = MatMul(shares, v_all)
        y = Transpose<perm=[0, 2, 1, 3]>(mixed)"""


def _build(signature, body, **constants):
    return parse(f"model {signature} {{ {body} }}", stock=WEIGHTS | _CONSTANTS | constants)


def field_model(masked=False, anchors="A"):
    """Points attend to a set of anchors. `bias` hides or weighs each anchor."""
    bias = f"float[B, {anchors}] bias," * masked
    body = _heads("q", "points") + _heads("k", "anchors") + _heads("v", "anchors")
    body += "\nkey_bias = Unsqueeze(bias, axes_1_2)" * masked
    return _build(
        f"(float[B, {anchors}, 8] anchors, {bias} float[B, Q, 8] points) => (float[B, Q, 4, 6] y)",
        body + _attention("q", "k", "key_bias" if masked else None),
    )


def decoder_model(window=1 << 20):
    """Grouped-query attention with RoPE, ALiBi, a sliding window and a padding mask."""
    body = _heads("q", "x") + _heads("k", "x") + _heads("v", "x")
    body += """
        shape = Shape(x)
        length = Gather(shape, one)
        columns = Range(zero, length, one)
        rows = Unsqueeze(columns, axis_1)
        places = Cast<to=1>(rows)
        angles = Mul(places, frequencies)
        cos = Cos(angles)
        sin = Sin(angles)
        causal = LessOrEqual(columns, rows)
        distance = Sub(rows, columns)
        near = Less(distance, window)
        real = Cast<to=9>(mask)
        real_keys = Unsqueeze(real, axes_1_2)
        banded = And(causal, near)
        visible = And(banded, real_keys)
        masking = Where(visible, shown, hidden)
        far = Cast<to=1>(distance)
        penalty = Mul(far, slopes)
        bias = Sub(masking, penalty)"""
    return _build(
        "(float[B, L, 8] x, int64[B, L] mask) => (float[B, L, 4, 6] y)",
        body + _rotated("q") + _rotated("k") + _attention("qr", "kr", "bias"),
        window=np.int64(window),
    )


@cache
def bundle(kind, target="onnxruntime"):
    sequence = {"x": 1, "mask": 1}
    model, roles = {
        "field": lambda: (field_model(), {"query": ["points"]}),
        "fixed field": lambda: (field_model(anchors=40), {"query": ["points"]}),
        "masked field": lambda: (field_model(masked=True), {"query": ["points"]}),
        "decoder": lambda: (decoder_model(), {"grow": sequence}),
        "windowed": lambda: (decoder_model(WINDOW), {"grow": sequence}),
        "prefix": lambda: (decoder_model(), {"split": sequence, "anchors": 8}),
    }[kind]()
    return ortkv.optimize(model, **roles, target=target, check=False)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def project(x, name):
    heads = (x.astype(np.float64) @ WEIGHTS[f"w{name}"]).reshape(*x.shape[:2], -1, WIDTH)
    return heads.transpose(0, 2, 1, 3)


def attend(q, k, v, bias=0.0):
    k, v = (np.repeat(x, HEADS // KEY_HEADS, 1) for x in (k, v))
    scores = q @ k.transpose(0, 1, 3, 2) * SCALE + bias
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    return (shares / shares.sum(-1, keepdims=True) @ v).transpose(0, 2, 1, 3)


def rotate(x):
    angles = np.arange(x.shape[2])[:, None] * FREQUENCIES.astype(np.float64)
    first, second = np.split(x, 2, 3)
    return x * np.cos(angles) + np.concatenate([-second, first], 3) * np.sin(angles)


def decode(x, mask, old, held, window=1 << 20):
    """Rows from `old` on, where of the earlier rows each key head sees only those in `held`."""
    length = x.shape[1]
    kept = np.zeros((len(x), KEY_HEADS, length), bool)
    kept[..., old:] = True
    np.put_along_axis(kept, held, True, 2)
    distance = np.arange(old, length)[:, None] - np.arange(length)
    visible = np.repeat(kept & (mask[:, None] > 0), HEADS // KEY_HEADS, 1)[:, :, None]
    bias = np.where(visible & (distance >= 0) & (distance < window), -SLOPES * distance, -1e30)
    q, k = rotate(project(x, "q")), rotate(project(x, "k"))
    return attend(q[:, :, old:], k, project(x, "v"), bias)


def held(session, cache, role):
    """A tensor of the first attention."""
    return cache.tensors()[getattr(session.manifest.attention[0], role)]


def rows_of(kept, keys):
    """Where each kept key lies among `keys`."""
    gaps = np.abs(kept[:, :, :, None] - keys[:, :, None]).sum(-1)
    assert gaps.min(-1).max() < 1e-4
    return gaps.argmin(-1)
