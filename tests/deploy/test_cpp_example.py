"""Builds examples/cpp against the ONNX Runtime in ORT_PREFIX, as .ci/tests installs it."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from deploy_cases import Case, assert_agree, case
from stream_cases import FEW_STREAMS, STREAMS, assert_streamed, stream_case

from ortkv import Bundle, _native
from tools.graphs import examples

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    assert "ORT_PREFIX" in os.environ, "Set ORT_PREFIX, as docs/deploy.md describes."
    source, build = Path(__file__).parents[2] / "examples/cpp", tmp_path_factory.mktemp("cpp")
    settings = [f"-DCMAKE_PREFIX_PATH={os.environ['ORT_PREFIX']}"]
    settings += ["-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"]
    subprocess.run(["cmake", "-S", source, "-B", build, *settings], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    return build / "run_bundle"


def run(program, given, calls, folder, **environment):
    folders = [folder / str(index) for index in range(1 + len(calls))]
    for place, feeds in zip(folders, [given.anchors, *calls], strict=True):
        place.mkdir()
        for name, array in feeds.items():
            np.save(place / f"{name}.npy", array)
    command = [program, given.bundle.folder, *folders]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    outputs = given.bundle.manifest.outputs
    wanted = [*(place / "outputs" for place in folders), folders[-1] / "flush"]
    written = [place for place in wanted if place.exists()]
    return done, [{o.name: np.load(p / f"{i}.npy") for i, o in enumerate(outputs)} for p in written]


@pytest.mark.parametrize("target", ["portable", "onnxruntime"])
@pytest.mark.parametrize("name", ["flow", "field", "guarded"])
def test_it_agrees_with_the_original(program, name, target, tmp_path):
    given = case(name, target)
    kernels = {} if target == "portable" else {"ORTKV_KERNELS": str(_native.library_path())}
    done, answers = run(program, given, 2 * given.calls, tmp_path, **kernels)
    assert done.returncode == 0, done.stderr
    assert_agree(answers, 2 * given.expected)


def test_functions_run_or_an_old_release_refuses_them(program, tmp_path):
    given = case("flow", "onnxruntime")
    done, answers = run(program, given, given.calls, tmp_path)
    if done.returncode:
        assert "NeedsANewerRuntime" in done.stderr
    else:
        assert_agree(answers, given.expected)


def test_it_writes_nothing_for_a_broken_guard(program, tmp_path):
    given = case("guarded")
    done, answers = run(program, given, [{"rows": 1e5 * given.calls[0]["rows"]}], tmp_path)
    assert (done.returncode, answers) == (1, [])
    assert "breaks a guard" in done.stderr


def test_it_refuses_queries_of_another_batch_size(program, tmp_path):
    given = case("field")
    done, answers = run(program, given, [{n: a[:1] for n, a in given.calls[0].items()}], tmp_path)
    assert (done.returncode, answers) == (1, [])
    assert "needs length 2 on axis 0" in done.stderr


@pytest.mark.parametrize(
    ("name", "target"),
    [*((name, "portable") for name in STREAMS), *((name, "onnxruntime") for name in FEW_STREAMS)],
)
def test_it_streams_and_flushes(program, name, target, tmp_path):
    given = stream_case(name, target)
    kernels = {} if target == "portable" else {"ORTKV_KERNELS": str(_native.library_path())}
    done, answers = run(program, given, given.calls, tmp_path, **kernels)
    assert done.returncode == 0, done.stderr
    assert_streamed(given, answers)


@pytest.mark.parametrize(
    ("second", "written", "message"),
    [
        (np.s_[:], 2, "ends with at least 4 rows"),
        (np.s_[:1], 1, "needs length 3 on axis 0"),
        (np.s_[:, :, :0], 1, "needs a row"),
    ],
)
def test_it_refuses_a_short_stream_and_bad_steps(program, second, written, message, tmp_path):
    given = stream_case("reflected")
    calls = [given.calls[0], {"x": given.calls[1]["x"][second]}]
    done, answers = run(program, given, calls, tmp_path)
    assert (done.returncode, len(answers)) == (1, written)
    assert message in done.stderr


def test_it_reads_format_1(program, tmp_path):
    folder = Path(__file__).parents[1] / "fixtures/format1/query"
    anchors, feeds = examples.field_feeds()
    given = Case(Bundle.load(folder / "bundle"), anchors, [feeds], [])
    done, answers = run(program, given, given.calls, tmp_path, ORTKV_KERNELS=_native.library_path())
    assert done.returncode == 0, done.stderr
    assert_agree(answers, [dict(np.load(folder / "expected.npz"))])


@pytest.mark.parametrize(("version", "update"), [(1, "append"), (2, "append"), (2, "window")])
def test_it_refuses_an_update_that_it_does_not_run(program, tmp_path, version, update):
    entry = {"update": update} if version == 2 else {"grows": {"axis": 2, "rows": "new"}}
    (tmp_path / "manifest.json").write_text(json.dumps({"format": version, "cache": [entry]}))
    done = subprocess.run([program, *[tmp_path] * 3], capture_output=True, text=True)
    assert done.returncode == 1
    assert f"does not run the update {update}" in done.stderr
