"""What session options give a model goes into its bundle, which then runs without them."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support.graphs import CROSS, INPUTS, graph

import ortkv
from tools.graphs.oracle import assert_close, quiet_options, random_feeds

FOLDER = "session.model_external_initializers_file_folder_path"
OTHER = np.random.default_rng(0).normal(size=(2, 8, 8)).astype("f4")
VALUES, RAW = [ort.OrtValue.ortvalue_from_numpy(x) for x in OTHER], (OTHER / 2).tobytes()
FEEDS = random_feeds(graph(CROSS), A=5, Q=3)


def compiled(model, options):
    """A bundle that answers as ONNX Runtime does with these options."""
    expected = ort.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, FEEDS)
    bundle = ortkv.optimize(model, query="q", session_options=options, check=False)
    session = ortkv.Session(bundle, threads=1)
    assert_close(session.run(None, FEEDS), expected)
    assert len(bundle.manifest.cache) >= 2 and not session.fallbacks
    return bundle


def all_values(options, _):
    options.add_external_initializers(["w0", "w1"], VALUES)


def one_value(options, _):
    options.add_external_initializers(["w1"], VALUES[:1])


def memory(options, _):
    options.add_external_initializers_from_files_in_memory(["w.bin"], [RAW], [len(RAW)])


def folder(options, other):
    other.mkdir()
    (other / "w.bin").write_bytes(RAW)
    options.add_session_config_entry(FOLDER, str(other))


def one_value_and_folder(options, other):
    one_value(options, other)
    folder(options, other)


WAYS = [all_values, memory, folder, one_value_and_folder]


@pytest.mark.parametrize(
    ("way", "by_path"), [*((way, by) for way in WAYS for by in (False, True)), (one_value, True)]
)
def test_external_weights(way, by_path, tmp_path):
    path, options = tmp_path / "model.onnx", quiet_options()
    onnx.save(graph(CROSS), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    way(options, tmp_path / "other")
    compiled(str(path) if by_path else path.read_bytes(), options)


def test_an_added_initializer_applies_where_the_optimiser_cannot_read_the_stored_one():
    (options := quiet_options()).add_initializer("w0", VALUES[0])
    compiled(graph(CROSS, w0=OTHER[0]).SerializeToString(), options)
    compiled(graph(CROSS, f"{INPUTS}, float[8,8] w0").SerializeToString(), options)
    with pytest.raises(ortkv.Error, match="other values for 'w0'"):
        compiled(graph(CROSS).SerializeToString(), options)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    compiled(graph(CROSS).SerializeToString(), options)


def test_lengths_that_the_options_fix():
    model, options = graph(CROSS), quiet_options()
    model.graph.input[1].type.tensor_type.shape.dim[1].denotation = "DATA_BATCH"
    options.add_free_dimension_override_by_name("A", 5)
    options.add_free_dimension_override_by_denotation("DATA_BATCH", 3)
    inputs = compiled(model.SerializeToString(), options).manifest.inputs
    assert [entry.shape for entry in inputs] == [(1, 5, 8), (1, 3, 8)]


def test_a_weight_that_nothing_reads_may_have_a_type_that_onnx_runtime_lacks():
    compiled(graph(CROSS, unread=np.ones(1, "c8")).SerializeToString(), quiet_options())


def test_trial_loads_write_no_file_and_leave_the_options_as_they_were(tmp_path):
    options = quiet_options()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    ortkv.optimize(graph(CROSS), query="q", session_options=options, check=False)
    assert not any(tmp_path.iterdir())
    assert options.enable_profiling and options.optimized_model_filepath
    assert options.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_ALL
