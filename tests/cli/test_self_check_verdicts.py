"""What the self-check accepts, what it measures, and what the commands say of it."""

import os
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest
from written_bundles import centred

import ortkv
from ortkv._bundle import compared
from ortkv._bundle.folder import add_to_report
from ortkv._verify import verify
from ortkv._verify.original import Original
from tools.checks import dry_cuda
from tools.graphs.build import parse

CUDA = "CUDAExecutionProvider"


def sample(scale=1.0):
    rng = np.random.default_rng(0)
    shapes = {"anchors": (1, 4, 3), "x": (1, 50, 3)}
    return {name: scale * rng.standard_normal(s, np.float32) for name, s in shapes.items()}


@pytest.mark.parametrize("right", [True, False])
def test_a_wrong_fusion_in_onnx_runtime_is_not_the_bundles_fault(tmp_path, monkeypatch, right):
    plain = Original.run
    monkeypatch.setattr(Original, "run", lambda *given: {"y": plain(*given)["y"] + 1})
    monkeypatch.setattr("ortkv._verify.run._is_safe_to_fork", lambda: True)
    made = centred(tmp_path, compiled="y = Identity(d)" if right else "y = Neg(d)")
    report = verify(*made)
    assert report.passed == right
    assert ("own optimisations change" in report.summary()) == right


def softmax_by_hand(gain):
    return f"""gain = Constant<value_float={gain}>()  s = Mul(d, gain)  e = Exp(s)
        last = Constant<value_ints=[2]>()  total = ReduceSum(e, last)  y = Div(e, total)"""


@pytest.mark.parametrize("gain", [200.0, 200000.0])
@pytest.mark.parametrize(("axis", "right"), [(2, True), (1, False)])
def test_invented_values_that_overflow_do_not_decide(tmp_path, gain, axis, right):
    stable = f"gain = Constant<value_float={gain}>()  s = Mul(d, gain)  y = Softmax<axis={axis}>(s)"
    made = centred(tmp_path, softmax_by_hand(gain), stable, chunking={"exact": False})
    report = verify(*made, sample=sample(1 / gain))
    assert report.passed == right, report.summary()
    assert "overflow" in report.summary()


def test_an_infinity_made_on_purpose_excuses_nothing(tmp_path):
    infinite = "big = Mul(limit, limit)  huge = Exp(big)  y = Min(d, huge)"
    wrong_when_large = "y = Min(d, small)"
    assert not verify(*centred(tmp_path, infinite, wrong_when_large), sample=sample(1e-5)).passed


ROUNDED = "half = Cast<to=10>(d)  y = Cast<to=1>(half)"


def test_a_lossy_bundle_has_its_error_measured_on_the_sample(cli, tmp_path):
    bundle, model = centred(tmp_path, compiled=ROUNDED, precision="float16")
    assert "with an error that was not measured" in cli("explain", bundle.folder).out
    assert verify(bundle, model).measured["inputs"].startswith("invented inputs")
    feeds = sample()
    report = verify(bundle, model, sample=feeds)
    exact = Original(model).run(feeds)["y"]
    error = np.linalg.norm(exact.astype(np.float16) - exact) / np.linalg.norm(exact)
    assert report.measured == {"inputs": "the sample", "errors": {"y": pytest.approx(error, 1e-3)}}
    add_to_report(bundle, check=report.to_json())
    for said in (report.summary(), cli("explain", bundle.folder).out):
        assert f"Relative L2 error in float16, on the sample:\n  'y': {error:.1e}" in said
        assert "passed" not in said.lower() and "equal" not in said


def test_a_lossy_bundle_may_not_be_grossly_wrong(tmp_path):
    assert not verify(*centred(tmp_path, compiled="y = Abs(d)", precision="bfloat16")).passed


@pytest.mark.parametrize(("precision", "least"), [("float16", 1e-5), ("bfloat16", 5e-4)])
def test_optimize_prints_a_conversions_error(cli, precision, least):
    model = parse(
        """g (float[64] a, float[Q, 64] q) => (float[] y) {
            s = Add(q, a)  h = MatMul(s, w)  r = Relu(h)  y = MatMul(r, w) }"""
    )
    weight = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, "m.onnx")
    said = cli("optimize", "m.onnx", "-o", "b", "--query", "q", "--precision", precision).out
    error = ortkv.Bundle.load("b").manifest.report["check"]["measured"]["errors"]["y"]
    assert least < error < 100 * least
    assert f"in {precision}, on invented inputs (seed 110):\n  'y': {error:.1e}" in said


def test_a_bfloat16_original_is_compared_on_the_cpu(tmp_path):
    text = """g (bfloat16[8, 8] a, bfloat16[Q, 8] q) => (bfloat16[Q, 8] y) {{
        k = {}(a)  y = MatMul(q, k) }}"""
    onnx.save(parse(text.format("Tanh")), path := tmp_path / "m.onnx")
    bundle = ortkv.optimize(path, query="q", target="cuda")
    assert bundle.manifest.report["check"]["passed"]
    report = verify(bundle, parse(text.format("Sigmoid")))
    assert report.checked and not report.passed


def test_an_empty_anchor_is_not_the_bundles_fault(tmp_path):
    feeds = sample() | {"anchors": np.zeros((1, 0, 3))}
    report = verify(*centred(tmp_path, "y = Identity(x)"), sample=feeds)
    assert report.passed and "Not checked: the sample, on which no cache" in report.summary()


@pytest.mark.slow
@pytest.mark.dry_cuda
def test_verify_takes_its_values_from_the_device(tmp_path):
    """The stand-in's kernels compute nothing, so only a check on the CPU could pass."""
    bundle, model = centred(tmp_path)
    command = [sys.executable, "-m", "ortkv", "verify", bundle.folder, model, "--device", "cuda"]
    environment = os.environ | dry_cuda.environment()
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and "differs from the original on CUDA" in done.stdout, done
    assert "never compared" not in done.stderr
    assert not compared.comparisons(ortkv.Bundle.load(bundle.folder).manifest)


def test_a_bundle_says_where_it_was_compared(cli, tmp_path, monkeypatch):
    bundle, model = centred(tmp_path, target="cuda")
    report = verify(bundle, model)
    assert report.to_json()["provider"] == "CPUExecutionProvider"
    add_to_report(bundle, check=report.to_json())
    said = cli("explain", bundle.folder).out
    assert "passed on the CPU only" in said and "never compared with its original on a GPU" in said

    monkeypatch.setattr(compared, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for provider in (compared.CPU, CUDA, CUDA):
            compared.warn_unless_compared(bundle.manifest, provider)
    assert ["never compared with its original on CUDA" in str(w.message) for w in caught] == [True]

    report.provider = CUDA  # What the check returns on a GPU.
    monkeypatch.setattr("ortkv._verify.verify", lambda *_, **__: report)
    assert "on CUDA" in cli("verify", bundle.folder, model, "--device", "cuda").out
    said = cli("explain", bundle.folder).out
    assert "passed on CUDA" in said and "never" not in said
    compared._warned.clear()
    with warnings.catch_warnings(action="error"):
        compared.warn_unless_compared(ortkv.Bundle.load(bundle.folder).manifest, CUDA)


A, Q = np.float32([[1, 2], [3, 5]]), np.float32([[1, 0], [0.5, 2], [3, 3]])
OPTIONAL = """has = OptionalHasElement(b)
    k = If(has) <then_branch = t () => (float[] x) { v = OptionalGetElement(b)  x = Add(a, v) },
                 else_branch = e () => (float[] z) { z = Identity(a) }>"""
LABELS = 'k = ai.onnx.ml.LabelEncoder<keys_strings=["x", "None"], values_floats=[2.0, 3.0]>(b)'
VECTOR = 'v = ai.onnx.ml.DictVectorizer<string_vocabulary=["x", "z"]>(b)  k = Add(a, v)'


def with_input(kind, body, result="float[Q, 2]", ending="y = Identity(s)"):
    text = f"""<ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 2]>
        g (float[2, 2] a, {kind} b, float[Q, 2] q) => ({result} y) {{
            {body}  s = MatMul(q, k)  {ending} }}"""
    return onnx.parser.parse_model(text)


@pytest.mark.parametrize(
    ("kind", "body", "given"),
    [
        ("optional(float[2])", OPTIONAL, {}),
        ("optional(float[2])", OPTIONAL, {"b": None}),
        ("optional(float[2])", OPTIONAL, {"b": A[0]}),
        ("seq(float[1, 2])", "k = ConcatFromSequence<axis=0>(b)", {"b": [A[:1], A[1:]]}),
        ("map(string, float)", VECTOR, {"b": {"x": 1.5}}),
        ("string[2, 2]", LABELS, {"b": np.array([["x", None], [np.nan, "y"]], object)}),
    ],
    ids=["omitted", "none", "optional", "sequence", "map", "missing strings"],
)
def test_a_sample_holds_whatever_onnx_runtime_takes(kind, body, given):
    model, feeds = with_input(kind, body), {"a": A, "q": Q, **given}
    bundle = ortkv.optimize(model, query="q", sample=feeds)
    check = bundle.manifest.report["check"]
    assert check["passed"] and "the sample, in one call" in check["cases"]
    assert (given.get("b") is None) == any("pass 'b'" in text for text in check["unchecked"])
    assert not verify(bundle, with_input(kind, body, ending="y = Neg(s)"), sample=feeds).passed


@pytest.mark.parametrize(
    ("result", "ending"),
    [
        ("seq(float[Q, 2])", "y = SequenceConstruct(s, {})"),
        ("seq(map(int64, float))", "y = ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1]>({})"),
        ("optional(float[Q, 2])", "y = Optional({})"),
        ("string[Q, 2]", "n = Cast<to=7>({})  y = Cast<to=8>(n)"),
    ],
)
def test_outputs_that_are_not_numeric_tensors_are_compared(result, ending):
    right, wrong = (with_input("float", "k = Mul(a, b)", result, ending.format(v)) for v in "sq")
    bundle = ortkv.optimize(right, query="q")
    assert bundle.manifest.report["check"]["passed"]
    assert not verify(bundle, wrong).passed
