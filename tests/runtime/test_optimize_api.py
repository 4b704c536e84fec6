"""ortkv.optimize: how roles are spelt, and what the self-check decides."""

import onnx
import pytest

import ortkv
import ortkv_passes
from tools.graphs import examples as graphs
from tools.graphs.examples import ROLES, coupled, field


def test_every_spelling_of_a_model_and_a_role(tmp_path):
    onnx.save(coupled(), tmp_path / "model.onnx")
    spellings = [
        (coupled(), "points:0"),
        (coupled().SerializeToString(), ["points:-2"]),
        (tmp_path / "model.onnx", {"points": 0}),
        (str(tmp_path / "model.onnx"), ("points:0",)),
    ]
    bundles = [ortkv.optimize(model, query=query, check=False) for model, query in spellings]
    assert len({bundle.fingerprint for bundle in bundles}) == 1


def test_a_name_that_ends_like_an_axis():
    model = coupled()
    model.graph.input[1].name = model.graph.node[2].input[0] = "points:0"
    for query in ("points:0", "points:0:0"):
        bundle = ortkv.optimize(model, query=query, check=False)
        assert [entry.role for entry in bundle.manifest.inputs] == ["anchor", "query"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"query": ["pionts"]}, "points"),
        ({"grow": ["points"]}, "needs its row axis"),
        ({"query": {"points": "0"}}, "integer axes"),
        ({"query": "points", "target": "web"}, "Unknown target"),
        ({"query": "points", "custom_ops": ["nothing.so"]}, "does not exist"),
        ({"query": "points", "sample": [1]}, "must map input names"),
        ({}, "anchors"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ortkv.Error, match=message):
        ortkv.optimize(coupled(), **arguments)


def test_the_report_says_whether_it_was_checked():
    checked = ortkv.optimize(field(), **ROLES[field])
    assert checked.manifest.report["checked"] is True
    assert graphs.bundle(field).manifest.report["checked"] is False
    assert checked.fingerprint == graphs.bundle(field).fingerprint


def test_a_wrong_bundle_is_never_returned(monkeypatch):
    real = ortkv_passes.compile_model

    def compile_another(model, folder, **arguments):
        return real(field(seed=9), folder, **arguments)

    monkeypatch.setattr(ortkv_passes, "compile_model", compile_another)
    with pytest.raises(ortkv.CheckError, match="joined"):
        ortkv.optimize(field(), **ROLES[field])


@pytest.mark.slow
def test_a_source_is_exported_first():
    pytest.importorskip("torch")
    bundle = ortkv.optimize("tabular")
    assert bundle.manifest.report["checked"]
    assert bundle.manifest.cache
