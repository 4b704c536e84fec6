import json
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from written_bundles import centred, folded_steps, output, running_sum, two_domains

import ortkv
from ortkv._errors import SampleError
from ortkv._verify import memory, row_blocks, verify
from ortkv._verify.compare import compare
from ortkv._verify.original import LONG_AXIS, Original
from tools.graphs.build import parse

ACROSS_ROWS = "y = Softmax<axis=1>(d)"
ROUNDED = "scaled = Div(d, small)\n y = Round(scaled)"


@pytest.mark.parametrize("make", [centred, two_domains, running_sum])
def test_a_right_bundle_passes(tmp_path, make):
    bundle, model = make(tmp_path)
    for form in (model, model.read_bytes(), onnx.load(model)):
        report = verify(bundle, form)
        assert report.passed, report.summary()
        assert len(report.cases) >= 6
    assert (
        json.loads(json.dumps(report.to_json()))
        == verify(ortkv.Bundle.load(bundle.folder), model).to_json()
    )


def test_a_small_error_fails_and_names_the_output(tmp_path):
    report = verify(*centred(tmp_path, compiled="y = Add(d, small)"))
    assert report.checked and not report.passed
    assert "'y': error" in report.summary()


def test_a_false_claim_of_exact_chunks_fails(tmp_path):
    assert verify(*centred(tmp_path / "a", ACROSS_ROWS, chunking={"exact": False})).passed
    report = verify(*centred(tmp_path / "b", ACROSS_ROWS))
    assert not report.passed
    assert "chunks" in report.summary()


def test_a_freed_length_is_checked_beyond_the_original_length(tmp_path):
    truncated = """start = Constant<value_ints=[0]>()
        end = Constant<value_ints=[6]>()
        y = Slice(d, start, end, one)"""
    assert verify(*centred(tmp_path / "a", rows=6)).passed
    report = verify(*centred(tmp_path / "b", compiled=truncated, rows=6))
    assert not report.passed
    assert "longer call" in report.summary()


def test_a_sample_may_have_another_length_than_a_fixed_export(tmp_path):
    sample = {"anchors": np.random.rand(9, 3), "x": np.random.rand(1, 50, 3)}
    report = verify(*centred(tmp_path, rows=6), sample=sample)
    assert report.passed
    assert any(case.startswith("the sample") for case in report.cases)


@pytest.mark.parametrize(
    "fault", [{"before": "ReduceL1(old, one)"}, {"kept": "Identity(x)"}], ids=["cache", "padding"]
)
def test_a_wrong_step_fails(tmp_path, fault):
    assert not verify(*running_sum(tmp_path, **fault)).passed


@pytest.mark.parametrize(
    ("layout", "step_order", "right"),
    [
        ({"axis": 0, "periods": "B"}, "[0, 1]", True),
        ({"axis": 0, "periods": "B"}, "[1, 0]", False),
        ({"axis": 0, "periods": 1}, "[0, 1]", False),
        ({"axis": 0, "periods": None}, "[0, 1]", True),
        ({"axis": 0, "periods": None}, "[1, 0]", False),
        (None, "[0, 1]", False),
    ],
)
def test_steps_are_joined_only_as_the_manifest_states(tmp_path, layout, step_order, right):
    report = verify(*folded_steps(tmp_path, layout, step_order))
    assert report.checked and not report.failures
    assert report.passed == right


@pytest.mark.parametrize(("step_order", "right"), [("[0, 1]", True), ("[1, 0]", False)])
def test_an_unstated_layout_is_compared_in_one_step_and_says_so(tmp_path, step_order, right):
    report = verify(*folded_steps(tmp_path, {"axis": None, "periods": None}, step_order))
    assert report.checked and report.passed == right
    assert "'y' join" in report.summary()


@pytest.mark.parametrize(
    "ending",
    [
        "y = Concat<axis=1>(prefix, h)",
        "y = Reshape(h, rows)",
        "swapped = Transpose<perm=[1, 0, 2]>(h)  y = Reshape(swapped, rows)",
        "y = Gather<axis=1>(h, last)",
    ],
    ids=["after a prefix", "batch first", "time first", "last row"],
)
def test_the_compiler_states_layouts_that_pass(ending):
    model = parse(
        "g (float[B, 2, 3] prefix, float[B, T, 3] x) => (float[] y) "
        f"<int64[2] rows = {{-1, 3}}, int64 last = {{-1}}> {{ h = Tanh(x)  {ending} }}"
    )
    check = ortkv.optimize(model, grow="x:1").manifest.report["check"]
    assert check["passed"] and not check["notes"]


def test_positions_are_told_from_masks_by_their_use():
    model = parse(
        """g (int64[T] a, int64[T] b, int64[T] pos_mask) => (float[] y, int64[] z, float[] w)
        <int64[1] one = {1}, int64 axis = {0}> {
            angles = Cast<to=1>(a)  y = Cos(angles)
            column = Unsqueeze(b, one)  z = Sub(column, b)
            hidden = Sub(one, pos_mask)  counted = CumSum(hidden, axis)
            more = Cast<to=1>(counted)  w = Sin(more)
        }"""
    )
    assert Original(model).positions == {"a", "b"}


def test_the_uncached_fallback_cannot_pass_the_check(tmp_path):
    bundle, model = centred(tmp_path, compiled="y = Neg(d)", guard=True)
    sample = {"anchors": np.zeros((1, 4, 3)), "x": 100 + np.random.rand(1, 5, 3)}
    report = verify(bundle, model, sample=sample)
    assert not report.passed
    assert "The sample breaks a guard" in report.summary()


def test_inputs_that_avoid_nan_are_found(tmp_path):
    roots = "r = Sqrt(x)\n y = Mul(r, centre)"
    assert verify(*centred(tmp_path / "a", roots)).passed
    assert not verify(*centred(tmp_path / "b", roots, "r = Sqrt(x)\n y = Add(r, centre)")).passed


def test_asks_for_a_sample_when_nothing_invented_is_valid(tmp_path):
    bundle, model = centred(tmp_path, "shifted = Sub(x, limit)\n y = Log(shifted)")
    with pytest.raises(SampleError, match="--sample"):
        verify(bundle, model)
    sample = {"anchors": np.random.rand(1, 4, 3), "x": 60 + np.random.rand(1, 5, 3)}
    assert verify(bundle, model, sample=sample).passed


def test_random_outputs_are_not_called_checked(tmp_path):
    made = centred(tmp_path, "y = RandomNormalLike(d)", outputs=[output("y", random=True)])
    report = verify(*made)
    assert not report.checked
    assert "random" in report.summary()


def test_rounding_is_allowed_the_last_bit_and_no_more(tmp_path):
    sample = {"anchors": np.zeros((1, 4, 3)), "x": np.random.default_rng(0).random((1, 4000, 3))}
    last_bit = "big = Constant<value_float=1000.0002>()\n s = Mul(d, big)\n y = Round(s)"
    report = verify(*centred(tmp_path / "a", ROUNDED, last_bit), sample=sample)
    assert report.passed, report.summary()
    assert report.to_json()["outputs"][0]["error"] > 1e-4
    floored = ROUNDED.replace("Round", "Floor")
    assert not verify(*centred(tmp_path / "b", ROUNDED, floored), sample=sample).passed


@pytest.mark.parametrize("special", [-np.inf, np.nan, np.finfo(np.float32).min, -1e9, -1e4])
def test_special_entries_match_in_place_and_do_not_set_the_scale(special):
    expected = np.array([1, 2, special], np.float32)
    assert compare(expected.copy(), expected, 1e-4).passed
    assert not compare(expected + np.float32([0.01, 0, 0]), expected, 1e-4).passed
    assert not compare(np.float32([1, 2, 0]), expected, 1e-4).passed
    assert not compare(expected, np.float32([1, 2, 0]), 1e-4).passed


def test_shapes_types_and_integers_must_be_equal():
    assert not compare(np.zeros((1, 3)), np.zeros(3), 1e-4).passed
    assert not compare(np.zeros(3, np.float32), np.zeros(3), 1e-4).passed
    assert not compare(np.array([100_000, 1]), np.array([100_001, 1]), 1e-4).passed


ATTENTIONS = {
    "masked": """s = MatMul(q, kt)  scaled = Mul(s, half)  m = Add(scaled, bias)
        p = Softmax<axis=3>(m)  bad = IsNaN(p)  w = Where(bad, half, p)  y = MatMul(w, v)""",
    "key bias": """s = MatMul(q, kt)  row = ReduceMax(bias, rows)  m = Add(row, s)
        p = Softmax(m)  y = MatMul(p, v)""",
    "operator": "k = Transpose<perm=[0, 1, 3, 2]>(kt)  y = Attention(q, k, v, bias)",
    "across rows": "s = MatMul(q, kt)  p = Softmax<axis=2>(s)  y = MatMul(p, v)",
}


@pytest.mark.parametrize("kind", ATTENTIONS)
def test_attention_in_row_blocks_equals_the_original(kind, monkeypatch):
    monkeypatch.setattr(row_blocks, "SCORES_PER_BLOCK", 10_000)
    model = parse(
        "g (float[1, 2, Q, 4] q, float[1, 2, 4, K] kt, float[1, 2, K, 4] v, float[Q, K] bias) "
        f"=> (float[1, 2, Q, 4] y) <float half = {{0.5}}, int64[1] rows = {{0}}> "
        f"{{ {ATTENTIONS[kind]} }}",
        opset=23,
    )
    rng, rows = np.random.default_rng(0), LONG_AXIS + 1
    shapes = {"q": (1, 2, rows, 4), "kt": (1, 2, 4, 7), "v": (1, 2, 7, 4), "bias": (rows, 7)}
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    original = Original(model)
    blocked = original.run(feeds)["y"]
    assert original.ran_in_row_blocks == (kind != "across rows")
    np.testing.assert_allclose(blocked, original.run_as_it_is(feeds)["y"], atol=1e-5)


@pytest.mark.parametrize("opset", [11, 13])
def test_the_rewrites_of_the_original_work_at_an_old_opset(opset):
    model = parse(
        "g (float[Q, 4] q, float[4, K] k, float[K, 4] v) => (float[Q, 4] y, float[Q, 4] whole) "
        "{ s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v)  whole = Floor(y) }",
        opset=opset,
    )
    rng, shapes = np.random.default_rng(0), {"q": (LONG_AXIS, 4), "k": (4, 7)}
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    feeds["v"] = np.tile(np.float32([1, 0.3, 0.3, 0.3]), (7, 1))  # The first column is on a step.
    original = Original(model)
    plain, blocked = original.run_as_it_is(feeds), original.run(feeds)
    assert original.ran_in_row_blocks == (opset == 13)
    np.testing.assert_allclose(blocked["y"], plain["y"], atol=1e-5)
    (noisy,) = original.run_with_noise(feeds, 1)
    assert (noisy["whole"] != plain["whole"]).any(0).tolist() == [True, False, False, False]


def test_weights_may_be_symlinks_into_a_blobs_folder(tmp_path):
    model = parse(
        "g (float[Q, 4] q) => (float[Q, 400] y) "
        "{ s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }"
    )
    for name, shape in (("k", (4, 300)), ("v", (300, 400))):
        weight = np.random.rand(*shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    feeds = {"q": np.random.rand(LONG_AXIS, 4).astype(np.float32)}
    expected = Original(model).run_as_it_is(feeds)["y"]
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    onnx.save(model, blobs / "model.onnx", save_as_external_data=True, location="model.data")
    for name, blob in (("model.onnx", "aa"), ("model.data", "bb")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / blob))
    original = Original(snapshot / "model.onnx")
    np.testing.assert_allclose(original.run(feeds)["y"], expected, atol=1e-5)
    np.testing.assert_allclose(original.run_as_it_is(feeds)["y"], expected, atol=1e-5)
    assert original.ran_in_row_blocks


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse the allocation")
def test_an_original_too_large_for_memory_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "spare_bytes", lambda: 300 << 20)
    wasteful = """size = Constant<value_ints=[20000, 10000]>()
        first = ReduceMax<keepdims=0>(d)  wide = Expand(first, size)  more = Sin(wide)
        total = ReduceMax<keepdims=0>(more)  y = Mul(d, total)"""
    report = verify(*centred(tmp_path, wasteful, "y = Identity(d)"))
    assert not report.checked and not report.passed
    assert "out of memory" in report.summary()
    np.empty(1 << 30, np.uint8)  # The limit is gone again.


def test_bfloat16_inputs_and_outputs_are_compared():
    model = parse(
        "g (bfloat16[Q] x) => (bfloat16[Q] y) { w = Cast<to=1>(x) n = Neg(w) y = Cast<to=16>(n) }"
    )
    x = np.array([1, 2], ml_dtypes.bfloat16)
    y = Original(model).run({"x": x})["y"]
    assert compare(-x, y, 1e-2).passed
    assert not compare(x, y, 1e-2).passed
