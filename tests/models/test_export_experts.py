"""Mixtures of experts, complex numbers and sparse attention, from PyTorch to a cache."""

import numpy as np
import onnx
import onnxruntime
import pytest

import ortkv
from ortkv_models import export_source

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

CHOOSING = """
weights = torch.arange(3 * 32 * 32.0).reshape(3, 32, 32).sin()
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(weights)
    def forward(self, x, chosen):
        picked = self.weights[chosen]
        return torch.bmm(x[:, None], picked)[:, 0], torch.bmm(picked, x[..., None])[..., 0]
def make():
    rows = {0: "rows"}
    return Net(), (torch.randn(5, 32), torch.tensor([2, 0, 1, 2, 0])), {"x": rows, "chosen": rows}
"""


def test_rows_that_choose_their_matrix_get_no_copy_of_it(tmp_path):
    (tmp_path / "choosing.py").write_text("import torch" + CHOOSING)
    path = export_source(f"{tmp_path}/choosing.py:make", tmp_path / "model.onnx").path
    assert max(len(stored.dims) for stored in onnx.load(path).graph.initializer) == 2
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    x, chosen = np.random.default_rng(0).normal(size=(4, 32)).astype("f4"), np.array([-1, 0, 2, -3])
    picked = np.sin(np.arange(3 * 32 * 32.0)).reshape(3, 32, 32)[chosen]
    results = session.run(None, {"x": x, "chosen": chosen})
    for result, equation in zip(results, ["ri,rio->ro", "ri,roi->ro"], strict=True):
        np.testing.assert_allclose(result, np.einsum(equation, x, picked), atol=1e-4)
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"x": x, "chosen": chosen + 1})


def test_a_mixture_of_experts_reads_only_those_chosen(tmp_path):
    hf_zoo = pytest.importorskip("hf_zoo")
    exported = hf_zoo.export_to("mixtral", tmp_path, experts_implementation="eager")
    stored = onnx.load(exported.path).graph.initializer
    assert not [x.name for x in stored if len(x.dims) == 3 and np.prod(x.dims) > 1000]
    bundle = ortkv.optimize(exported.path, grow=exported.roles.grow, sample=exported.sample)
    step = onnx.load(bundle.folder / "query.onnx", load_external_data=False)
    by_counts = [node for node in step.graph.node if node.op_type == "Split" and node.input[1:]]
    stored = {x.name for x in step.graph.initializer}
    assert sum(node.input[1] not in stored for node in by_counts) == 4


def test_views_of_complex_numbers_export(source, target):
    forward = """
turns = torch.polar(torch.ones_like(x[:, :2]), x[:, 2:])
pairs = torch.view_as_complex(x.reshape(-1, 1, 2, 2))
return torch.view_as_real((pairs * turns[:, None, :]).transpose(1, 2)).flatten(1)
"""
    exported = export_source(source(forward), target, exporter="dynamo")
    x = exported.sample["x"]
    turned = (x[:, ::2] + 1j * x[:, 1::2]) * np.exp(1j * x[:, 2:])
    (result,) = onnxruntime.InferenceSession(target).run(None, {"x": x})
    np.testing.assert_allclose(result[:, ::2] + 1j * result[:, 1::2], turned, atol=1e-5)
