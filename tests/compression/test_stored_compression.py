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


@pytest.mark.parametrize("target", ["onnxruntime", "portable"])
def test_another_runtime_gets_the_same_answer(tmp_path, target):
    setting = Compression(0.25, repair=TwinKV(0.7))
    folder = bundle("masked field", target).with_compression(setting).save(tmp_path / "bundle")
    anchors = {"anchors": normal(2, 60, 8), "bias": np.float32(np.arange(60) > [[30], [50]]) * -1e9}
    points = {"points": normal(2, 9, 8)}
    known, status = compress(folder, run(folder, "prime", anchors))
    session = ortkv.Session(folder, threads=1)
    small = session.prime(anchors, "stored")
    assert status == 0 and small.compression["receipts"]["swaps"] > 0
    actual = run(folder, "compressed", known | points)["y"]
    np.testing.assert_allclose(actual, session.query(small, points)["y"], atol=1e-5)
    assert session.prime(anchors).compression is None

    model = onnx.load(folder / "compress.onnx")
    onnx.checker.check_model(model, full_check=True)
    domains = {node.domain for node in model.graph.node} | {x.domain for x in model.opset_import}
    assert domains == ({""} if target == "portable" else {"", "ortkv"})
    assert bool(model.functions) == (target != "portable")
    anchors["anchors"][0, 3] = np.nan
    assert compress(folder, run(folder, "prime", anchors))[1] == 10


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
