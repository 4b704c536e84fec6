"""Decoders that keep their own cache, in the forms that exporters write, and their own loop.

The loop's inputs are `kept...` and its outputs `next...`, so that no usual name gives it away.
"""

import re

import numpy as np

from tools.graphs.build import parse, random_weights
from tools.graphs.oracle import answers, assert_close, original

LAYERS, WORDS, WINDOW = 2, 11, 5
MS = "com.microsoft."
ROWS = "int64[B,N] ids, int64[B,T] mask"
_ANGLES = np.arange(64)[:, None] * 0.7 ** np.arange(8)
STOCK = {
    **{f"s{n}": n for n in range(4)},
    **{f"i{n}": [n] for n in range(4)},
    "i12": [1, 2],
    "heads": [0, 0, -1, 16],
    "flat": [0, 0, -1],
    "merged": [0, 4, -1, 16],
    "twice": [1, 1, 2, 1, 1],
    "open": 0.0,
    "low": -3e38,
    "quarter": 0.25,
    "reach": WINDOW,
    "all": [-1],
    "back": [-2],
    "end": [2**62],
    "keep": [1 - WINDOW],
    "sinks": np.float32([0, 1, 2, -1]),
    "cos": np.cos(_ANGLES, dtype="f4"),
    "sin": np.sin(_ANGLES, dtype="f4"),
    **random_weights(1, gain=(64,), biases=(192,), head=(64, WORDS)),
    **{name: 3 * x for name, x in random_weights(2, words=(WORDS, 64), places=(64, 64)).items()},
}

# `old` is the number of rows in the past. From it come `at` and `columns`, and from those the mask.
COUNTED = """
    size = Shape(ids)  new = Gather(size, s1)  total = Add(old, new)
    at = Range(old, total, s1)  columns = Range(s0, total, s1)  rows = Unsqueeze(at, i1)
"""
EMBEDDED = "tokens = Gather(words, ids)  placed = Gather(places, at)  x0 = Add(tokens, placed)"
PADDING = "flags = Cast<to=9>(mask)  real = Unsqueeze(flags, i12)"
CAUSAL = "causal = LessOrEqual(columns, rows)"
BIAS = "shown = And(causal, real)  bias = Where(shown, open, low)"
PROJECTED = "q# = MatMul(x#, wq#)  k# = MatMul(x#, wk#)  v# = MatMul(x#, wv#)"
IN_HEADS = " ".join(
    f"{n}s# = Reshape({n}#, heads)  {n}h# = Transpose<perm=[0,2,1,3]>({n}s#)" for n in "qkv"
)
JOINED = "next_k# = Concat<axis=2>(kept_k#, kh#)  next_v# = Concat<axis=2>(kept_v#, vh#)"
SHARED = " ".join(
    f"{n}5# = Unsqueeze({n}all#, i2)  {n}e# = Expand({n}5#, twice)  {n}r# = Reshape({n}e#, merged)"
    for n in "kv"
)
ATTENDED = f"""{SHARED} kt# = Transpose<perm=[0,1,3,2]>(kr#)  sc# = MatMul(qh#, kt#)
    sd# = Mul(sc#, quarter)  sm# = Add(sd#, bias)  p# = Softmax<axis=3>(sm#)  o# = MatMul(p#, vr#)
    ot# = Transpose<perm=[0,2,1,3]>(o#)  a# = Reshape(ot#, flat)"""
ALL = "kall# = Identity(next_k#)  vall# = Identity(next_v#)"
PLAIN = f"{PROJECTED} {IN_HEADS} {JOINED} {ALL} {ATTENDED}"
APART = {"k": "B,2,P,16", "v": "B,2,P,16"}
FROM_MASK = """
    sums = ReduceSum<keepdims=0>(mask, i1)  less = Sub(sums, i1)  last = Cast<to=6>(less)
    extent = Shape(mask)  length = Gather(extent, s1)  total = Cast<to=6>(length)
    x0 = Gather(words, ids)
"""


def start(past="kept_k0", axis=2, embedded=EMBEDDED, padding=PADDING, causal=CAUSAL):
    counted = f"extent = Shape({past})  old = Gather(extent, s{axis}) {COUNTED}"
    return f"{counted} {embedded} {padding} {causal} {BIAS}"


def nodes(first, layer):
    layers = (f"{layer} x{i + 1} = Add(x#, a#)".replace("#", str(i)) for i in range(LAYERS))
    return f"{first} {' '.join(layers)} logits = MatMul(x{LAYERS}, head)"


def declared(stem, pasts, length):
    ends = (f"float[{s}] {stem}_{n}{i}" for i in range(LAYERS) for n, s in pasts.items())
    return ", ".join(ends).replace("P", length)


def build(body, pasts=APART, inputs=ROWS, shared=2, opset=18, **weights):
    """Four heads of 16, which share `shared` heads of keys."""
    text = f"""g ({inputs}, {declared("kept", pasts, "P")})
        => (float[B,N,{WORDS}] logits, {declared("next", pasts, "T")}) {{ {body} }}"""
    widths = {"q": 64, "k": 16 * shared, "v": 16 * shared, "qkv": 64 + 32 * shared}
    shapes = {f"w{n}{i}": (64, width) for n, width in widths.items() for i in range(LAYERS)}
    return parse(text, weights, stock=STOCK | random_weights(**shapes), opset=opset)


def decoder(layer=PLAIN, first=None, **options):
    return build(nodes(first or start(), layer), **options)


def grouped(attributes="", more="", packed=False, **options):
    """As onnxruntime-genai's builder writes it."""
    made, given = ("t# = MatMul(x#, wqkv#)", 't#, "", ""') if packed else (PROJECTED, "q#, k#, v#")
    layer = f"""{made} a#, next_k#, next_v# = {MS}GroupQueryAttention
        <num_heads=4, kv_num_heads=2{attributes}>({given}, kept_k#, kept_v#, last, total{more})"""
    return decoder(layer, FROM_MASK, **options)


def merged(later=None, crossing=False):
    """A branch for the first call and one for the others. With an encoder, only the first
    projects its rows, and the second returns empty constants in their place."""
    unjoined = "next_k# = Identity(kh#)  next_v# = Identity(vh#)"
    first = f"old = Identity(s0) {COUNTED} {EMBEDDED} {PADDING} {CAUSAL} {BIAS}"
    layers, pasts, inputs = [PLAIN.replace(JOINED, unjoined), PLAIN], APART, ROWS
    if crossing:
        cross = """ct# = Transpose<perm=[0,2,1]>(ck#)  cs# = MatMul(b#, ct#)
            cp# = Softmax<axis=-1>(cs#)  c# = MatMul(cp#, ck#)  a# = Add(b#, c#)"""
        made = "ck# = MatMul(heard, wq#)  next_c# = Identity(ck#)"
        given = "ck# = Identity(kept_c#)  next_c# = Constant<value=float[0,1,64] {}>()"
        layers = [
            f"{x.replace(' a# =', ' b# =')} {y} {cross}"
            for x, y in zip(layers, (made, given), strict=True)
        ]
        pasts, inputs = APART | {"c": "B,E,64"}, f"{ROWS}, float[B,E,64] heard"
    outputs = f"float[B,N,{WORDS}] logits, {declared('next', pasts, 'T')}"
    texts = nodes(first, layers[0]), nodes(later or start(), layers[1])
    branches = [
        re.sub(r"\b(logits|next_\w+)", rf"\1_{index}", f"b{index} () => ({outputs}) {{ {text} }}")
        for index, text in enumerate(texts)
    ]
    names = ", ".join(re.findall(r"\] (\w+)", outputs))
    body = f"{names} = If<else_branch={branches[0]}, then_branch={branches[1]}>(again)"
    return build(body, pasts, f"{inputs}, bool[1] again")


def sequence(model, length=12, batch=2):
    """Feeds for every row, with no past."""
    rng = np.random.default_rng(0)
    feeds = {
        "ids": rng.integers(0, WORDS, (batch, length)),
        "mask": np.ones((batch, length), np.int64),
        "positions": np.tile(np.arange(length), (batch, 1)),
        "heard": rng.normal(0, 0.2, (batch, 7, 64)).astype(np.float32),
    }
    return {value.name: feeds[value.name] for value in model.graph.input if value.name in feeds}


def calls(model, feeds, ends):
    """The feeds and the results of each call of the model's own loop, in ONNX Runtime."""
    session, batch = original(model), len(feeds["ids"])
    lengths, state = {"B": batch, "F": 2 * batch, "P": 0, "E": 0}, {}
    if any(a.name == "sliding_window_cache" for node in model.graph.node for a in node.attribute):
        lengths["P"] = WINDOW
    for value in session.get_inputs():
        dtype = np.float16 if "16" in value.type else np.float32
        if value.name.startswith("kept"):
            state[value.name] = np.zeros([lengths.get(n, n) for n in value.shape], dtype)
    for begin, end in zip([0, *ends], ends, strict=False):
        given = feeds | step_rows(feeds, begin, end) | state
        given |= {"mask": feeds["mask"][:, :end]} if "mask" in feeds else {}
        given |= {"again": np.array([begin > 0])} if model.graph.node[0].op_type == "If" else {}
        results = answers(session, given)
        yield given, results
        presents = {name: results[name.replace("kept", "next")] for name in state}
        state |= {name: present for name, present in presents.items() if present.size}


def step_rows(feeds, begin, end):
    return {name: rows[:, begin:end] for name, rows in feeds.items() if name != "heard"}


def check_steps(session, model, feeds=None, ends=(7, 8, 9, 10, 11, 12)):
    """The bundle's steps give what the model's own loop does, in each row that is not padding."""
    feeds = feeds or sequence(model)
    cache = session.prime({name: feeds[name] for name in feeds.keys() & {"heard"}})
    for begin, end, (_, results) in zip([0, *ends], ends, calls(model, feeds, ends), strict=False):
        found = session.step(cache, rows := step_rows(feeds, begin, end))
        assert list(found) == ["logits"]
        real = rows.get("mask", rows["ids"] + 1) > 0
        assert_close(found["logits"][real], results["logits"][real])
    return cache
