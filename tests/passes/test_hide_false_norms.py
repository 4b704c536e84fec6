import numpy as np
import pytest
from one_pass import CUDA, around, ops
from support.graphs import Compiled, graph

from ortkv_passes.ops.norm import hide_false_norms
from tools.graphs.oracle import random_feeds

TRUE = {
    "centre": "c = Identity(a)",
    "power": "e = Pow(c, two)",
    "mean": "v = ReduceMean(e, m1)",
    "epsilon": "u = Add(v, small)",
    "divide": "r = Sqrt(u)  i = Reciprocal(r)  n = Mul(c, i)",
    "gain": "g = Mul(n, b0)",
    "shift": "k = Add(g, b1)",
}
CENTRED = {"centre": "mean = ReduceMean(a, m1)  c = Sub(a, mean)"}
FALSE = {
    "a mean that drops its axis": {"mean": "v = ReduceMean<keepdims=0>(e, m1)"},
    "a mean of each column": {"mean": "v = ReduceMean(e, i0)"},
    "another power": {"power": "e = Pow(c, four)"},
    "an epsilon for each column": {"epsilon": "u = Add(v, smalls)"},
    "an epsilon that varies": {"epsilon": "t = ReduceL1<keepdims=0>(a)  u = Add(v, t)"},
    "a gain for each row": {"gain": "g = Mul(n, column)"},
    "a centre for each column": {"centre": "mean = ReduceMean(a, i0)  c = Sub(a, mean)"},
    "a shift for each row": {**CENTRED, "shift": "k = Add(g, column)"},
}
COLUMN = np.arange(1, 9, dtype="f4")[:, None]
NUMBERS = {"two": 2, "four": 4, "small": 0.5, "smalls": COLUMN[:, 0], "column": COLUMN}


def normed(changes):
    body = "  ".join({**TRUE, **changes}.values()) + "  y = MatMul(q, k)"
    numbers = {name: np.float32(x) for name, x in NUMBERS.items()}
    return graph(body, "float[8,8] a, float[Q,8] q", **numbers)


@pytest.mark.parametrize("changes", [{}, CENTRED], ids=["rms", "centred"])
def test_a_norm_is_left_for_onnx_runtime_to_fuse(changes):
    before, after = around(hide_false_norms, normed(changes), CUDA)
    assert ops(after, "prime") == ops(before, "prime")


@pytest.mark.parametrize("kind", FALSE)
def test_what_only_looks_like_one_is_not(kind):
    before, after = around(hide_false_norms, normed(FALSE[kind]), CUDA)
    assert ops(after, "prime") - ops(before, "prime") == {"Concat": 1}
    for target in ("onnxruntime", "portable"):
        model = normed({**FALSE[kind], "divide": "r = Sqrt(u)  n = Div(c, r)"})
        Compiled(model, target=target).check(random_feeds(model, Q=3))
