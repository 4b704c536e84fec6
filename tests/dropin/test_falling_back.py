"""What cannot be cached runs as it is, with one warning. Mistakes raise."""

import inspect
import pickle

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from differential import (
    ATTENTION,
    FEEDS,
    assert_alike,
    assert_same_interface,
    attention,
    ours,
    run_async,
    value,
    warns_once,
)
from onnxruntime.capi.onnxruntime_pybind11_state import OrtValueVector

import ortkv
import ortkv_passes
from tools.graphs.build import parse, random_weights

MODEL = attention().SerializeToString()
VALUES = {name: value(array) for name, array in FEEDS.items()}


def in_ort_format(folder):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "model.ort"), 4
    ort.InferenceSession(MODEL, options)
    return folder / "model.ort"


def run_bound(session, binding):
    for name, array in FEEDS.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def run_vector(session):
    feeds, fetches = OrtValueVector(), OrtValueVector()
    for item in VALUES.values():
        feeds.push_back(item._get_c_value())
    device = ort.OrtDevice.make("cpu", 0)._get_c_device()
    session.run_with_ortvaluevector(ort.RunOptions(), list(FEEDS), feeds, ["y"], fetches, [device])
    return [fetches[0].numpy().copy()]


def assert_every_run_answers(session, theirs):
    wanted = theirs.run(None, FEEDS)
    assert_alike(session.run(None, FEEDS), wanted)
    assert_alike(run_async(session, None, FEEDS), wanted)
    assert_alike([v.numpy() for v in session.run_with_ort_values(None, VALUES)], wanted)
    assert_alike(run_bound(session, session.io_binding()), wanted)
    assert_alike(run_bound(session, ort.IOBinding(session)), wanted)
    assert_alike(run_vector(session), wanted)


@pytest.mark.parametrize(
    ("source", "roles", "reason"),
    [
        (in_ort_format, {}, "own format"),
        (lambda folder: in_ort_format(folder).read_bytes(), {}, "own format"),
        (lambda _: MODEL, {"query": None}, "No input has a role"),
        (lambda _: MODEL, {"query": None, "grow": {"a": 1}}, "fixed at 4"),
    ],
)
def test_a_model_that_cannot_be_compiled(source, roles, reason, tmp_path):
    model = source(tmp_path)
    with warns_once(reason):
        session, theirs = ours(model, **roles), ort.InferenceSession(model)
        assert_every_run_answers(session, theirs)
    assert_same_interface(session, theirs)
    assert (session.hits, session.misses, session.fallbacks) == (0, 0, 6)
    with pytest.raises(ortkv.Error, match=reason):
        _ = session.session
    with pytest.raises(ortkv.Error, match=reason):
        ours(model, **roles, strict=True)


def test_a_fault_in_the_compiler(monkeypatch):
    monkeypatch.setattr(ortkv_passes, "compile_model", lambda *_, **__: {}["fault"])
    with pytest.warns(UserWarning, match="KeyError: 'fault'") as caught:
        session = ortkv.InferenceSession(MODEL, query=["q"])
    assert caught[0].filename == __file__
    assert_alike(session.run(None, FEEDS), ort.InferenceSession(MODEL).run(None, FEEDS))


def test_a_bundle_that_fails_its_check(monkeypatch, store_folder):
    real = ortkv_passes.compile_model
    monkeypatch.setattr(
        ortkv_passes, "compile_model", lambda _, *a, **k: real(attention(1), *a, **k)
    )
    with warns_once("differs from the original"):
        session = ours(MODEL, check=True)
    assert_alike(session.run(None, FEEDS), ort.InferenceSession(MODEL).run(None, FEEDS))
    assert not store_folder.exists()
    with pytest.raises(ortkv.CheckError):
        ours(MODEL, check=True, strict=True)


@pytest.mark.filterwarnings("ignore:An .* runs uncached")
def test_a_session_outlives_its_file(tmp_path):
    path = tmp_path / "model.onnx"
    for _ in ("cold", "warm"):
        path.write_bytes(MODEL)
        session, theirs = ours(path), ort.InferenceSession(path)
        onnx.save(attention(1), path)
        assert_every_run_answers(session, theirs)
        assert (session.hits, session.misses, session.fallbacks) == (2, 1, 3)
    session.set_providers(["CPUExecutionProvider"])
    theirs.set_providers(["CPUExecutionProvider"])  # which reads the file again
    assert_every_run_answers(session, theirs)


def test_a_strict_session_raises_for_a_call_too():
    session = ours(MODEL, strict=True)
    with pytest.raises(ortkv.Error, match="An IOBinding cannot be cached"):
        session.io_binding()


def test_a_split_with_no_boundary():
    model = parse("g (float[N, 4] q) => (float[N, 4] y) { y = Tanh(q) }").SerializeToString()
    session, feeds = ours(model, query=None, split={"q": 0}), {"q": FEEDS["q"]}
    with warns_once("anchors=N"):
        for anchors in (None, None, 2):
            assert_alike(session.run(None, feeds, anchors=anchors), [np.tanh(FEEDS["q"])])
    assert (session.misses, session.fallbacks) == (1, 2)
    with pytest.raises(ortkv.Error, match="number of rows"):
        session.run(None, feeds, anchors=-1)


def test_every_method_and_attribute_of_onnx_runtime():
    session, theirs = ours(MODEL), ort.InferenceSession(MODEL)
    assert isinstance(session, ort.InferenceSession)
    assert [name for name in dir(theirs) if not hasattr(session, name)] == []
    assert not hasattr(session, "_repr_html_")
    assert (session._model_bytes, session._model_path) == (MODEL, None)
    for name, method in inspect.getmembers(theirs, inspect.ismethod):
        if not name.startswith("_"):
            parameters = list(inspect.signature(method).parameters)
            own = list(inspect.signature(getattr(session, name)).parameters)
            assert own[: len(parameters)] == parameters
    for name in ("get_provider_options", "get_tuning_results", "get_profiling_start_time_ns"):
        assert getattr(session, name)() == getattr(theirs, name)()
    for name in ("get_input_memory_infos", "get_output_memory_infos"):
        assert [m.name for m in getattr(session, name)()] == [
            m.name for m in getattr(theirs, name)()
        ]
    session.set_ep_dynamic_options({"ep.dynamic.workload_type": "Default"})
    session.set_tuning_results([])


@pytest.mark.filterwarnings("ignore:The model runs uncached")
@pytest.mark.parametrize("query", [["q"], None])
def test_a_bad_call_raises_what_onnx_runtime_raises(query):
    session, theirs = ours(MODEL, query=query), ort.InferenceSession(MODEL)
    for names, feeds in [
        (None, {"a": FEEDS["a"]}),
        (None, FEEDS | {"other": FEEDS["a"]}),
        (["other"], FEEDS),
        (None, FEEDS | {"q": FEEDS["q"][:, :3]}),
        (None, FEEDS | {"q": FEEDS["q"].astype(str)}),
    ]:
        with pytest.raises(Exception, match=r".") as wanted:
            theirs.run(names, feeds)
        with warns_once(None), pytest.raises(wanted.type) as found:
            session.run(names, feeds)
        for error in (found.value, pickle.loads(pickle.dumps(found.value))):
            assert isinstance(error, ortkv.Error)
            assert isinstance(error, wanted.type)
    with pytest.raises(ValueError, match="Missing input 'q'"):
        session.run_async(None, {"a": FEEDS["a"]}, print, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"query": ["qq"]}, "no input 'qq'. Did you mean 'q'"),
        ({"query": {"q": 2}}, "has no axis 2"),
        ({"split": {"q": 0}}, "two roles"),
        ({"query": None, "split": {"q": 0}, "grow": {"a": 0}}, "cannot be combined"),
        ({"query": None, "grow": ["q"]}, "needs its row axis"),
        ({"queries": ["q"]}, "Unknown argument 'queries'"),
        ({"sample": {"a": FEEDS["a"]}}, "The sample has no 'q'"),
        ({"sample": FEEDS | {"b": 1}}, "no input 'b'"),
        ({"sample": FEEDS | {"a": FEEDS["a"].T}}, r"has shape \[4, 5\]"),
        ({"anchors": "many"}, "number of rows"),
        ({"recent_bytes": None}, "number of bytes"),
        ({"custom_ops": ["nothing.so"]}, "does not exist"),
        ({"providers": ["NoExecutionProvider"]}, "not in this build"),
    ],
)
def test_mistakes_raise(arguments, message, tmp_path):
    for model in (MODEL, in_ort_format(tmp_path)):
        with warns_once(None), pytest.raises(ortkv.Error, match=message):
            ours(model, **arguments)


def test_a_sample_that_the_original_rejects_raises():
    text = "g (float[N, 4] a, int64[M] q) => (float[M, 4] y) { k = Tanh(a) y = Gather(k, q) }"
    with pytest.raises(ortkv.Error, match="fails on the sample"):
        ours(parse(text).SerializeToString(), sample={"a": FEEDS["a"], "q": [1, 9]}, check=True)


def test_a_provider_that_cannot_start_raises(monkeypatch):
    ours(MODEL)
    monkeypatch.setattr(ort.InferenceSession, "get_providers", lambda _: [])
    for query in (["q"], ["a"], None):  # stored, to be compiled, and never cached
        with pytest.raises(ortkv.Error, match="could not start"):
            ours(MODEL, query=query, providers="cpu")


def test_another_unknown_argument_is_ignored():
    with warns_once("'device' is unknown"):
        ours(MODEL, device="cpu", strict=True)


def in_kelvin(seed):
    """Invented inputs give NaN, so compiling waits for a call."""
    text = ATTENTION.replace("k = MatMul(a, W)", "d = Sub(a, zero) x = Log(d) k = MatMul(x, W)")
    weights = random_weights(seed, W=(4, 4)) | {"zero": np.float32(273)}
    return parse(text, weights).SerializeToString()


def test_a_file_that_changes_before_a_deferred_compile(tmp_path, store_folder):
    (path := tmp_path / "model.onnx").write_bytes(in_kelvin(0))
    session, theirs = ours(path, check=True), ort.InferenceSession(path)
    feeds = FEEDS | {"a": FEEDS["a"] + 280}
    path.write_bytes(in_kelvin(1))
    with warns_once("changed after the session was made"):
        for _ in range(2):
            assert_alike(session.run(None, feeds), theirs.run(None, feeds))
    assert not store_folder.exists()


def test_a_bad_first_call_does_not_end_the_wait():
    session, feeds = ours(in_kelvin(0), check=True), FEEDS | {"a": FEEDS["a"] + 280}
    with warns_once(None):
        with pytest.raises(ValueError, match="missing"):
            session.run(None, {"a": feeds["a"]})
        assert_alike(session.run(None, feeds), ort.InferenceSession(in_kelvin(0)).run(None, feeds))
    assert (session.misses, session.fallbacks) == (1, 0)


def test_an_input_that_is_always_empty_passes_the_check():
    text = "g (int64[0, 5] a, int64[M, 5] q) => (int64[?, 5] y) { y = Concat<axis=0>(a, q) }"
    feeds = {"a": np.ones((0, 5), np.int64), "q": np.ones((2, 5), np.int64)}
    session = ours(parse(text).SerializeToString(), check=True, strict=True)
    assert_alike(session.run(None, feeds), [feeds["q"]])
