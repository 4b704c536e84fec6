"""Graphs that are wide enough for the integer kernels, and their feeds."""

import numpy as np

from tools.graphs.build import parse, random_weights
from tools.graphs.oracle import answers, original

WIDTH = 64
_MLP = """
    skip = Add(mixed, h)  raised = MatMul(skip, up)  shifted = Add(raised, bias)
    active = Relu(shifted)  [down] lowered = MatMul(active, down)  [last] y = MatMul(lowered, out)
"""
_ATTEND = "s = MatMul(q, kt)  scores = Mul(s, eighth)  {}  p = Softmax<axis=-1>({})"
_ATTEND += "  mixed = MatMul(p, v)"
_CAUSAL = """
    n = Shape<start=1, end=2>(h)  square = Concat<axis=0>(n, n)
    low = ConstantOfShape<value=float[1] {-inf}>(square)  mask = Trilu(low, one)
    masked = Add(scores, mask)
"""
_KEYS = "k = MatMul(context, wk)  v = MatMul(context, wv)  kt = Transpose<perm=[0,2,1]>(k)"
_BODIES = {
    "query": (
        "float[1,A,64] context, float[1,Q,64] h",
        f"{_KEYS}  q = MatMul(h, wq)  {_ATTEND.format('', 'scores')}",
    ),
    "split": (
        "float[1,T,64] h, float[1,A,64] labels",
        f"""n = Shape<start=1, end=2>(labels)  known = Slice(h, zero, n, axis)
        context = Add(known, labels)  {_KEYS}  q = MatMul(h, wq)  {_ATTEND.format("", "scores")}""",
    ),
    "grow": (
        "float[1,T,64] h",
        f"context = Identity(h)  {_KEYS}  q = MatMul(h, wq)  {_ATTEND.format(_CAUSAL, 'masked')}",
    ),
}
ROLES = {"query": {"query": ["h"]}, "split": {"split": {"h": 1}}, "grow": {"grow": {"h": 1}}}


def model(role="query", then="", **replaced):
    """Attention and a perceptron. `then` makes the output `z` of `y`."""
    square = dict.fromkeys(("wq", "wk", "wv", "out"), (WIDTH, WIDTH))
    stock = random_weights(**square, up=(WIDTH, 128), down=(128, WIDTH), bias=(128,))
    stock |= {"eighth": np.float32(0.125), "one": np.int64(1)}
    stock |= {"zero": np.int64([0]), "axis": np.int64([1])}
    inputs, body = _BODIES[role]
    text = f"wide ({inputs}) => (float[] {'z' if then else 'y'}) {{ {body} {_MLP} {then} }}"
    return parse(text, stock=stock | replaced)


def feeds(role="query", rows=300, anchors=200, seed=0):
    rng = np.random.default_rng(seed)
    lengths = {
        "query": {"context": anchors, "h": rows},
        "split": {"labels": anchors, "h": anchors + rows},
        "grow": {"h": rows},
    }
    return {n: rng.standard_normal((1, m, WIDTH), np.float32) for n, m in lengths[role].items()}


def error(session, graph, given):
    """The relative L2 error of the session's one output, against the original."""
    (wanted,), (found,) = answers(original(graph), given).values(), session.run(None, given)
    assert session.fallbacks == 0
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
