import numpy as np
import onnx
import onnxruntime
import pytest

torch = pytest.importorskip("torch")

from ortkv._apps.demo.flow import MODEL, Body, sample_feeds  # noqa: E402
from ortkv_models import train_flow  # noqa: E402
from ortkv_models.abupt import PUBLISHED, TINY  # noqa: E402
from ortkv_models.built_in import abupt_recipe, random_abupt, trained_flow  # noqa: E402
from ortkv_models.export import export  # noqa: E402


def points(*lengths, batch=2):
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(batch, length, 3, generator=generator) for length in lengths]


@torch.no_grad()
def test_the_hand_written_cache_matches_the_plain_forward():
    model, inputs = random_abupt(TINY), points(50, 9, 13, 17, 5, 8)
    cached = model.query(model.prime(*inputs[:4]), *inputs[4:])
    assert [tuple(field.shape) for field in cached] == [(2, 5, 1), (2, 8, 3)]
    torch.testing.assert_close(cached, model(*inputs), atol=1e-5, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("anchor_input", range(4))
def test_every_anchor_input_moves_both_fields(anchor_input):
    model, inputs = random_abupt(TINY), points(50, 9, 13, 17, 5, 8)
    before = model(*inputs)
    inputs[anchor_input] = inputs[anchor_input] / 2
    for old, new in zip(before, model(*inputs), strict=True):
        assert (old - new).abs().max() > 1e-2


@torch.no_grad()
def test_the_published_size_caches_46_tensors():
    cache = random_abupt(PUBLISHED).prime(*points(40, 8, 8, 8, batch=1))
    assert cache.nbytes == 46 * 8 * 192 * 4


@pytest.mark.parametrize("dynamic", [False, True])
def test_exports_with_fixed_or_dynamic_lengths(dynamic, tmp_path):
    recipe = abupt_recipe(random_abupt(TINY), dynamic=dynamic, volume_queries=31)
    exported = export(recipe, tmp_path / "model.onnx", exporter="torchscript")
    session = onnxruntime.InferenceSession(exported.path, providers=["CPUExecutionProvider"])
    expected = ["batch", "num_volume_queries", 3] if dynamic else [1, 31, 3]
    assert session.get_inputs()[-1].shape == expected
    assert [output.name for output in session.get_outputs()] == ["pressure", "velocity"]
    assert exported.notes == []


@torch.no_grad()
def test_the_shipped_graph_and_weights_are_one_model():
    feeds = sample_feeds(Body(), anchors=60, queries=20, geometry=100, supernodes=16)
    session = onnxruntime.InferenceSession(MODEL, providers=["CPUExecutionProvider"])
    expected = trained_flow()(**{name: torch.tensor(array) for name, array in feeds.items()})
    for actual, field in zip(session.run(None, feeds), expected, strict=True):
        np.testing.assert_allclose(actual, field, atol=1e-4)


def wiring_and_weights(path):
    """Values are numbered as they appear, since an exporter's names for them mean nothing."""
    graph, numbers = onnx.load(path).graph, {}

    def numbered(names):
        return [numbers.setdefault(name, len(numbers)) for name in names]

    ends = [(v.name, v.type, *numbered([v.name])) for v in (*graph.input, *graph.output)]
    nodes = [(n.op_type, numbered(n.input), numbered(n.output), n.attribute) for n in graph.node]
    weights = {numbers[t.name]: onnx.numpy_helper.to_array(t) for t in graph.initializer}
    return ends + nodes, weights


@pytest.mark.slow
def test_the_shipped_graph_is_what_its_weights_export_to(tmp_path):
    train_flow.save(trained_flow(), tmp_path / "flow.npz", tmp_path / "flow.onnx")
    made, made_weights = wiring_and_weights(tmp_path / "flow.onnx")
    shipped, weights = wiring_and_weights(MODEL)
    assert made == shipped
    assert made_weights.keys() == weights.keys()
    for number, array in weights.items():  # Frequencies are computed, so their last bit may move.
        np.testing.assert_allclose(made_weights[number], array, rtol=1e-6, strict=True)


@pytest.mark.long
def test_training_lowers_the_error(monkeypatch):
    monkeypatch.setattr(train_flow, "POINTS_A_STEP", 192)
    body = Body()
    feeds = sample_feeds(body, anchors=128, queries=256)

    def error(steps):
        _, velocity = train_flow.train(steps)(*map(torch.tensor, feeds.values()))
        return np.linalg.norm(velocity.detach().numpy() - body.velocity(feeds["volume_queries"]))

    assert error(100) < error(4) / 2
