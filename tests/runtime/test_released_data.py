"""Bundles and caches that a released ortkv wrote. tools/generate/fixtures.py made the archives."""

import json
import shutil
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import ortkv
from ortkv._bundle.folder import seal
from ortkv_format.codec import parse_header, parse_manifest
from ortkv_format.encodings import graph_for
from ortkv_format.manifest import Encoding, RowLayout
from tools.generate.fixtures import SETTINGS
from tools.graphs.examples import assert_same

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"
MODES = ["query", "split", "grow"]
LOSSY = [(m, name) for m in MODES for name in SETTINGS if (m, name) != ("grow", "merge")]
CASES = [*((m, "exact") for m in MODES), *LOSSY, *((m, f"stored_{name}") for m, name in LOSSY)]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    for mode in MODES:
        with tarfile.open(FIXTURES / f"{mode}.tar.xz") as archive:
            archive.extractall(root / mode, filter="data")
    return root


def read(path):
    return dict(np.load(path))


def bundle_of(case):
    return case / "bundle" if (case / "bundle").exists() else case.parent / "exact" / "bundle"


def primed_again(session, case, setting):
    cache = session.prime(read(case.parent / "anchors.npz"), setting)
    if session.manifest.mode == "grow":
        session.step(cache, read(case.parent / "call0.npz"))
    return cache


def assert_answers_as_released(session, cache, case):
    grows = session.manifest.mode == "grow"
    calls, answers = sorted(case.parent.glob("call*"))[grows:], sorted(case.glob("answers*"))
    assert calls
    for feeds, wanted in zip(calls, answers, strict=True):
        assert_same((session.step if grows else session.query)(cache, read(feeds)), read(wanted))


@pytest.mark.parametrize("mode", MODES)
def test_format_1_gives_the_originals_answers(mode):
    session = ortkv.Session(FIXTURES / mode / "bundle")
    cache = session.load_cache(FIXTURES / mode / "cache.safetensors")
    feeds, wanted = (read(FIXTURES / mode / f"{name}.npz") for name in ("feeds", "expected"))
    assert session.manifest.mode == mode
    assert_same(session.query(cache, feeds), wanted)


@pytest.mark.parametrize(("mode", "name"), CASES)
def test_a_saved_cache_answers_as_it_did_and_saves_again(released, tmp_path, mode, name):
    case = released / mode / name
    session = ortkv.Session(bundle_of(case), threads=1)
    cache = session.load_cache(case / "cache.safetensors", read(case.parent / "anchors.npz"))
    assert (session.manifest.format, cache.compression is None) == (1, name == "exact")
    if "repair" in name:
        assert cache.compression["receipts"]["swaps"] > 0
    cache.save(tmp_path / "again")
    assert_answers_as_released(session, cache, case)
    assert_answers_as_released(session, session.load_cache(tmp_path / "again"), case)
    if (mode, name) == ("grow", "budget"):
        assert cache.length == 90
        assert cache.tensors()[session.manifest.attention[0].keys].shape[2] <= 12


@pytest.mark.parametrize(("mode", "name"), LOSSY)
def test_a_stored_setting_makes_the_same_cache(released, mode, name):
    case = released / mode / f"stored_{name}"
    session = ortkv.Session(case / "bundle", threads=1)
    assert_answers_as_released(session, primed_again(session, case, "stored"), case)


@pytest.mark.parametrize("mode", MODES)
def test_the_migration_declares_what_format_1_implied(mode):
    data = json.loads((FIXTURES / mode / "bundle/manifest.json").read_text())
    untouched = json.dumps(data)
    manifest, grows = parse_manifest(data), mode == "grow"
    assert json.dumps(data) == untouched
    assert {entry.update for entry in manifest.cache} == {"append" if grows else "fixed"}
    assert [e.encoding for e in manifest.cache] == [Encoding(e["dtype"]) for e in data["cache"]]
    assert {output.layout for output in manifest.outputs} == {RowLayout(1, 1) if grows else None}

    header = {"format": 1, "fingerprint": "", "anchors_digest": "", "length": 0, "symbols": {}}
    header["compression"] = None
    for graph, expected in [
        ("query", Encoding("float32", "all")),
        ("compressed", Encoding("float32", "chosen")),
        ("float16", Encoding("float16", "chosen")),
    ]:
        encodings = parse_header(header | {"graph": graph}, manifest).encodings
        assert encodings[manifest.attention[0].values] == expected
        assert graph_for(manifest, encodings) == graph
    with pytest.raises(ValueError, match="no graph reads"):
        parse_header(header | {"graph": "whole"}, manifest)


@pytest.fixture(params=MODES)
def stripped(request, released, tmp_path, monkeypatch):
    """A bundle without float16.onnx, and the case that the released graph answered.

    Temporary folders go to `tmp_path / "scratch"`.
    """
    case = released / request.param / "keep_float16"
    folder = shutil.copytree(bundle_of(case), tmp_path / "bundle")
    manifest = ortkv.Bundle.load(folder).manifest
    graphs = dict(manifest.graphs)
    (folder / graphs.pop("float16")).unlink()
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return seal(ortkv.Bundle, folder, replace(manifest, graphs=graphs)), case


def test_the_derived_float16_graph_copies_no_weights(stripped, tmp_path):
    bundle, case = stripped
    session = ortkv.Session(bundle, threads=1)
    assert_answers_as_released(session, primed_again(session, case, SETTINGS[case.name]), case)
    assert not any((tmp_path / "scratch").iterdir())
    assert not (bundle.folder / "float16.onnx").exists()


def test_deriving_leaves_the_callers_options_usable(stripped):
    (bundle, case), options = stripped, onnxruntime.SessionOptions()
    session = ortkv.Session(bundle, threads=1, sess_options=options)
    assert_answers_as_released(session, primed_again(session, case, SETTINGS[case.name]), case)
    with pytest.raises(RuntimeError):
        options.get_session_config_entry("session.model_external_initializers_file_folder_path")


def test_other_runners_get_the_derived_graph_as_a_file(stripped, tmp_path):
    bundle, _ = stripped
    stored = bundle.with_compression(SETTINGS["float16"]).save(tmp_path / "stored")
    assert ortkv.Bundle.load(stored).manifest.graphs["float16"] == "float16.onnx"
    for path in (bundle.graph_path("float16"), stored / "float16.onnx"):
        types = {
            value.name: value.type for value in onnxruntime.InferenceSession(path).get_inputs()
        }
        assert types[bundle.manifest.attention[0].keys] == "tensor(float16)"
    assert "float16" not in bundle.with_compression(SETTINGS["keep"]).manifest.graphs
    with pytest.raises(ortkv.Error, match="no 'int4' graph"):
        bundle.graph_path("int4")
