import onnx
import onnxruntime
import pytest
from one_pass import around, nodes, ops
from support.graphs import Compiled, graph

from ortkv_passes.ops.fused_norm import NORM, NORM_AND_SUM, fuse_norms
from tools.graphs.oracle import quiet_options

VARIANCE = "e = Mul(c, c)  v = ReduceMean(e, m1)  u = Add(v, small)"
RMS = f"c = Identity(h)  {VARIANCE}"
CENTRED = f"mean = ReduceMean(h, m1)  c = Sub(h, mean)  {VARIANCE}"
SPELLINGS = {
    "the operator": "y = LayerNormalization<epsilon=0.5>(h, b0, b1)",
    "the operator, with a shift after it": "n = LayerNormalization(h, b0)  y = Add(b1, n)",
    "the RMS operator": "y = RMSNormalization(h, b0)",
    "centred": f"{CENTRED}  r = Sqrt(u)  n = Div(c, r)  g = Mul(n, b0)  y = Add(g, b1)",
    "with no gain": f"{CENTRED}  r = Sqrt(u)  y = Div(c, r)",
    "an inverse root": f"{RMS}  r = Sqrt(u)  i = Reciprocal(r)  n = Mul(c, i)  y = Mul(b0, n)",
    "a power": f"{RMS}  i = Pow(u, minus_half)  n = Mul(i, c)  y = Mul(b0, n)",
}


def normed(body, source="h = Identity(q)", **options):
    return graph(f"{source}  {body}", small=0.5, minus_half=-0.5, **{"opset": 23} | options)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_norm_becomes_one_node(spelling):
    model = normed(SPELLINGS[spelling])
    _, after = around(fuse_norms, model)
    assert ops(after, "query").keys() == {"input", "constant", NORM}
    Compiled(model).check_lengths([(2, 5), (2, 0)])


@pytest.mark.parametrize(
    ("rest", "fused"), [("y = Identity(n)", NORM), ("y = Mul(n, h)", NORM_AND_SUM)]
)
def test_it_takes_the_residual(rest, fused):
    model = normed(f"n = LayerNormalization(h, b0, b1)  {rest}", "t = Tanh(q)  h = Add(q, t)")
    _, after = around(fuse_norms, model)
    assert nodes(after, "query", fused)[0].optional(3)
    assert "Add" not in ops(after, "query")
    Compiled(model).check_lengths([(2, 5)])


@pytest.mark.parametrize(
    "body",
    [
        "g = ReduceMax<keepdims=0>(h, axes)  y = LayerNormalization(h, g)",
        "n = RMSNormalization(h, b0)  k = LayerNormalization(h, b1)  y = Sub(n, k)",
        f"{RMS}  r = Sqrt(u)  n = Div(c, r)  g = Mul(n, b0)  k = Mul(g, v)  y = Add(k, n)",
        "mean = ReduceMean(h, i1)  c = Sub(h, mean)  n = RMSNormalization(c, b0)  y = Add(n, b1)",
        "g = Mul(h, h)  y = LayerNormalization<axis=1>(h, g)",
    ],
)
def test_what_else_reads_its_parts_still_gets_them(body):
    model = normed(body, "t = Tanh(q)  h = Add(q, t)", axes=[0, 1])
    around(fuse_norms, model)
    Compiled(model).check_lengths([(2, 5)])


@pytest.mark.parametrize("spelling", ["a power", "with no gain"])
def test_onnx_runtime_fuses_the_function(spelling, tmp_path):
    body = SPELLINGS[spelling].replace("(e, m1)", "<axes=[-1]>(e)")
    model = normed(body.replace("(h, m1)", "<axes=[-1]>(h)"), opset=14)
    compiled, options = Compiled(model), quiet_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(compiled.bundle.folder / "query.onnx", options)
    (name,) = (node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert name.endswith("LayerNormalization")
