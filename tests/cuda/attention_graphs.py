"""One layer of attention with no cache, in each of the forms that the CUDA target tells apart."""

import numpy as np
from support.graphs import in_float16

from tools.graphs.build import parse, random_weights

FEATURES, HEADS, WINDOW = 16, 4, 5
LOWEST = float(np.finfo(np.float32).min)

# Each makes `masked` from the scores `s`, and from `keys_in` or `pairs_in`, which are 0 or 1.
FIXED_MASKS = {
    "none": "masked = Identity(s)",
    "added by key": "b = Where(keys_in, nought, fill)  masked = Add(s, b)",
    "replaced by key": "masked = Where(keys_in, s, fill)",
    "added by pair": "b = Where(pairs_in, nought, fill)  masked = Add(s, b)",
    "replaced by pair": "masked = Where(pairs_in, s, fill)",
    "weighed by head": "f = Cast<to=1>(keys_in)  b = Mul(f, slopes)  masked = Add(s, b)",
}
# From `causal`, `near`, `distance` and the padding mask `keys_in`.
GROWING_MASKS = {
    "causal": "b = Where(causal, nought, fill)  masked = Add(s, b)",
    "padded": "seen = And(causal, keys_in)  b = Where(seen, nought, fill)  masked = Add(s, b)",
    "windowed": """band = And(causal, near)  seen = And(band, keys_in)
        b = Where(seen, nought, fill)  masked = Add(s, b)""",
    "replaced": "seen = And(causal, keys_in)  masked = Where(seen, s, fill)",
    "alibi": """far = Cast<to=1>(columns)  penalty = Mul(far, slopes)  biased = Add(s, penalty)
        b = Where(causal, nought, fill)  masked = Add(biased, b)""",
}
_KEYS_IN = "real = Cast<to=9>(mask)  keys_in = Unsqueeze(real, axes_1_2)\n"
_POSITIONS = """
    shape = Shape(x)  length = Gather(shape, one)  columns = Range(zero, length, one)
    rows = Unsqueeze(columns, axis_1)  causal = LessOrEqual(columns, rows)
    distance = Sub(rows, columns)  near = Less(distance, window)
"""


def fixed(mask="none", anchor_batch="B", **options):
    """`points` attend to `anchors`. `mask` is [batch, anchors], and `pairs` has a row a point."""
    text, inputs = FIXED_MASKS[mask], f"float[{anchor_batch},A,16] anchors, float[B,Q,16] points"
    if "keys_in" in text:
        text, inputs = _KEYS_IN + text, f"{inputs}, int64[B,A] mask"
    if "pairs_in" in text:
        text, inputs = "pairs_in = Cast<to=9>(pairs)\n" + text, f"{inputs}, int64[B,1,Q,A] pairs"
    roles = {"query": ["points", "pairs"] if "pairs_in" in text else ["points"]}
    return _layer(inputs, "points", "anchors", text, **options), roles


def growing(mask="causal", **options):
    text, inputs, roles = _POSITIONS + GROWING_MASKS[mask], "float[B,T,16] x", {"x": 1}
    if "keys_in" in text:
        text, inputs, roles = _KEYS_IN + text, f"{inputs}, int64[B,T] mask", roles | {"mask": 1}
    return _layer(inputs, "x", "x", text, **options), {"grow": roles}


def _layer(
    inputs,
    asking,
    asked,
    masking,
    key_heads=2,
    width=8,
    fill=-1e4,
    half=False,
    clear=False,
    pool=False,
    window=WINDOW,
    cap=None,
):
    body = ""
    for name, source in ("q", asking), ("k", asked), ("v", asked):
        body += f"""{name}1 = MatMul({source}, w{name})  {name}2 = Reshape({name}1, split)
            {name} = Transpose<perm=[0,2,1,3]>({name}2)\n"""
    for name in "kv":
        body += f"""{name}3 = Unsqueeze({name}, axis_2)  {name}4 = Expand({name}3, copies)
            {name}5 = Reshape({name}4, joined)\n"""
    cleared = "bad = IsNaN(p)  kept = Where(bad, nought, p)" if clear else "kept = Identity(p)"
    capping = "share = Div(scaled, cap)  bent = Tanh(share)  s = Mul(bent, cap)"
    body += f"""turned = Transpose<perm=[0,1,3,2]>(k5)  product = MatMul(q, turned)
        scaled = Mul(product, scale)  {capping if cap else "s = Identity(scaled)"}
        {masking}  p = Softmax<axis=-1>(masked)  {cleared}
        o = MatMul(kept, v5)  back = Transpose<perm=[0,2,1,3]>(o)  flat = Reshape(back, merged)
        {"y1" if pool else "y"} = MatMul(flat, wo)"""
    body += "y = MaxPool<kernel_shape=[1]>(y1)" * pool
    sizes = {"wq": HEADS, "wk": key_heads, "wv": key_heads}
    weights = random_weights(
        wo=(HEADS * width, FEATURES), **{n: (FEATURES, h * width) for n, h in sizes.items()}
    )
    integers = {
        "zero": 0,
        "one": 1,
        "window": window,
        "axis_1": [1],
        "axis_2": [2],
        "axes_1_2": [1, 2],
    }
    shapes = {"split": [0, 0, -1, width], "joined": [0, HEADS, -1, width], "merged": [0, 0, -1]}
    numbers = {"scale": width**-0.5, "fill": fill, "nought": 0.0, "cap": cap or 0.0}
    others = {
        "copies": [1, 1, HEADS // key_heads, 1, 1],
        "slopes": np.float32([2, 1, 0.5, 0.25]).reshape(1, HEADS, 1, 1),
    }
    text = f"layer ({inputs}) => (float[B,R,16] y) {{ {body} }}"
    model = parse(text, weights, stock=integers | shapes | numbers | others)
    return in_float16(model) if half else model


def feeds_for(model, seed=0, **lengths):
    """Masks hide a third of the keys, and all of them from the last of the batch."""
    rng, feeds = np.random.default_rng(seed), {}
    for value in model.graph.input:
        kind = value.type.tensor_type
        shape = [dim.dim_value or lengths[dim.dim_param] for dim in kind.shape.dim]
        if value.name in ("mask", "pairs"):
            feeds[value.name] = np.int64(rng.random(shape) > 1 / 3)
            feeds[value.name][-1] = 0
        else:
            feeds[value.name] = rng.normal(size=shape).astype(
                "f2" if kind.elem_type == 10 else "f4"
            )
    return feeds
