"""A stored setting, run as docs/bundle.md says by ONNX Runtime alone."""

import json
import sys

import numpy as np
import onnx
import onnx.reference
import onnxruntime as ort
import pytest
from attention_models import bundle, normal, rows_of

import ortkv
from ortkv import Compression, TwinKV


def run(path, known):
    session = ort.InferenceSession(path)
    values = session.run(None, {x.name: known[x.name] for x in session.get_inputs()})
    return dict(zip((x.name for x in session.get_outputs()), values, strict=True))


def compress(folder, known, runtime=run):
    entry = json.loads((folder / "manifest.json").read_text())["compression"]
    results = runtime(folder / "compress.onnx", known)
    kept = {name: results[output] for name, output in entry["outputs"].items()}
    return known | kept, results[entry["status"]]


@pytest.mark.parametrize(("target", "half"), [("onnxruntime", False), ("portable", True)])
def test_another_runtime_gets_the_same_answer(tmp_path, target, half):
    setting = Compression(0.25, repair=TwinKV(0.7), float16=half)
    folder = bundle("masked field", target).with_compression(setting).save(tmp_path / "bundle")
    anchors = {"anchors": normal(2, 60, 8), "bias": np.float32(np.arange(60) > [[30], [50]]) * -1e9}
    points = {"points": normal(2, 9, 8)}
    known, status = compress(folder, run(folder / "prime.onnx", anchors))
    session = ortkv.Session(folder, threads=1)
    small = session.prime(anchors, "stored")
    assert status == 0 and small.compression["receipts"]["swaps"] > 0
    graph = session.bundle.to_json()["compression"]["graph"]
    actual = run(folder / f"{graph}.onnx", known | points)["y"]
    np.testing.assert_allclose(actual, session.query(small, points)["y"], atol=1e-5)
    assert session.prime(anchors).compression is None

    model = onnx.load(folder / "compress.onnx")
    onnx.checker.check_model(model, full_check=True)
    domains = {node.domain for node in model.graph.node} | {x.domain for x in model.opset_import}
    assert domains == ({""} if target == "portable" else {"", "ortkv"})
    assert bool(model.functions) == (target != "portable")
    anchors["anchors"][0, 3] = np.nan
    assert compress(folder, run(folder / "prime.onnx", anchors))[1] == 10


def in_reference_evaluator(path, known):
    evaluator = onnx.reference.ReferenceEvaluator(onnx.load(path))
    values = evaluator.run(None, {name: known[name] for name in evaluator.input_names})
    return dict(zip(evaluator.output_names, values, strict=True))


def in_openvino(path, known):
    sys.modules["openvino_telemetry"] = None  # Otherwise the import reports itself to a server.
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    model = openvino.Core().compile_model(path, "CPU", settings)
    results = model(
        {name: known[name] for port in model.inputs for name in port.get_names() if name in known}
    )
    return {name: results[port].copy() for port in model.outputs for name in port.get_names()}


@pytest.mark.slow
@pytest.mark.parametrize("runtime", [in_reference_evaluator, in_openvino])
def test_merging_outside_onnx_runtime_loses_no_duplicate(tmp_path, runtime):
    folder = bundle("field", "portable").with_compression(Compression(0.25)).save(tmp_path / "b")
    anchors = normal(2, 10, 8)[:, np.repeat(np.arange(10), [1, 9, 2, 8, 3, 7, 4, 4, 1, 1])]
    exact = runtime(folder / "prime.onnx", {"anchors": anchors}) | {"points": normal(2, 9, 8)}
    known, status = compress(folder, exact, runtime)
    assert status == 0 and all(known[name].shape[2] == 10 for name in exact.keys() - {"points"})
    actual = runtime(folder / "compressed.onnx", known)["y"]
    np.testing.assert_allclose(actual, run(folder / "query.onnx", exact)["y"], atol=1e-5)


@pytest.mark.slow
def test_openvino_brings_back_the_same_orphans(tmp_path):
    """Which of two mutual twins leaves is up to rounding."""
    setting = Compression(0.25, "uniform", TwinKV(0.7, keep_twins=False), merge=False)
    folder = bundle("field", "portable").with_compression(setting).save(tmp_path / "bundle")
    session, anchors = ortkv.Session(folder, threads=1), {"anchors": normal(2, 60, 8)}
    name, exact = session.manifest.attention[0].keys, run(folder / "prime.onnx", anchors)
    unrepaired = session.prime(anchors, Compression(0.25, "uniform", merge=False)).tensors()

    def new_rows(known):
        rows = rows_of(known[name], exact[name])
        return np.sort(np.where(np.isin(rows, rows_of(unrepaired[name], exact[name])), -1, rows))

    actual, expected = (new_rows(compress(folder, exact, way)[0]) for way in (in_openvino, run))
    assert expected.max() >= 0
    np.testing.assert_array_equal(actual, expected)


def test_float16_alone_keeps_every_key_and_reports_overflow(tmp_path):
    folder = bundle("field").with_compression(Compression(float16=True)).save(tmp_path / "bundle")
    exact = run(folder / "prime.onnx", {"anchors": normal(2, 60, 8)})
    known, status = compress(folder, exact)
    assert status == 0
    for name, value in exact.items():
        np.testing.assert_array_equal(known[name], value.astype(np.float16), strict=True)
    assert compress(folder, {name: 1e5 * value for name, value in exact.items()})[1] == 13


def test_a_stored_setting_for_a_growing_cache(tmp_path):
    folder = bundle("decoder").with_compression(Compression(0.5)).save(tmp_path / "bundle")
    session = ortkv.Session(folder, threads=1)
    (pair,) = session.manifest.attention
    prompt = {"x": normal(1, 80, 8), "mask": np.int64([np.arange(80) > 4])}
    empty = run(folder / "prime.onnx", {}) | {pair.positions: np.zeros((1, 2, 0), np.int64)}
    known = run(folder / "compressed.onnx", empty | prompt | {"length": np.array(0)})
    known |= {e.name: known[e.grows.rows] for e in session.manifest.cache if e.grows}
    known, status = compress(folder, known | {pair.positions: np.tile(np.arange(80), (1, 2, 1))})
    cache = session.prime({}, "stored")
    session.step(cache, prompt)
    assert status == 0 and known[pair.positions].shape == (1, 2, 40)
    np.testing.assert_array_equal(known[pair.positions], cache.tensors()[pair.positions])
