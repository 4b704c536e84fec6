"""A stored setting, run as docs/bundle.md says by ONNX Runtime alone."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from attention_models import bundle, normal

import ortkv
from ortkv import Compression, TwinKV


def run(folder, graph, known):
    session = ort.InferenceSession(folder / f"{graph}.onnx")
    values = session.run(None, {x.name: known[x.name] for x in session.get_inputs()})
    return dict(zip((x.name for x in session.get_outputs()), values, strict=True))


def compress(folder, known):
    entry = json.loads((folder / "manifest.json").read_text())["compression"]
    results = run(folder, "compress", known)
    kept = {name: results[output] for name, output in entry["outputs"].items()}
    return known | kept, results[entry["status"]]


@pytest.mark.parametrize(("target", "half"), [("onnxruntime", False), ("portable", True)])
def test_another_runtime_gets_the_same_answer(tmp_path, target, half):
    setting = Compression(0.25, repair=TwinKV(0.7), float16=half)
    folder = bundle("masked field", target).with_compression(setting).save(tmp_path / "bundle")
    anchors = {"anchors": normal(2, 60, 8), "bias": np.float32(np.arange(60) > [[30], [50]]) * -1e9}
    points = {"points": normal(2, 9, 8)}
    known, status = compress(folder, run(folder, "prime", anchors))
    session = ortkv.Session(folder, threads=1)
    small = session.prime(anchors, "stored")
    assert status == 0 and small.compression["receipts"]["swaps"] > 0
    actual = run(folder, session.bundle.to_json()["compression"]["graph"], known | points)["y"]
    np.testing.assert_allclose(actual, session.query(small, points)["y"], atol=1e-5)
    assert session.prime(anchors).compression is None

    model = onnx.load(folder / "compress.onnx")
    onnx.checker.check_model(model, full_check=True)
    domains = {node.domain for node in model.graph.node} | {x.domain for x in model.opset_import}
    assert domains == ({""} if target == "portable" else {"", "ortkv"})
    assert bool(model.functions) == (target != "portable")
    anchors["anchors"][0, 3] = np.nan
    assert compress(folder, run(folder, "prime", anchors))[1] == 10


def test_float16_alone_keeps_every_key_and_reports_overflow(tmp_path):
    folder = bundle("field").with_compression(Compression(float16=True)).save(tmp_path / "bundle")
    exact = run(folder, "prime", {"anchors": normal(2, 60, 8)})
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
    empty = run(folder, "prime", {}) | {pair.positions: np.zeros((1, 2, 0), np.int64)}
    known = run(folder, "compressed", empty | prompt)
    known |= {e.name: known[e.grows.rows] for e in session.manifest.cache if e.grows}
    known, status = compress(folder, known | {pair.positions: np.tile(np.arange(80), (1, 2, 1))})
    cache = session.prime({}, "stored")
    session.step(cache, prompt)
    assert status == 0 and known[pair.positions].shape == (1, 2, 40)
    np.testing.assert_array_equal(known[pair.positions], cache.tensors()[pair.positions])
