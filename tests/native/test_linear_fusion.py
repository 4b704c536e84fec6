"""Products with weights become Linear nodes, which equal the original with or without kernels."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import ortkv
from tools.graphs.build import parse
from tools.graphs.oracle import original

NUMBERS = {"half": 0.5, "one": 1, "three": 3, "root": 2**0.5, "cubic": 0.044715}
NUMBERS |= {"slope": (2 / np.pi) ** 0.5, "rough": 1.414}
PRODUCT = "p = MatMul (x, w)\n h = Add (b, p)\n"
ERF = "d = Div (h, {})\n e = Erf (d)\n s = Add (e, one)\n m = Mul (h, s)\n y = Mul (m, half)"
TANH = """c = Pow (h, three)\n k = Mul (c, cubic)\n a = Add (h, k)\n u = Mul (a, slope)
    t = Tanh (u)\n s = Add (t, one)\n m = Mul (half, h)\n y = Mul (m, s)"""
SILU = "s = Sigmoid (h)\n g = Mul (h, s)\n"
GEMM = """flat = Constant <value = int64[2] {-1, 64}> ()\n shape = Shape (x)\n f = Reshape (x, flat)
    g = Gemm <transB = 1> (f, w, b)\n h = Reshape (g, shape)\n y = Add (h, x)"""
JOINED = "j = Concat <axis = 1> (wide, wide)\n y = MatMul (x, j)"
CASES = {  # The body, and the operators that are left.
    "erf": (PRODUCT + ERF.format("root"), "Linear"),
    "tanh": (PRODUCT + TANH, "Linear"),
    "operator": (PRODUCT + 'y = Gelu <approximate = "tanh"> (h)', "Linear"),
    "relu": (PRODUCT + "r = Relu (h)\n y = Add (x, r)", "Linear"),
    "gated": (PRODUCT + SILU + "u = MatMul (x, v)\n y = Mul (g, u)", "Linear Linear"),
    "two residuals": (PRODUCT + "u = MatMul (x, v)\n y = Add (u, h)", "Linear Linear"),
    "folded rows": (GEMM, "Linear"),
    "other constant": (PRODUCT + ERF.format("rough"), "Linear Div Erf Add Mul Mul"),
    "gate read twice": (PRODUCT + SILU + "y = Add (g, s)", "Linear Sigmoid Mul Add"),
    "joined weights": (JOINED, "Concat Linear"),
    "square": (PRODUCT + "y = Mul (h, h)", "Linear Mul"),
    "factor after residual": (PRODUCT + "r = Add (h, x)\n y = Mul (r, x)", "Linear Mul"),
    "bias after activation": ("p = MatMul (x, w)\n r = Relu (p)\n y = Add (r, b)", "Linear Add"),
}


def model_of(body, signature="float[1, Q, 64] x", **weights):
    stock = {name: np.float32(value) for name, value in (NUMBERS | weights).items()}
    return parse(f"model ({signature}) => (float[1, Q, N] y) {{{body}}}", stock=stock)


def checked_query_graph(model, feeds, folder, monkeypatch):
    expected = original(model, optimize=True).run(None, feeds)[0]
    ortkv.optimize(model, query=list(feeds), sample=feeds).save(folder)
    results = [ortkv.Session(folder).run(None, feeds)[0]]
    monkeypatch.setenv("ORTKV_NO_NATIVE", "1")
    results.append(ortkv.Session(folder).run(None, feeds)[0])
    results.append(original(folder / "whole.onnx", optimize=True).run(None, feeds)[0])
    for result in results:
        np.testing.assert_allclose(result, expected, rtol=0, atol=2e-6 * abs(expected).max())
    return onnx.load(folder / "query.onnx").graph


@pytest.mark.parametrize("case", CASES)
def test_what_is_fused(case, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    body, left = CASES[case]
    w, v = rng.normal(size=(2, 64, 64)) / 8
    model = model_of(body, w=w, v=v, b=rng.normal(size=64), wide=rng.normal(size=(64, 2048)))
    feeds = {"x": rng.standard_normal((1, 21, 64), np.float32)}
    graph = checked_query_graph(model, feeds, tmp_path / "bundle", monkeypatch)
    assert [node.op_type for node in graph.node] == left.split()


TIED = "x = Gather (table, ids)\n w = Transpose (table)\n y = MatMul (x, w)"


@pytest.mark.parametrize(
    ("trained_in", "body", "stored_bytes"),
    [
        (ml_dtypes.bfloat16, TIED, 2),
        (np.float16, TIED, 2),
        (np.float32, TIED, 4),
        ("last entry float32", TIED, 4),
        (np.float16, "r = Gather (table, ids)\n m = ReduceMax (table)\n y = Mul (r, m)", 4),
    ],
)
def test_weights_are_narrowed_only_without_loss(
    trained_in, body, stored_bytes, tmp_path, monkeypatch
):
    table = np.random.default_rng(0).standard_normal((4096, 64), np.float32) / 8
    table = table.astype(np.float16 if isinstance(trained_in, str) else trained_in).astype("f4")
    if isinstance(trained_in, str):
        table[-1, -1] = 0.1
    feeds = {"ids": np.int64([[5, 4095, 0]])}
    model = model_of(body, "int64[1, Q] ids", table=table)
    checked_query_graph(model, feeds, tmp_path / "bundle", monkeypatch)
    assert (tmp_path / "bundle" / "weights.bin").stat().st_size == table.size * stored_bytes


@pytest.mark.parametrize("inverse", ["Reciprocal (r)", "Div (one, r)"])
def test_an_rms_norm_fuses_however_it_is_spelled(inverse, tmp_path, monkeypatch):
    body = f"""axes = Constant <value = int64[1] {{-1}}> ()\n p = Mul (x, x)
        m = ReduceMean (p, axes)\n a = Add (m, cubic)\n r = Sqrt (a)\n i = {inverse}
        y = Mul (i, x)"""
    feeds = {"x": np.random.default_rng(0).standard_normal((1, 5, 64), np.float32)}
    graph = checked_query_graph(model_of(body), feeds, tmp_path / "bundle", monkeypatch)
    assert [node.op_type for node in graph.node] == ["Norm"]


def test_a_runtime_that_ignores_overloads_refuses_to_load():
    w, v = np.random.default_rng(0).normal(size=(2, 64, 64)) / 8
    model = model_of("p = MatMul (x, w)\n r = Relu (p)\n y = MatMul (r, v)", w=w, v=v)
    bundle = ortkv.optimize(model, query="x")
    query = onnx.load(bundle.graph_path("query"))
    del query.functions[:-1]  # What such a runtime sees: the last of a name, for every node.
    for item in (*query.graph.node, *query.functions):
        item.overload = ""
    with pytest.raises(Exception, match="NeedsANewerRuntime"):
        original(query, optimize=True)
