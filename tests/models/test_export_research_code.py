"""What research code does that PyTorch's exporters refuse or get wrong."""

import itertools
import runpy

import numpy as np
import onnx
import onnxruntime
import pytest

import ortkv
from ortkv_models import ExportError, MismatchError, export_source

torch = pytest.importorskip("torch")

ROWS = "torch.randn(5, 4), {'x': {0: 'n'}}"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_matches(text, path, lengths):
    """At lengths of our own choice, since the export's check is itself under test."""
    model = runpy.run_path(text.removesuffix(":make"))["make"]()[0].float().eval()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for rows in lengths:
        shapes = zip(session.get_inputs(), np.atleast_1d(rows), strict=True)
        feeds = {value.name: torch.randn(int(n), 4) for value, n in shapes}
        actual = session.run(None, {name: x.numpy() for name, x in feeds.items()})
        with torch.no_grad():
            expected = model(**feeds)
        for a, b in zip(actual, torch.utils._pytree.tree_leaves(expected), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize("exporter", [slow("dynamo"), "torchscript"])
def test_restated_operators_match_pytorch(source, target, exporter):
    reductions = itertools.product(["sum", "mean", "prod", "amax", "amin"], [True, False])
    forward = f"""
bins = (x[:, 0] * 3).long() % 5
index, base = bins[:, None].expand_as(x), torch.arange(24.0).reshape(6, 4) - 9
whole = (x * 9).long()
results = [
    base.scatter_reduce(0, index, x, how, include_self=own) for how, own in {list(reductions)}
]
in_place = x.new_zeros(6, 4)
in_place.scatter_reduce_(0, index, x, reduce="mean", include_self=False)
return results + [
    in_place,
    torch.scatter_reduce(base.T, -1, whole.T[:3] % 6, x.T, "mean", include_self=False),
    base.long().scatter_reduce(0, index, whole, "mean"),
    base.long().scatter_reduce(0, index, whole, "amax", include_self=False),
    base.index_add(0, bins, x, alpha=2),
    base.index_put((bins - 6,), x, accumulate=True),
    base.clone().index_put_((index, whole % 4), x[:, :1], True),
    base.index_reduce(0, bins, x, "mean", include_self=False),
    torch.clamp(x, min=0.5, max=5),
    x.clone().clip_(-1, 0.5),
    whole.clamp(0.5, 5),
    whole.clamp(0, x.shape[0] - 1),
    torch.cdist(x, base, compute_mode="donot_use_mm_for_euclid_dist"),
    torch.cdist(x, base, 1.0),
]"""
    text = source(forward, ROWS)
    assert export_source(text, target, exporter=exporter).notes == []
    assert_matches(text, target, [3, 40])
    assert "ScatterND" not in operators(target)  # Its sums race in ONNX Runtime.


def test_a_saved_program_is_restated_too(tmp_path, target):
    class Net(torch.nn.Module):
        def forward(self, x):
            index = (x > 0).long()
            return x.new_ones(2, 3).scatter_reduce(0, index, x.clamp(-1, 0.5), "mean")

    torch.export.save(torch.export.export(Net(), (torch.randn(9, 3),)), tmp_path / "net.pt2")
    assert export_source(str(tmp_path / "net.pt2"), target).exporter == "dynamo"


@pytest.mark.parametrize(
    ("forward", "lengths"),
    [
        ("y = x * 2 if x.shape[0] > 1000 else x + 1", [1, 1000, 1001, 3000]),
        slow("y = x * 2 if x.shape[0] == 77 else x + 1", [76, 77, 78]),
        slow("y = x * 2 if x.shape[0] == 5 else x + 1", [4, 5, 6]),  # as in the example
        slow("y = x.topk(4 if x.shape[0] > 4 else x.shape[0], dim=0).values", [1, 2, 3, 4, 5, 9]),
        slow(
            "n = x.shape[0]; y = -x if n % 2 else x[::2] if n // 3 > 9 else x", [2, 7, 28, 30, 31]
        ),
    ],
)
def test_both_sides_of_a_branch_on_a_length_are_kept(source, target, forward, lengths):
    text = source(f"{forward}\nreturn self.linear(y).tanh()", ROWS)
    exported = export_source(text, target)
    assert f"net.py:8: {forward}" in exported.notes[0]
    assert_matches(text, target, lengths)
    assert operators(target).count("Tanh") == 1  # What the sides share is outside the If.


@pytest.mark.slow
def test_a_branch_on_the_anchors_length_is_cached(source, target):
    forward = """
if a.shape[0] > 20:
    a = a[::2]
return (q @ a.sin().T).softmax(-1) @ self.linear(a)"""
    inputs = "(torch.randn(9, 4), torch.randn(5, 4)), {'a': {0: 'n'}, 'q': {0: 'm'}}"
    exported = export_source(source(forward, inputs, "a, q"), target)
    session = ortkv.Session(ortkv.optimize(target, query=["q"], sample=exported.sample))
    original = onnxruntime.InferenceSession(target, providers=["CPUExecutionProvider"])
    for rows in (20, 21):
        a, q = torch.randn(rows, 4).numpy(), torch.randn(7, 4).numpy()
        actual = session.query(session.prime({"a": a}), {"q": q}, chunk=2)["output"]
        np.testing.assert_allclose(actual, original.run(None, {"a": a, "q": q})[0], atol=1e-5)


@pytest.mark.slow
def test_a_side_that_fixes_the_length_is_refused(source, target):
    forward = "if x.shape[0] > 300:\n    return x / int(x.shape[0])\nreturn x"
    with pytest.raises(MismatchError, match=r"(?s)n=302.*net.py:9.*leave the axis fixed"):
        export_source(source(forward, ROWS), target)


@pytest.mark.slow
def test_lengths_may_be_keys_even_if_the_example_has_them_equal(source, target):
    forward = """
groups = {}
for x in (a, b):
    groups.setdefault(x.shape[0], []).append(x)
return torch.cat([self.linear(torch.cat(group)) for group in groups.values()])"""
    inputs = "(torch.randn(5, 4), torch.randn(5, 4)), {'a': {0: 'n'}, 'b': {0: 'm'}}"
    text = source(forward, inputs, "a, b")
    assert export_source(text, target).notes == []
    assert_matches(text, target, [(3, 8), (6, 6)])


def test_lengths_may_be_fields_of_a_pydantic_model(source, target, monkeypatch):
    pydantic = pytest.importorskip("pydantic")
    monkeypatch.setattr(torch, "Size_", pydantic.create_model("Size", rows=int), raising=False)
    text = source("return x / torch.Size_(rows=x.shape[0]).rows", ROWS)
    assert export_source(text, target).notes == []
    assert_matches(text, target, [11])


@pytest.mark.slow
def test_dynamo_follows_the_example_where_torchscript_fails_too(source, target):
    forward = """samples = int(torch.zeros_like(x).max().item()) + 1
kept = x[x[:, 0] > 0]
if kept.shape[0] == 0:
    return x.new_zeros(1, 4)
return torch.polar(kept, kept).real.reshape(samples, -1, 4).sum(1)"""
    text = source(forward, ROWS)
    (note,) = export_source(text, target).notes
    assert "net.py:8: samples" in note
    assert "net.py:10: if kept" in note
    assert_matches(text, target, [30])


def test_a_bfloat16_checkpoint_computes_in_float32(source, target):
    text = source(
        "return self.linear(x.to(self.linear.weight.dtype))",
        "torch.randn(5, 4).bfloat16()",
        module="Net().bfloat16()",
    )
    (note,) = export_source(text, target).notes
    assert 1e-4 < float(note.rpartition(" ")[2].rstrip(".")) < 1e-2
    assert_matches(text, target, [7])


@pytest.mark.parametrize(
    "forward",
    [
        "with torch.autocast('cpu', torch.bfloat16):\n    return self.linear(x)",
        "return self.linear((x.bfloat16() + torch.zeros(4, dtype=torch.bfloat16)).float())",
    ],
)
def test_bfloat16_in_the_models_code_is_widened(source, target, forward):
    exported = export_source(source(forward), target)
    assert "computes in float32" in exported.notes[0]
    assert_matches(source("return self.linear(x)"), target, [7])


@pytest.mark.parametrize(
    ("forward", "way_round"),
    [
        ("return torch.from_numpy(x.numpy().cumsum(0))", "leaves PyTorch"),
        ("return (x > 0).short().relu().sin().double().erf()", "with other operators"),
    ],
)
def test_an_error_has_the_line_and_a_way_round(source, target, forward, way_round):
    with pytest.raises(ExportError, match=way_round) as caught:
        export_source(source(forward, ROWS), target)
    assert f"net.py:8: {forward}" in str(caught.value)


@pytest.mark.parametrize("exporter", [slow("dynamo"), "torchscript"])
def test_draws_for_each_row_stay_random_and_apart(source, target, exporter):
    forward = "return torch.rand_like(x), torch.randn_like(x) - torch.randn_like(x) + x"
    (note,) = export_source(source(forward, ROWS), target, exporter=exporter).notes
    assert "draws random values" in note
    assert list(target.parent.iterdir()) == [target]
    session = onnxruntime.InferenceSession(target, providers=["CPUExecutionProvider"])
    uniform, normal = session.run(None, {"x": np.zeros((10000, 4), np.float32)})
    assert len(np.unique(uniform)) > 1000
    np.testing.assert_allclose([uniform.mean(), normal.var()], [0.5, 2], rtol=0.1)


def test_a_model_that_draws_is_still_checked(source, target):
    with pytest.raises(MismatchError, match="at n="):
        export_source(source("return torch.rand_like(x) * len(x)", ROWS), target)
