"""Wherever the disk fills, the caller gets an `ortkv.Error` and keeps what was there."""

import signal
import tempfile
from contextlib import contextmanager

import numpy as np
import onnxruntime as ort
import pytest

import ortkv
from ortkv._cli import main
from tools.graphs.examples import ROLES, assert_same, expected, field, field_feeds

resource = pytest.importorskip("resource")
ANCHORS, QUERIES = field_feeds(points=40)
LIMITS = [0, 100, 700, 1500, 3000, 4000, 5000, 1 << 20]


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The temporary folder, which Python has yet to find."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


@pytest.fixture(scope="module")
def bundle():
    return ortkv.optimize(field(), **ROLES[field], check=False)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def compiling(**arguments):
    return lambda *_: ortkv.optimize(field(), **ROLES[field], check=False, **arguments)


WRITERS = {
    "optimize": compiling(),
    "optimize with options": compiling(session_options=ort.SessionOptions()),
    "save": lambda bundle, path: bundle.save(path),
    "save a cache": lambda bundle, path: ortkv.Session(bundle).prime(ANCHORS).save(path),
    "with_compression": lambda bundle, _: bundle.with_compression(ortkv.Compression(0.5)),
    "graph_path": lambda bundle, _: ortkv.Bundle.load(bundle.folder).graph_path("float16"),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_the_python_api(writer, bundle, scratch, tmp_path):
    WRITERS[writer](bundle, tmp_path / "out")
    earlier, failed = contents(tmp_path), []
    for limit in LIMITS:
        tempfile.tempdir = None
        try:
            with files_of_at_most(limit):
                WRITERS[writer](bundle, tmp_path / "out")
        except ortkv.Error:
            failed.append(limit)
        assert contents(tmp_path) == earlier
    assert 0 in failed
    assert LIMITS[-1] not in failed


@pytest.mark.filterwarnings("ignore:The model (runs uncached|will be compiled again)")
def test_the_drop_in_still_answers(scratch):
    model, cached = field().SerializeToString(), []
    for limit in LIMITS:
        tempfile.tempdir = None
        with files_of_at_most(limit):
            session = ortkv.InferenceSession(model, **ROLES[field], check=False)
            found = session.run(None, ANCHORS | QUERIES)
        assert_same(found, expected(field, ANCHORS, QUERIES))
        cached.append(session.misses)
    assert (cached[0], cached[-1]) == (0, 1)


@pytest.mark.parametrize("output", ["out.npz", "out"])
def test_the_run_command(output, bundle, tmp_path, capsys):
    np.savez(tmp_path / "in.npz", **ANCHORS, **QUERIES)
    arguments = ["run", str(bundle.folder), str(tmp_path / "in.npz"), "-o", str(tmp_path / output)]
    assert main(arguments) == 0
    earlier, statuses = contents(tmp_path), set()
    for limit in LIMITS:
        capsys.readouterr()
        with files_of_at_most(limit):
            statuses.add(status := main(arguments))
        assert status == 0 or "Error: Cannot write" in capsys.readouterr().err
        assert contents(tmp_path).items() >= earlier.items()
    assert statuses == {0, 2}
