"""The store's size limit, and its command."""

import os

import onnxruntime as ort
import pytest
from differential import FEEDS, assert_alike, attention, ours, warns_once

import ortkv
from ortkv._api.dropin import store
from ortkv._cli import main

MODELS = [attention(seed).SerializeToString() for seed in range(3)]


def test_the_least_recently_used_goes(monkeypatch):
    folders = [ours(model).session.bundle.folder for model in MODELS[:2]]
    monkeypatch.setenv("ORTKV_STORE_GB", str(2.5 * store.entries()[0].nbytes / 1e9))
    for age, folder in enumerate(folders):
        os.utime(folder, (age, age))
    ours(MODELS[0])
    newest = ours(MODELS[2]).session.bundle.folder
    assert {entry.folder for entry in store.entries()} == {newest, folders[0]}


@pytest.mark.parametrize(("limit", "warning"), [("0", None), ("1e-7", "larger than")])
def test_a_bundle_that_does_not_fit_still_runs(limit, warning, monkeypatch):
    ours(MODELS[0])
    monkeypatch.setenv("ORTKV_STORE_GB", limit)
    with warns_once(warning):
        session = ours(MODELS[1], strict=True)
    assert_alike(session.run(None, FEEDS), ort.InferenceSession(MODELS[1]).run(None, FEEDS))
    assert len(store.entries()) == 1


@pytest.mark.parametrize("limit", ["lots", "-1", "nan"])
def test_a_wrong_limit(limit, monkeypatch):
    monkeypatch.setenv("ORTKV_STORE_GB", limit)
    with pytest.raises(ortkv.Error, match="ORTKV_STORE_GB must be"):
        ours(MODELS[0])


def test_the_command_lists_and_clears(tmp_path, store_folder, capsys):
    assert main(["store"]) == main(["store", "--clear"]) == 0
    assert "0 bundles" in capsys.readouterr().out
    (path := tmp_path / "wing.onnx").write_bytes(MODELS[0])
    session, damaged = ours(path), ours(MODELS[1]).session.bundle.folder
    (damaged / "manifest.json").write_text("{")
    (store_folder / "notes").mkdir()
    assert main(["store"]) == 0
    listed = capsys.readouterr().out
    for text in (str(path), "(damaged)", "2 bundles", "10 GB"):
        assert text in listed
    assert main(["store", "--clear"]) == 0
    assert "Removed 2 bundles" in capsys.readouterr().out
    assert [entry.name for entry in store_folder.iterdir()] == ["notes"]
    for feeds in (FEEDS, FEEDS | {"a": FEEDS["a"][:0]}):  # The second loads one more graph.
        assert_alike(session.run(None, feeds), ort.InferenceSession(path).run(None, feeds))
