"""ortkv.InferenceSession against onnxruntime.InferenceSession."""

import json
import queue
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortkv
from tools.graphs.build import parse
from tools.graphs.examples import ROLES, assert_same, expected, field, field_feeds, lookup

FEEDS = {name: array for side in field_feeds() for name, array in side.items()}


@pytest.fixture
def path(tmp_path):
    onnx.save(field(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_the_same_calls_give_the_same_answers(path):
    session = ortkv.InferenceSession(
        str(path), None, ["CPUExecutionProvider"], [{}], **ROLES[field]
    )
    wanted = expected(field, FEEDS)
    assert_same(session.run(None, FEEDS), wanted)
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in FEEDS.items()}
    assert_same([value.numpy() for value in session.run_with_ort_values(None, values)], wanted)
    done = queue.Queue()
    session.run_async(None, FEEDS, lambda *arguments: done.put(arguments), "mine")
    results, data, failure = done.get(timeout=60)
    assert_same(results, wanted)
    assert (data, failure, session.hits, session.misses) == ("mine", "", 2, 1)
    session.set_providers(["CPUExecutionProvider"])
    with pytest.warns(UserWarning, match="uncached"):
        binding = session.io_binding()
    for name, array in FEEDS.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("mean")
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), {"mean": wanted["mean"]})


def test_it_can_be_put_in_place_of_the_class_that_a_library_calls(path, monkeypatch):
    wanted = expected(field, FEEDS)
    ours = partial(ortkv.InferenceSession, strict=True, **ROLES[field])
    monkeypatch.setattr(ort, "InferenceSession", ours)
    session = ort.InferenceSession(path)
    for _ in range(2):
        assert_same(session.run(None, FEEDS), wanted)
    assert session.hits == 1


@pytest.mark.parametrize("graph", [field, lookup])
def test_metadata_is_the_originals(graph):
    model = graph()
    onnx.helper.set_model_props(model, {"units": "m/s"})
    theirs = ort.InferenceSession(model.SerializeToString())
    for _ in ("compiled", "kept"):
        ours = ortkv.InferenceSession(model.SerializeToString(), **ROLES[graph])
        for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
            mine, wanted = (
                [(v.name, v.type, v.shape) for v in getattr(s, method)()] for s in (ours, theirs)
            )
            assert mine == wanted
        assert ours.get_modelmeta().custom_metadata_map == {"units": "m/s"}
        assert ours.get_providers() == theirs.get_providers()
        assert ours.get_provider_options() == theirs.get_provider_options()


def test_session_options_apply_and_stay_usable(path, tmp_path):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_profiling = 1, True
    options.profile_file_prefix = str(tmp_path / "profile")
    for _ in range(2):
        session = ortkv.InferenceSession(path, sess_options=options, **ROLES[field])
        assert_same(session.run(None, FEEDS), expected(field, FEEDS))
        events = json.loads(Path(session.end_profiling()).read_text())
        assert sum(event["name"] == "model_run" for event in events) == 1
    assert options.enable_cpu_mem_arena
    assert options.execution_order == ort.ExecutionOrder.DEFAULT


def test_bundles_are_kept_by_content_and_roles(path, tmp_path, compilations):
    ortkv.InferenceSession(path, **ROLES[field])
    ortkv.InferenceSession(path.rename(tmp_path / "moved.onnx"), **ROLES[field])
    assert len(compilations) == 1
    ortkv.InferenceSession(tmp_path / "moved.onnx", query=["probes"])
    assert len(compilations) == 2


def test_changed_external_data_is_noticed(path):
    results = []
    for seed in (0, 1):
        (path.parent / "data").unlink(missing_ok=True)
        onnx.save(field(seed), path, save_as_external_data=True, location="data", size_threshold=0)
        results.append(path.read_bytes())
        wanted = dict(
            zip(
                ["joined", "probed", "mean"],
                ort.InferenceSession(path).run(None, FEEDS),
                strict=True,
            )
        )
        assert_same(ortkv.InferenceSession(path, **ROLES[field]).run(None, FEEDS), wanted)
    assert results[0] == results[1]


def test_a_damaged_bundle_is_compiled_again(path):
    (ortkv.InferenceSession(path, **ROLES[field]).session.bundle.folder / "query.onnx").unlink()
    session = ortkv.InferenceSession(path, **ROLES[field])
    assert_same(session.run(None, FEEDS), expected(field, FEEDS))


def test_an_unusable_cache_folder_only_warns(path, monkeypatch):
    monkeypatch.setenv("ORTKV_CACHE_DIR", str(path))
    with pytest.warns(UserWarning, match="ORTKV_CACHE_DIR"):
        session = ortkv.InferenceSession(path, **ROLES[field])
    assert_same(session.run(None, FEEDS), expected(field, FEEDS))


def test_the_first_call_is_the_sample_where_none_can_be_invented(compilations):
    text = """g (float[1009] flat, int64[2] shape, float[Q, 1] x) => (float[Q, 1009] y) {
        row = Reshape(flat, shape)
        y = MatMul(x, row)
    }"""
    model = parse(text).SerializeToString()
    feeds = {
        "flat": np.arange(1009, dtype="f"),
        "shape": np.array([1, 1009]),
        "x": np.ones((3, 1), "f"),
    }
    session = ortkv.InferenceSession(model, query=["x"])
    assert [value.name for value in session.get_inputs()] == list(feeds)
    with pytest.raises(ortkv.Error, match="first run"):
        _ = session.session
    assert_same(session.run(None, feeds), {"y": np.tile(feeds["flat"], (3, 1))})
    count = len(compilations)
    assert ortkv.InferenceSession(model, query=["x"]).session.manifest.report["checked"]
    assert len(compilations) == count


def test_errors(path):
    with pytest.raises(ortkv.Error, match=r"nothing\.onnx"):
        ortkv.InferenceSession(path.with_name("nothing.onnx"), query=["x"])
    with pytest.raises(TypeError, match="not a ModelProto"):
        ortkv.InferenceSession(field(), query=["points"])
