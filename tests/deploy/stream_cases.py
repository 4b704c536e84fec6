"""The streams that every runtime is tested on, with steps and the original graph's answers."""

from functools import cache

import numpy as np
from deploy_cases import Case, assert_agree
from runtime.test_streams import MODELS, signal, stream

from tools.graphs.oracle import random_feeds

_PLAIN = "float[B,2,T] x"
_MORE = {
    "two rates": (
        "c = ConvTranspose<strides=[4]>(slow, k4)  y = Mul(x, c)",
        f"{_PLAIN}, float[B,2,S] slow",
    ),
    "a speaker": (
        "v = Tanh(speaker)  h = Add(x, v)  c = Conv<pads=[3,3]>(h, k7)"
        "  y = ConvTranspose<strides=[2], pads=[1,1]>(c, k4)",
        f"{_PLAIN}, float[B,2,1] speaker",
    ),
    "reduced on a negative axis": (
        "c = Conv<pads=[3,3]>(x, k7)  total = ReduceSum(c, m2)  most = ReduceMax(c, m2)"
        "  j = Concat<axis=1>(total, most)  y = Conv<pads=[1,0]>(j, k2)",
        _PLAIN,
    ),
    "a softmax of channels": ("c = Conv<pads=[3,3]>(x, k7)  y = Softmax<axis=1>(c)", _PLAIN),
    "folded into the batch": (
        "c = Conv<pads=[1,1]>(x, k3)  t = Transpose<perm=[0,2,1]>(c)  y = Flatten<axis=2>(t)",
        _PLAIN,
    ),
}
STREAMS = [*MODELS, *_MORE]
# Between them: a counter, padding at both ends, a hidden state, attention, anchors and two rates.
FEW_STREAMS = ["cut off", "reflected", "recurrent", "chunks", "two rates", "a speaker"]
_CUTS = {"x": [1, 2, 2, 5, 6, 17], "slow": [0, 2, 3, 3, 3, 4]}


@cache
def compiled(name, target="portable"):
    body, inputs = _MORE.get(name) or (MODELS[name][0], _PLAIN)
    return stream(body, inputs, [n for n in _CUTS if f" {n}" in inputs], target=target)


def stream_case(name, target="portable"):
    """Steps of several sizes, in which one input has no rows at times. `expected` is the whole."""
    made = compiled(name, target)
    feeds = random_feeds(made.model, B=3, T=24, S=6) | {"x": signal(24, batch=3)}
    pieces = {n: np.split(feeds[n], cuts, 2) for n, cuts in _CUTS.items() if n in feeds}
    calls = [
        {n: rows.copy() for n, rows in zip(pieces, step, strict=True)}
        for step in zip(*pieces.values(), strict=True)
        if any(rows.size for rows in step)
    ]
    anchors = {n: value for n, value in feeds.items() if n not in pieces}
    return Case(made.bundle, anchors, calls, [{"y": made.original.run(None, feeds)[0]}])


def assert_streamed(given, answers):
    """The steps' and the flush's outputs, joined, are the original's."""
    rows = [outputs["y"] for outputs in answers]
    if given.bundle.manifest.outputs[0].layout.axis == 0:
        joined = np.concatenate([y.reshape(3, -1, 2) for y in rows], 1).reshape(-1, 2)
    else:
        joined = np.concatenate(rows, 2)
    assert_agree([{"y": joined}], given.expected)
