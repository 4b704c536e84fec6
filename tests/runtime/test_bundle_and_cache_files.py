"""Saving and loading: determinism, damage, formats and folders that are not ours."""

import gc
import json
import os
import shutil

import numpy as np
import onnx
import pytest
import safetensors.numpy

import ortkv
from tools.graphs import examples as graphs
from tools.graphs.examples import ROLES, assert_same, expected, field, field_feeds


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    return graphs.bundle(field).save(tmp_path / "bundle")


def test_compiling_twice_gives_the_same_bytes(tmp_path):
    onnx.save(field(), tmp_path / "model.onnx")
    first, second = (
        contents(ortkv.optimize(tmp_path / "model.onnx", **ROLES[field]).save(tmp_path / "out"))
        for _ in range(2)
    )
    assert first == second
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "out"]


def test_an_unsaved_bundle_lives_as_long_as_its_session():
    session = ortkv.Session(ortkv.optimize(field(), check=False, **ROLES[field]))
    staged, feeds = session.bundle.folder, field_feeds()
    gc.collect()
    assert_same(session.query(session.prime(feeds[0]), feeds[1]), expected(field, *feeds))
    del session
    gc.collect()
    assert not staged.exists()


@pytest.mark.parametrize(
    "files", [["notes.txt"], ["manifest.json"], ["query.onnx", "prime.onnx"], ["sub/notes.txt"]]
)
def test_a_folder_with_other_files_is_refused(tmp_path, files):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(ortkv.Error, match="other files"):
        graphs.bundle(field).save(tmp_path)
    assert contents(tmp_path) == before


def test_a_file_that_was_put_in_a_bundle_is_not_lost(folder):
    (folder / "car.safetensors").write_text("mine")
    with pytest.raises(ortkv.Error, match=r"car\.safetensors"):
        graphs.bundle(field).save(folder)


def test_the_source_folder_is_refused(tmp_path):
    onnx.save(field(), tmp_path / "model.onnx")
    bundle = ortkv.optimize(tmp_path / "model.onnx", check=False, **ROLES[field])
    with pytest.raises(ortkv.Error, match="folder of the source"):
        bundle.save(tmp_path)
    with pytest.raises(ortkv.Error, match="it is a file"):
        bundle.save(tmp_path / "model.onnx")
    assert list(contents(tmp_path)) == ["model.onnx"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: flip(f / "query.onnx", 40), "'query.onnx' does not match its digest"),
        (lambda f: (f / "prime.onnx").write_bytes(b"x"), "'prime.onnx' has 1 bytes"),
        (lambda f: (f / "whole.onnx").unlink(), "'whole.onnx' is missing"),
        (lambda f: (f / "manifest.json").write_text('{"form'), "not valid JSON"),
        (lambda f: edit(f / "manifest.json", mode="split"), "does not match its fingerprint"),
        (lambda f: edit(f / "manifest.json", cache=[{}]), r"cache\[0\].name is missing"),
        (lambda f: edit(f / "manifest.json", inputs=7), "inputs cannot be 7"),
        (lambda f: edit(f / "manifest.json", format=3), "format 3, which is newer"),
    ],
)
def test_a_damaged_bundle_says_which_and_can_be_replaced(folder, damage, message):
    damage(folder)
    with pytest.raises(ortkv.Error, match=message):
        ortkv.Session(folder)
    graphs.bundle(field).save(folder)
    assert ortkv.Bundle.load(folder).fingerprint == graphs.bundle(field).fingerprint


def test_what_is_not_a_bundle(folder):
    for path, message in [
        (folder / "nothing", "does not exist"),
        (folder / "query.onnx", "a folder, not a file"),
        (folder.parent, "has no manifest.json"),
    ]:
        with pytest.raises(ortkv.Error, match=message):
            ortkv.Session(path)


@pytest.mark.skipif(os.name != "posix", reason="needs open files to outlive their names")
@pytest.mark.parametrize("replaced", [True, False])
def test_a_session_outlives_its_folder(folder, replaced):
    session, (anchors, queries) = ortkv.Session(folder), field_feeds()
    cache = session.prime(anchors)
    if replaced:
        ortkv.optimize(field(seed=3), check=False, **ROLES[field]).save(folder)
    else:
        shutil.rmtree(folder)
    assert_same(session.query(cache, queries), expected(field, anchors, queries))


def test_a_graph_damaged_after_opening_is_never_run(folder):
    session, (anchors, queries) = ortkv.Session(folder), field_feeds()
    cache = session.prime(anchors)
    flip(folder / "query.onnx", 40)
    with pytest.raises(ortkv.Error, match="changed after it was opened"):
        session.query(cache, queries)


def test_a_cache_round_trip(placement, tmp_path):
    session, (anchors, queries) = graphs.session(field), field_feeds()
    cache = session.prime(anchors)
    cache.save(tmp_path / "a")
    loaded = graphs.session(field).load_cache(tmp_path / "a", anchors)
    assert_same(session.query(loaded, queries), expected(field, anchors, queries))
    loaded.save(tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert cache.tensors().keys() <= safetensors.numpy.load_file(tmp_path / "a").keys()


def test_cache_files_that_are_refused(tmp_path):
    session, path = graphs.session(field), tmp_path / "cache"
    session.prime(field_feeds()[0]).save(path)
    good = path.read_bytes()
    other = ortkv.Session(ortkv.optimize(field(seed=5), check=False, **ROLES[field]))
    with pytest.raises(ortkv.Error, match="another bundle"):
        other.load_cache(path)
    with pytest.raises(ortkv.Error, match="other anchors"):
        session.load_cache(path, field_feeds(seed=2)[0])
    for data, message in [
        (good[:-1] + bytes([good[-1] ^ 1]), "do not match their digest"),
        (good.replace(b'length\\": 0', b'length\\": 1'), "do not match their digest"),
        (good[:-9], "damaged or cut short"),
        (b"", "damaged or cut short"),
        (good.replace(b'format\\": 2', b'format\\": 3'), "format 3, which is newer"),
        (safetensors.numpy.save({"w": np.ones(2)}), "not a cache"),
    ]:
        path.write_bytes(data)
        with pytest.raises(ortkv.Error, match=message):
            session.load_cache(path)
    with pytest.raises(ortkv.Error, match="no cache file"):
        session.load_cache(tmp_path / "nothing")
