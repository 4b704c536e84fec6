"""Half precision, quantised graphs, and graphs that ONNX Runtime's own tools have fused."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_by_fusion
from support.graphs import CROSS, JOIN, Compiled, graph, joined

from tools.graphs.oracle import random_feeds

HALVES = "float16[1,A,8] a, float16[1,Q,8] q"
BLOCK = f"""{JOIN} g = Add(h, b0)  r = Relu(g)  m = MatMul(r, w1)  n = Shape<start=1, end=2>(a)
    k = Slice(m, i0, n, i1)  kt = Transpose<perm=[0,2,1]>(k)  s = MatMul(m, kt)
    p = Softmax<axis=-1>(s)  o = MatMul(p, k)  y = MatMul(o, w2)"""
BODIES = {"cross": CROSS, "joined": JOIN + "m = Relu(h)  y = MatMul(m, w1)", "block": BLOCK}


def converted(model, dtype):
    for weight in model.graph.initializer:
        if (array := numpy_helper.to_array(weight)).dtype == np.float32:
            weight.CopyFrom(numpy_helper.from_array(array.astype(dtype), weight.name))
    return model


@pytest.mark.parametrize("kind", BODIES)
@pytest.mark.parametrize(("name", "dtype"), [("float16", "f2"), ("double", "f8")])
@pytest.mark.parametrize("target", ["onnxruntime", "portable"])
def test_other_float_types(kind, name, dtype, target):
    model = graph(BODIES[kind], HALVES.replace("float16", name), f"{name}[] y")
    compiled = Compiled(converted(model, dtype), target=target)
    compiled.check_lengths(tolerance=1e-12 if name == "double" else None)
    assert compiled.report["flops"]["prime"] > 0 and compiled.manifest.chunking.exact


@pytest.mark.parametrize(
    "body",
    [
        "k = Mul(a, big)  y = Mul(k, q)",
        "k = Exp(a)  e = Mul(k, big)  y = Mul(e, q)",
        "k = MatMul(a, scaled)  kt = Transpose<perm=[0,2,1]>(k)  y = MatMul(q, kt)",
        "x = Concat<axis=1>(a, q)  k = Mul(x, big)  n = ReduceMax(k)  y = Div(k, n)",
    ],
)
def test_float16_that_overflows_only_when_stored(body):
    big, scaled = np.float16(6e4), np.eye(8, dtype="f2") * np.float16(6e4)
    model = graph(body, HALVES, "float16[] y", big=big, scaled=scaled)
    feeds = {"a": np.full((1, 3, 8), 3, "f2"), "q": np.full((1, 3, 8), 1e-3, "f2")}
    compiled = Compiled(model).check(feeds)
    assert np.isfinite(compiled.original.run(None, feeds)[0]).all()
    assert {slot.dtype for slot in compiled.manifest.cache} <= {"float32", "int64"}


def test_a_float16_transpose_that_only_a_product_reads():
    """ONNX Runtime 1.32's optimizer crashes on that pair, so no bundle may hold it."""
    body = "x = Concat<axis=1>(a, q)  t = Transpose<perm=[1,0,2]>(x)  y = MatMul(t, w0)"
    model = graph(body, "float16[2,5,8] a, float16[2,3,8] q", "float16[] y")
    compiled = Compiled(converted(model, "f2")).check(random_feeds(model))
    assert compiled.saved == 5 / 8


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_narrow_weights_stay_narrow(dtype):
    weight = np.random.default_rng(0).normal(size=(8, 2048)).astype(dtype)
    body = "x = Concat<axis=1>(a, q)  w = Cast<to=1>(narrow)  y = MatMul(x, w)"
    compiled = Compiled(graph(body, opset=21, narrow=weight)).check_lengths()
    assert compiled.saved == 0.5
    assert (compiled.bundle.folder / "weights.bin").stat().st_size < 1.5 * weight.nbytes


@pytest.mark.parametrize("to", [10, 16, 17], ids=["float16", "bfloat16", "float8"])
def test_activations_rounded_on_the_way(to):
    model = joined(f"e = Cast<to={to}>(h)  m = Cast<to=1>(e)", opset=21)
    assert Compiled(model).check_lengths().saved == 0.5


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, model):
        self._feeds = (random_feeds(model, seed, A=9, Q=7) for seed in range(4))

    def get_next(self):
        return next(self._feeds, None)


def annotated(body, **options):
    return graph(body, outputs="float[1,?,?] y", opset=21, **options)


def unpaired(model):
    """QuantizeLinear nodes that read something other than a float computed beside them."""
    made = {name for node in model.graph.node for name in node.output} | {"a", "q"}
    return [n for n in model.graph.node if n.op_type == "QuantizeLinear" and n.input[0] not in made]


@pytest.mark.parametrize("kind", BODIES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_channel": True, "activation_type": QuantType.QUInt8},
        {"activation_type": QuantType.QInt16},
        {"weight_type": QuantType.QInt4},
        {"extra_options": {"AddQDQPairToWeight": True, "DedicatedQDQPair": True}},
        {"extra_options": {"UseQDQContribOps": True}},
        {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8},
    ],
    ids=["int8", "per channel", "int16", "int4", "weight pairs", "contrib", "operators"],
)
def test_static_quantization(tmp_path, kind, options):
    model, path = annotated(BODIES[kind]), tmp_path / "model.onnx"
    quantization.quantize_static(model, path, Calibration(model), **options)
    compiled = Compiled(onnx.load(path), optimize=True).check_lengths()
    assert compiled.manifest.chunking.exact and not compiled.stops
    assert compiled.saved >= 0.5 or (kind == "cross" and compiled.report["flops"]["prime"])
    # The cut lies between groups: on integers, after a QuantizeLinear.
    assert all("int" in slot.dtype for slot in compiled.manifest.cache)
    assert not unpaired(compiled.graph("query"))
    assert "QLinearMatMul" in (kept := compiled.operators("query")) or "Loop" not in kept


@pytest.mark.parametrize("kind", BODIES)
@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantization(tmp_path, kind, per_channel):
    path = tmp_path / "model.onnx"
    quantization.quantize_dynamic(annotated(BODIES[kind]), path, per_channel=per_channel)
    compiled = Compiled(onnx.load(path)).check_lengths()
    if kind == "cross":  # only the anchors are quantised
        assert compiled.report["flops"]["prime"] == 2 * 2 * 1024 * 8 * 8
    else:
        assert compiled.stops[0] == "DynamicQuantizeLinear"
        assert not compiled.manifest.chunking.exact


@pytest.mark.parametrize("kind", BODIES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_symmetric": True, "accuracy_level": 4},
        {"bits": 8},
        {"quant_format": QuantFormat.QDQ},
    ],
    ids=["4 bits", "int8 activations", "8 bits", "blocked QDQ"],
)
def test_block_quantized_weights(kind, options):
    quantizer = MatMulNBitsQuantizer(annotated(BODIES[kind]), block_size=16, **options)
    quantizer.process()
    compiled = Compiled(quantizer.model.model, optimize=True).check_lengths()
    assert {"MatMulNBits", "DequantizeLinear"} & set(compiled.operators("prime"))
    assert compiled.manifest.chunking.exact and not compiled.stops
    assert compiled.saved >= 0.5 or (kind == "cross" and compiled.report["flops"]["prime"])


def norm(x, y):
    return f"""{y}m = ReduceMean<axes=[-1]>({x})  {y}d = Sub({x}, {y}m)  {y}p = Pow({y}d, two)
        {y}v = ReduceMean<axes=[-1]>({y}p)  {y}e = Add({y}v, tiny)  {y}s = Sqrt({y}e)
        {y}n = Div({y}d, {y}s)  {y}g = Mul({y}n, b1)  {y} = Add({y}g, b2)"""


def feed_forward(opset):
    """A transformer's norms, GELU and residuals, spelled as PyTorch's exporter does."""
    body = f"""{JOIN} {norm("h", "N")} u = MatMul(N, w2)  v = Add(u, b0)  d = Div(v, root)
        e = Erf(d)  f = Add(e, one)  g = Mul(v, f)  t = Mul(g, half)  o = MatMul(t, w3)
        p = Add(o, b3)  r = Add(p, N)  {norm("r", "M")} z = MatMul(M, w1)  c = Mul(z, half)
        j = Sigmoid(c)  y = Mul(c, j)"""
    numbers = {"two": 2.0, "tiny": 1e-5, "root": 1.4142135381698608, "one": 1.0, "half": 0.5}
    return graph(body, outputs="float[1,T,8] y", opset=opset, ir=8, **numbers)


@pytest.mark.parametrize("opset", [11, 12, 14, 17])
@pytest.mark.parametrize("half", [False, True])
def test_after_the_transformer_optimizer(opset, half):
    fused = optimize_by_fusion(feed_forward(opset), "bert", num_heads=2, hidden_size=8)
    if half:  # the converter needs the import that the optimizer leaves out
        fused.model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
        fused.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    operators = {node.op_type for node in fused.model.graph.node}
    assert {"LayerNormalization", "SkipLayerNormalization", "BiasGelu"} <= operators
    compiled = Compiled(fused.model).check_lengths(tolerance=1e-2 if half else None)
    assert compiled.saved == 0.5 and compiled.manifest.chunking.exact


@pytest.mark.parametrize("source", ["float", "static", "dynamic"])
def test_a_graph_that_onnx_runtime_saved_after_optimizing(tmp_path, source):
    model, path = feed_forward(17), tmp_path / "model.onnx"
    onnx.save(model, path)
    if source == "static":
        quantization.quantize_static(model, path, Calibration(model))
    elif source == "dynamic":
        quantization.quantize_dynamic(model, path)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    saved = onnx.load(tmp_path / "saved.onnx")
    assert any(node.domain == "com.microsoft" for node in saved.graph.node)
    compiled = Compiled(saved, optimize=True).check_lengths()
    assert compiled.manifest.chunking.exact == (source != "dynamic")
    assert compiled.saved == (0 if source == "dynamic" else 0.5)


QKV = "u = MatMul(h, w2)  k = MatMul(h, w3)  v = MatMul(h, w4)"
ANCHOR_KEYS = "k = MatMul(a, w3)  v = MatMul(a, w4)"
LENGTH = """n = Shape<start=1, end=2>(h)  total = Cast<to=6>(n)  e = Sub(n, i1)
    last = Cast<to=6>(e)"""
ROTARY = "com.microsoft.RotaryEmbedding<num_heads=2, rotary_embedding_dim=4>"
FUSED = {
    "cross attention": f"{ANCHOR_KEYS} m = com.microsoft.MultiHeadAttention<num_heads=2>(h, k, v)",
    "cross attention with a bias": f"""{ANCHOR_KEYS}
        m = com.microsoft.MultiHeadAttention<num_heads=2>(h, k, v, biases)""",
    "causal attention": f"""{QKV}
        m = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(u, k, v)""",
    "causal attention with a bias": f"""{QKV}
        m = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(u, k, v, biases)""",
    "packed causal attention": """
        m = com.microsoft.Attention<num_heads=2, unidirectional=1>(h, packed, biases)""",
    "rotary from an offset": f"m = {ROTARY}(h, i1, cosines, sines)",
    "rotary by position": f"""n = Shape<start=1, end=2>(h)  c = Squeeze(n)  r = Range(s0, c, s1)
        at = Unsqueeze(r, i0)  m = {ROTARY}(h, at, cosines, sines)""",
    "root mean square": "m = com.microsoft.SkipSimplifiedLayerNormalization(h, h, b0)",
    "simplified norm": "m = SimplifiedLayerNormalization(h, b0)",
    "fast GELU": "m = com.microsoft.FastGelu(h, b0)",
    "fused product": "m = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(h, w2)",
}
MIXING = {
    "grouped causal attention": f"""{QKV} {LENGTH} m, e1, e2 = com.microsoft.GroupQueryAttention
        <num_heads=1, kv_num_heads=1>(u, k, v, "", "", last, total)""",
    "packed attention": "m = com.microsoft.Attention<num_heads=2>(h, packed, biases)",
    "self-attention": f"{QKV} m = com.microsoft.MultiHeadAttention<num_heads=2>(u, k, v)",
    "dynamic product": "m = com.microsoft.DynamicQuantizeMatMul(h, small, unit)",
}


def with_fused(middle):
    rng = np.random.default_rng(0)
    shapes = {"packed": (8, 24), "biases": (24,), "cosines": (16, 2), "sines": (16, 2)}
    weights = {name: rng.normal(0, 0.5, shape).astype("f4") for name, shape in shapes.items()}
    return joined(middle, small=rng.integers(-9, 9, (8, 8), "i1"), unit=0.1, **weights)


@pytest.mark.parametrize("kind", FUSED)
def test_fused_operators_split(kind):
    compiled = Compiled(with_fused(FUSED[kind])).check_lengths()
    assert not compiled.stops
    assert compiled.saved >= 0.25


@pytest.mark.parametrize("kind", MIXING)
def test_fused_operators_that_mix_rows(kind):
    compiled = Compiled(with_fused(MIXING[kind])).check_lengths()
    assert compiled.stops and not compiled.manifest.chunking.exact


@pytest.mark.parametrize("flags", [*itertools.product((0, 1), repeat=4)], ids=str)
def test_a_fused_product_of_activations_under_every_transpose(flags):
    names = ("transA", "transB", "transBatchA", "transBatchB")
    attributes = ", ".join(f"{name}={flag}" for name, flag in zip(names, flags, strict=True))
    body = f"y = com.microsoft.FusedMatMul<alpha=0.5, {attributes}>(q, a)"
    model = graph(body, "float[3,3,3,3] a, float[3,3,3,3] q")
    assert "FusedMatMul" not in Compiled(model).check(random_feeds(model)).operators("query")
