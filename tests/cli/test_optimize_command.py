import json
import signal
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from killed_commands import killed_at

import ortkv
import ortkv_passes
from tools.graphs.build import parse

OPTIMIZE = ("optimize", "model.onnx", "-o", "bundle")
ATTENTION = """
    keys = MatMul(anchors, weight)
    columns = Transpose<perm=[0, 2, 1]>(keys)
    queries = MatMul(rows, weight)
    scores = MatMul(queries, columns)
    shares = Softmax(scores)
    y = MatMul(shares, keys)
"""
JOINED = f"rows = Concat<axis=1>(anchors, points) {ATTENTION}"
SLICED = f"anchors = Slice(rows, zero, six, one) {ATTENTION}"
MIXED = (
    "all = Concat<axis=1>(anchors, points) mixed = Softmax<axis=1>(all) y = MatMul(mixed, weight)"
)


def save_model(body=JOINED, inputs="float[1, A, 3] anchors, float[1, Q, 3] points"):
    constants = "<int64[1] zero = {0}, int64[1] one = {1}, int64[1] six = {6}>"
    model = parse(f"g ({inputs}) => (float[1, T, 8] y) {constants} {{ {body} }}")
    weight = np.random.default_rng(0).standard_normal((3, 8), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    onnx.save(model, "model.onnx")


def save_inputs(**lengths):
    feeds = {name: np.random.rand(1, n, 3).astype(np.float32) for name, n in lengths.items()}
    np.savez("in.npz", **feeds)
    return feeds


def contents():
    return {path.name: path.read_bytes() for path in Path("bundle").iterdir()}


@pytest.mark.parametrize("mode", ["query", "split"])
def test_from_a_model_to_outputs(cli, mode):
    if mode == "query":
        save_model()
        role, feeds = ("--query", "points"), save_inputs(anchors=9, points=20)
    else:
        save_model(SLICED, "float[1, T, 3] rows")
        role, feeds = ("--split", "rows:1"), save_inputs(rows=20)
    assert "Check: passed" in cli(*OPTIMIZE, *role, "--sample", "in.npz").out
    assert json.loads(cli("explain", "bundle", "--json").out)["saved_share"] > 0
    cli("verify", "bundle", "model.onnx")
    cli("bench", "bundle", "model.onnx", "--sample", "in.npz", "--seconds", 0)
    cli("run", "bundle", "in.npz", "-o", "out.npz", "--chunk", 3)
    (expected,) = onnxruntime.InferenceSession("model.onnx").run(None, feeds)
    np.testing.assert_allclose(np.load("out.npz")["y"], expected, atol=1e-5)


def test_the_samples_range_is_remembered(cli):
    save_model()
    feeds = save_inputs(anchors=9, points=20)
    cli(*OPTIMIZE, "--query", "points", "--sample", "in.npz")
    np.save("points.npy", 1000 * feeds["points"])
    assert "units" in cli("run", "bundle", "in.npz", "points=points.npy", "-o", "out").err


def test_with_no_role_it_lists_the_choices(cli):
    save_model()
    assert "--query anchors" in cli("optimize", "model.onnx").out
    assert "[1, Q, 3]" in cli(*OPTIMIZE, status=2).out
    assert not Path("bundle").exists()


def test_it_says_why_nothing_is_cached(cli):
    save_model(MIXED)
    text = cli(*OPTIMIZE, "--query", "points").out
    assert "Nothing is cached" in text and "Softmax" in text


def test_compiling_twice_gives_the_same_bytes(cli):
    save_model()
    cli(*OPTIMIZE, "--query", "points")
    first = contents()
    cli(*OPTIMIZE, "--query", "points")
    assert contents() == first


def test_a_bundle_that_differs_is_not_written(cli, monkeypatch):
    save_model(JOINED.replace("Softmax", "Sigmoid"))
    other, compiler = onnx.load("model.onnx"), ortkv_passes.compile_model
    monkeypatch.setattr(ortkv_passes, "compile_model", lambda _, *a, **k: compiler(other, *a, **k))
    save_model()
    assert "'y'" in cli(*OPTIMIZE, "--query", "points", status=1).err
    assert [path.name for path in Path().iterdir()] == ["model.onnx"]
    assert "not run" in cli(*OPTIMIZE, "--query", "points", "--no-check").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*OPTIMIZE, "--query", "pionts"], "'points'"),
        ([*OPTIMIZE, "--split", "points"], "axis"),
        ([*OPTIMIZE, "--query", "points", "--sample", "absent.npz"], "absent.npz"),
        (["optimize", "absent.onnx", "-o", "bundle", "--query", "points"], "absent.onnx"),
        (["optimize", "model.onnx", "-o", ".", "--query", "points"], "source model"),
        (["optimize", "tabular", "-o", "bundle", "--target", "tpu"], "Unknown target 'tpu'"),
        ([*OPTIMIZE, "--query", "points", "--dump", "."], "'model.onnx'"),
        ([*OPTIMIZE, "--query", "points", "--dump", "model.onnx"], "it is a file"),
        ([*OPTIMIZE, "--query", "points", "--dump", "bundle"], "the bundle owns"),
        ([*OPTIMIZE, "--query", "points", "--dump", "bundle/stages"], "the bundle owns"),
    ],
)
def test_bad_input_writes_nothing(cli, arguments, message):
    save_model()
    assert message in cli(*arguments, status=2).err
    assert [path.name for path in Path().iterdir()] == ["model.onnx"]


def test_only_an_earlier_dump_is_cleared(cli, monkeypatch):
    save_model()
    real, given = ortkv_passes.compile_model, []

    def compile_model(*arguments, dump=None, **options):
        given.append((dump, list(dump.iterdir())))
        return real(*arguments, **options)

    monkeypatch.setattr(ortkv_passes, "compile_model", compile_model)
    command, stages = (*OPTIMIZE, "--query", "points", "--dump", "new/stages"), Path("new/stages")
    cli(*command)
    for name in ("04-read.txt", "04-read.onnx", "weights.bin", "notes.txt"):
        (stages / name).write_bytes(Path("model.onnx").read_bytes())
    assert "'notes.txt'" in cli(*command, status=2).err
    (stages / "notes.txt").unlink()
    with pytest.raises(ortkv.Error, match="holds the model"):
        ortkv.optimize(stages / "04-read.onnx", query="points", dump=stages)
    assert len(list(stages.iterdir())) == 3
    cli(*command)
    assert given == [(stages, [])] * 2


@pytest.mark.parametrize(
    ("options", "target"),
    [
        (["--precision", "float16"], "cuda"),
        (["--device", "cuda"], "cuda"),
        (["--device", "cuda", "--target", "portable"], "portable"),
    ],
)
def test_a_device_or_a_precision_chooses_the_target(cli, monkeypatch, options, target):
    available = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: available)
    save_model()
    cli(*OPTIMIZE, "--query", "points", "--no-check", *options)
    assert ortkv.Bundle.load("bundle").manifest.target == target


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_kill_while_writing_leaves_a_whole_bundle(cli):
    save_model()
    for operation in range(1, 100):
        cli(*OPTIMIZE, "--query", "points", "--target", "portable")
        events = ("open", "os.rename", "shutil.rmtree")
        status = killed_at(operation, events, ".bundle.", *OPTIMIZE, "--query", "points")
        cli("verify", "bundle", "model.onnx")
        if status != -signal.SIGKILL:
            break
    assert status == 0 and operation > 5
    assert ortkv.Bundle.load("bundle").manifest.target == "onnxruntime"


@pytest.mark.slow
def test_the_demo_draws_a_picture_and_its_advice_works(cli):
    text = cli("demo", "--columns", 64).out
    assert "Speed-up" in text and "analytic" in text
    assert Path("ortkv-demo/flow.png").read_bytes().startswith(b"\x89PNG")
    for line in text.partition("Try next:")[2].strip().splitlines():
        cli(*line.split()[1:])


@pytest.mark.slow
def test_export_prints_the_command_that_compiles_it(cli):
    pytest.importorskip("torch")
    text = cli("export", "tabular", "-o", "model.onnx", "--save-sample", "in.npz").out
    assert "Check: passed" in cli(*text.partition("Next: ortkv")[2].split()).out
    cli("verify", "BUNDLE", "model.onnx")


@pytest.mark.parametrize("role", ["--grow", "--split"])
@pytest.mark.parametrize("choice", ["scores, lowest", "lowest, scores"])
def test_a_mask_that_is_passed_in_is_invented_in_its_own_convention(cli, role, choice):
    save_model(
        f"""lowest = Constant<value_float=-3.4028234e38>()
        keys = MatMul(x, weight)
        columns = Transpose<perm=[0, 2, 1]>(keys)
        scores = MatMul(keys, columns)
        masked = Where(mask, {choice})
        shares = Softmax(masked)
        y = MatMul(shares, keys)""",
        "float[1, T, 3] x, bool[1, T, T] mask",
    )
    assert "Check: passed" in cli(*OPTIMIZE, role, "x:1", role, "mask:1").out
