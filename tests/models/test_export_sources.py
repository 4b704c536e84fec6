import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import ortkv_models
from ortkv_models import ExportError, MismatchError, Roles, export_source, is_source

torch = pytest.importorskip("torch")


def session(path):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def shapes(path):
    return {value.name: value.shape for value in session(path).get_inputs()}


def test_sources_are_told_from_onnx_files():
    sources = ["flow", "abupt-tiny", "hf:org/name", "a.b:make", "some dir/a.py:make", "m.pt2"]
    others = ["model.onnx", r"C:\models\m.onnx", "C:model.onnx", "flwo", "dir/a:b.onnx", ""]
    assert [text for text in sources + others if is_source(text)] == sources


def test_the_package_imports_without_torch():
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "import ortkv_models, ortkv._apps.demo.picture\n"
        "ortkv_models.export_source('flow', 'unused.onnx')"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ExportError: Exporting needs torch" in result.stderr
    assert 'pip install ".[export]"' in result.stderr


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_every_axis_that_can_vary_is_dynamic(source, target, exporter):
    text = source(
        "return {'y': self.dropout(self.linear(x)) * gain + bias.sum(1, keepdim=True)}",
        "(torch.randn(1, 5, 4), 2.0, torch.randn(1, 6, 3))",
        "x, gain, bias",
    )
    exported = export_source(text, target, exporter=exporter)
    assert (exported.exporter, exported.notes, exported.roles) == (exporter, [], Roles())
    assert list(exported.sample) == ["x", "bias"]
    feeds = {"x": np.ones((2, 9, 4), np.float32), "bias": np.ones((2, 3, 3), np.float32)}
    assert session(target).run(["y"], feeds)[0].shape == (2, 9, 3)
    assert shapes(target)["x"] == ["x_0", "x_1", 4]
    assert list(target.parent.iterdir()) == [target]
    assert b"net.py" not in target.read_bytes()


@pytest.mark.parametrize(
    "dynamic", ["{'x': {1: 'n'}}", "[{-2: torch.export.Dim('n')}]", "[[None, 'n', None]]"]
)
def test_dynamic_shapes_are_kept_as_given(source, target, dynamic):
    export_source(source("return self.linear(x)", f"torch.randn(2, 5, 4), {dynamic}"), target)
    assert shapes(target) == {"x": [2, "n", 4]}


def test_nested_and_keyword_inputs_are_flattened(source, target):
    text = source(
        "return self.linear(points['a']), points['b'] + 1",
        "{'points': dict.fromkeys('ab', torch.randn(5, 4))}, {'points': {'a': {0: 'n'}, 'b': {}}}",
        "*, points",
    )
    export_source(text, target)
    assert shapes(target) == {"points_a": ["n", 4], "points_b": [5, 4]}


def test_a_module_is_found_in_the_working_folder(source, target, tmp_path, monkeypatch):
    source("return self.linear(x)")
    (tmp_path / "net.py").rename(tmp_path / "local_net.py")
    monkeypatch.chdir(tmp_path)
    export_source("local_net:make", target)
    assert shapes(target) == {"x": ["x_0", 4]}


def test_a_saved_program_keeps_its_dynamic_axes(tmp_path, target):
    model = torch.nn.Bilinear(4, 4, 3)
    x, y = torch.randn(2, 5, 4), torch.randn(2, 5, 4)
    axis = {1: torch.export.Dim("n")}
    program = torch.export.export(model, (x,), {"input2": y}, dynamic_shapes=(axis, axis))
    torch.export.save(program, tmp_path / "model.pt2")
    assert export_source(str(tmp_path / "model.pt2"), target).notes == []
    x, y = torch.randn(2, 8, 4), torch.randn(2, 8, 4)
    (actual,) = session(target).run(None, {"input1": x.numpy(), "input2": y.numpy()})
    np.testing.assert_allclose(actual, model(x, y).detach(), atol=1e-5)


def test_falls_back_to_torchscript_and_says_so(source, target):
    text = source("if x.isnan().any():\n    raise ValueError\nreturn self.linear(x)")
    exported = export_source(text, target)
    assert exported.exporter == "torchscript"
    assert "dynamo exporter failed" in exported.notes[0]
    assert "branches on a tensor's value" in exported.notes[1]


@pytest.mark.parametrize(
    ("forward", "where"),
    [
        ("return x * 2 if x.sum() > 0 else x - 1", "other data"),
        ("return x / float(x.abs().max())", "other data"),
        ("return x / int(x.shape[0])", "n=1"),
        ("return sum(x[i] for i in range(len(x)))", "n=1"),
    ],
)
def test_a_frozen_branch_or_size_is_refused(source, target, forward, where):
    target.parent.mkdir()
    target.write_bytes(b"earlier")
    with pytest.raises(MismatchError, match=f"at {where}") as caught:
        export_source(source(forward, "torch.randn(5, 4), {'x': {0: 'n'}}"), target)
    assert f"net.py:8: {forward}\n" in str(caught.value)
    assert list(target.parent.iterdir()) == [target]
    assert target.read_bytes() == b"earlier"


def test_a_branch_too_large_to_check_is_reported(source, target):
    (note,) = export_source(source("return -x if x.shape[0] > 10**6 else x + 1"), target).notes
    assert "x_0=1000001 (net.py:8: return -x" in note


def test_an_operator_with_no_onnx_form_fails_in_a_few_lines(source, target, capfd):
    with pytest.raises(ExportError, match=r"(?s)dynamo.*eigh.*torchscript.*eigh") as caught:
        export_source(source("return torch.linalg.eigh(x.T @ x)[0]"), target)
    assert not isinstance(caught.value, MismatchError)
    assert str(caught.value).count("\n") == 5
    assert str(caught.value).count("net.py:8: return torch.linalg.eigh") == 2
    assert "with other operators" in str(caught.value)
    assert capfd.readouterr() == ("", "")


def test_large_weights_go_beside_the_graph(source, target, monkeypatch):
    monkeypatch.setattr("ortkv_models.export.checked._LARGEST_SINGLE_FILE", 0)
    text = source("return x @ torch.arange(4000.0).reshape(4, -1).sin()")
    for _ in range(2):
        exported = export_source(text, target)
    (data,) = target.parent.glob("*.data")
    assert data.stat().st_size >= 16000 > target.stat().st_size
    onnx.checker.check_model(target)
    assert session(target).run(None, exported.sample)[0].shape == (5, 1000)


@pytest.mark.parametrize(
    ("forward", "returns", "message"),
    [
        ("return x", "1 / 0", r"ZeroDivisionError.*\n  net.py:11"),
        ("return x", "1, 2, 3", "Expected .module, example inputs"),
        ("return x", "[3]", "hold no tensor"),
        ("return x + torch.rand(2)", "torch.ones(2)", r"same inputs.*\n  net.py:8"),
        ("return 3", "torch.ones(2)", "returns no tensor"),
        ("return self.linear(x)", "torch.ones(2)", r"its example inputs.*\n  net.py:8"),
        ("return x", "torch.ones(2), {'y': {0: 'n'}}", "do not match the inputs x"),
        ("return x", "torch.ones(2), {'x': {1: 'n'}}", "do not fit 'x'"),
        ("return (", "torch.ones(2)", "SyntaxError"),
    ],
)
def test_a_bad_factory_is_explained(source, target, forward, returns, message):
    with pytest.raises(ExportError, match=message):
        export_source(source(forward, returns), target)
    assert not target.exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("flwo", "Did you mean 'flow'"),
        ("absent.py:make", "no file absent.py"),
        ("absent.pt2", "no file absent.pt2"),
        ("absent_module:make", "No module named"),
        ("json:absent", "has no function 'absent'"),
        ("damaged.pt2", "could not be read"),
    ],
)
def test_a_bad_source_is_explained(text, message, tmp_path, target, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "damaged.pt2").write_text("not an archive")
    with pytest.raises(ExportError, match=message):
        export_source(text, target)


def test_a_bad_target_is_explained(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ExportError, match="is a folder"):
        export_source("tabular", tmp_path)
    with pytest.raises(ExportError, match="Could not write"):
        export_source("tabular", tmp_path / "file" / "model.onnx")


def test_tabular_test_rows_see_training_rows_only(target):
    exported = export_source("tabular", target, exporter="torchscript")
    assert exported.roles == Roles(split={"rows": 1})
    rows, labels = exported.sample["rows"], exported.sample["labels"]

    def logits(changed_row=None):
        changed = rows + (np.arange(rows.shape[1]) == changed_row)[:, None]
        return session(target).run(None, {"rows": changed, "labels": labels})[0]

    np.testing.assert_allclose(logits(rows.shape[1] - 1)[:, :-1], logits()[:, :-1], atol=1e-6)
    assert np.abs(logits(0) - logits())[:, -1].max() > 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("name", ortkv_models.BUILT_IN)
def test_built_in_models_export(name, target):
    exported = export_source(name, target, exporter=None if name == "tabular" else "torchscript")
    assert exported.notes == []
    assert {*exported.roles.query, *exported.roles.split} < set(shapes(target))


@pytest.mark.parametrize(
    "example", ["torch.ones(4).numpy()", "__import__('types').SimpleNamespace(a=[torch.ones(4)])"]
)
def test_example_data_is_not_frozen_into_the_graph(source, target, example):
    made = source("return x", f"(torch.randn(5, 4), {example})", arguments="x, extra")
    with pytest.raises(ExportError, match=r"'extra' is a .* would become a constant"):
        export_source(made, target)


def test_an_input_that_the_exporter_drops_is_named(source, target):
    made = source("return x + 1", "(torch.randn(5, 4), torch.ones(2))", arguments="x, extra")
    (note,) = export_source(made, target, exporter="torchscript").notes
    assert note.startswith("No output depends on extra")
