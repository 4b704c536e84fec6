"""Every session option gives ONNX Runtime's answer, with a cold store and with a warm one."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from differential import (
    FEEDS,
    assert_alike,
    assert_same_interface,
    attention,
    ours,
    value,
    warns_once,
)

import ortkv
from tools.graphs.build import parse, random_weights

OTHER = [random_weights(seed, W=(4, 4))["W"] for seed in (1, 2)]
VALUES = [value(array) for array in OTHER]
RAW = [array.tobytes() for array in OTHER]
FOLDER = "session.model_external_initializers_file_folder_path"
LEVEL = ort.GraphOptimizationLevel


def made(*changes):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    for change in changes:
        change(options)
    return options


def setting(name, chosen):
    return lambda options: setattr(options, name, chosen)


def entry(key, text="1"):
    return lambda options: options.add_session_config_entry(key, text)


def adding(index):
    return lambda options: options.add_initializer("W", VALUES[index])


def fixing(name, length):
    return lambda options: options.add_free_dimension_override_by_name(name, length)


def assert_answers_alike(model, changes, warning=None, **arguments):
    theirs = ort.InferenceSession(model, made(*changes))
    with warns_once(warning):
        session = ours(model, made(*changes), **arguments)
        for _ in range(2):
            assert_alike(session.run(None, FEEDS), theirs.run(None, FEEDS))
    assert_same_interface(session, theirs)
    assert (session.hits, session.fallbacks) == ((0, 2) if warning else (1, 0))


UNOPTIMISED = setting("graph_optimization_level", LEVEL.ORT_DISABLE_ALL)
CHANGES = {
    "parallel": ([setting("execution_mode", ort.ExecutionMode.ORT_PARALLEL)], None),
    "no arena": ([setting("enable_cpu_mem_arena", False)], None),
    "unoptimised": ([UNOPTIMISED], None),
    "entry": ([entry("session.disable_prepacking")], None),
    "strict shapes": ([entry("session.strict_shape_type_inference")], None),
    "fixed anchors": ([fixing("N", 5)], None),
    "fixed queries": ([fixing("M", 3)], None),
    "added weight": ([adding(0)], "add other values for 'W'"),
    "added weight, unoptimised": ([adding(0), UNOPTIMISED], None),
    "another added weight": ([adding(1), UNOPTIMISED], None),
    "approximate": ([entry("optimization.enable_gelu_approximation")], "changes the original's"),
}


def test_options_in_one_store(compilations):
    """Each finds the bundles of all before it, and then its own."""
    model = attention().SerializeToString()
    ours(model)
    for _ in ("cold", "warm"):
        compilations.clear()
        for changes, warning in CHANGES.values():
            assert_answers_alike(model, changes, warning)
    assert not compilations


@pytest.mark.slow
@pytest.mark.parametrize("case", CHANGES)
def test_options_with_the_self_check(case):
    assert_answers_alike(attention().SerializeToString(), *CHANGES[case], check=True)


@pytest.mark.parametrize("check", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("way", ["folder", "values", "memory"])
def test_external_weights_that_the_options_supply(way, check, tmp_path, compilations):
    path = tmp_path / "model.onnx"
    onnx.save(attention(), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    for index in (0, 1, 0):
        (folder := tmp_path / str(index)).mkdir(exist_ok=True)
        (folder / "w.bin").write_bytes(RAW[index])
        supply = {
            "folder": entry(FOLDER, str(folder)),
            "values": lambda o, i=index: o.add_external_initializers(["W"], [VALUES[i]]),
            "memory": lambda o, i=index: o.add_external_initializers_from_files_in_memory(
                ["w.bin"], [RAW[i]], [len(RAW[i])]
            ),
        }
        assert_answers_alike(path.read_bytes(), [supply[way]], check=check)
    assert len(compilations) == 2


def test_the_optimised_model_is_the_users_own(tmp_path):
    model, saved = attention().SerializeToString(), tmp_path / "saved.onnx"
    options = made(setting("optimized_model_filepath", str(saved)))
    ort.InferenceSession(model, options)
    wanted = onnx.load(saved).graph
    for _ in ("cold", "warm"):
        saved.unlink()
        session = ours(model, options, strict=True)
        session.run(None, FEEDS)
        session.get_input_memory_infos()  # which loads the last of the bundle's graphs
        assert onnx.load(saved).graph == wanted


def test_the_options_are_copied_and_left_alone():
    """Later changes are for later sessions, though a graph may be loaded only then."""
    model, options = attention().SerializeToString(), made(UNOPTIMISED)
    session, theirs = ours(model, options), ort.InferenceSession(model, options)
    with pytest.raises(RuntimeError, match="force_spinning_stop"):
        options.get_session_config_entry("session.force_spinning_stop")
    options.add_initializer("W", VALUES[0])
    options.intra_op_num_threads = 2
    assert session.get_session_options().intra_op_num_threads == 1
    for feeds in (FEEDS, FEEDS | {"q": FEEDS["q"][:0]}, FEEDS | {"a": FEEDS["a"][:0]}):
        assert_alike(session.run(None, feeds), theirs.run(None, feeds))
    assert session.fallbacks


def test_an_uncached_session_has_the_originals_profile(tmp_path):
    changes = setting("enable_profiling", True), setting("profile_file_prefix", str(tmp_path / "p"))
    with warns_once("No input has a role"):
        session = ortkv.InferenceSession(attention().SerializeToString(), made(*changes))
    session.run(None, FEEDS)
    events = json.loads(Path(session.end_profiling()).read_text())
    assert sum(event["name"] == "model_run" for event in events) == 1
    assert len(list(tmp_path.glob("p*.json"))) == 1


def test_options_in_the_model(monkeypatch):
    model = attention()
    config = {"session_options": {"intra_op_num_threads": 1}}
    onnx.helper.set_model_props(model, {"ort_config": json.dumps(config)})
    ours(model.SerializeToString(), strict=True)
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    with warns_once("read from the model"):
        session = ours(model.SerializeToString())
    assert session.get_session_options().intra_op_num_threads == 1


def test_a_lora_adapter_applies(tmp_path):
    text = """g (float[N, 4] a, float[M, 4] q, float[4, 4] W) => (float[M, N] y) {
        k = MatMul(a, W) t = Transpose(k) y = MatMul(q, t) }"""
    model = parse(text, random_weights(W=(4, 4))).SerializeToString()
    written, adapter, adapted = ort.AdapterFormat(), ort.LoraAdapter(), ort.RunOptions()
    written.set_parameters({"W": VALUES[0]})
    written.export_adapter(str(tmp_path / "lora"))
    adapter.Load(str(tmp_path / "lora"))
    adapted.add_active_adapter(adapter)
    session, theirs = ours(model), ort.InferenceSession(model, made())
    assert not np.allclose(*(theirs.run(None, FEEDS, o)[0] for o in (None, adapted)))
    with warns_once("LoRA"):
        for options in (ort.RunOptions(), adapted, adapted, None):
            assert_alike(session.run(None, FEEDS, options), theirs.run(None, FEEDS, options))
    assert (session.hits, session.fallbacks) == (1, 2)


def test_options_that_hold_a_provider():
    (cpu,) = (d for d in ort.get_ep_devices() if d.ep_name == "CPUExecutionProvider")
    for _ in ("cold", "warm"):
        changes = [lambda options: options.add_provider_for_devices([cpu], {})]
        assert_answers_alike(attention().SerializeToString(), changes, check=True)
