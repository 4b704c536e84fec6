"""Small streams, for the tests of commands."""

from functools import cache

import numpy as np
import onnx
from support.graphs import Compiled, graph

_RNG = np.random.default_rng(0)
_SHAPES = {"mono": (1, 1, 5), "mix": (2, 2, 3), "up": (3, 1, 8), "down": (3, 1, 4), "k": (1, 1, 4)}
_WEIGHTS = {name: _RNG.normal(0, 0.1, shape).astype("f4") for name, shape in _SHAPES.items()}
_WEIGHTS |= {"left": [0, 0, 3, 0, 0, 0], "by2": [-1, 2], "twice": np.float32([1, 1, 2])}
_FILTER = "Conv<pads=[2,2]>(x, mono)"
_KINDS = {
    "filter": ("float[B,1,T] x", f"y = {_FILTER}"),
    "stereo": ("float[1,2,T] x", "y = Conv<pads=[1,1]>(x, mix)"),
    "copy": ("float[1,1,T] x", "a = Resize(x, , twice)  y = Identity(a)"),
    "time first": (
        "float[1,T,C] x",
        "p = Pad(x, later)  y = Identity(p)",
    ),
    "vocoder": ("float[1,3,T] x", "y = ConvTranspose<strides=[4], pads=[2,2]>(x, up)"),
    "encoder": ("float[1,1,T] x", "y = Conv<strides=[32]>(x, down)"),
    "reflected": ("float[1,1,T] x", 'p = Pad<mode="reflect">(x, left)  y = Conv(p, k)'),
    "voiced": ("float[1,1,T] x, float[1,2,1] voice", f"c = {_FILTER}  y = Mul(c, voice)"),
    "folded": (
        "float[B,2,T] x",
        "c = Conv<pads=[1,1]>(x, mix)  t = Transpose<perm=[0,2,1]>(c)  y = Reshape(t, by2)",
    ),
    "two rates": (
        "float[1,1,T] x, float[1,3,F] f",
        f"c = {_FILTER}  u = ConvTranspose<strides=[4], pads=[2,2]>(f, up)  y = Add(c, u)",
    ),
}


@cache
def _compiled(kind):
    inputs, body = _KINDS[kind]
    weights = _WEIGHTS | {"later": [0, 0, 0, 0, 1, 0]}
    model = graph(body, inputs, **{name: w for name, w in weights.items() if name in body})
    grow = {"x": 1 if kind == "time first" else 2} | ({"f": 2} if kind == "two rates" else {})
    return Compiled(model, grow=grow)


def stream(kind, folder):
    """Writes `bundle` and `model.onnx` there."""
    compiled = _compiled(kind)
    assert compiled.manifest.stream
    compiled.bundle.save(folder / "bundle")
    onnx.save(compiled.model, folder / "model.onnx")
    return compiled
