import numpy as np
import onnxruntime
import pytest

from ortkv._apps.demo.flow import MODEL, Body, Plane, exact_outputs, relative_l2, sample_feeds
from ortkv._apps.demo.picture import draw_flow

BODIES = [Body(), *(Body.random(np.random.default_rng(seed)) for seed in (101, 102))]


@pytest.fixture(scope="module")
def session():
    return onnxruntime.InferenceSession(MODEL, providers=["CPUExecutionProvider"])


def test_the_exact_solution_matches_the_textbook_sphere():
    points = np.array([[0, 1, 0], [-1, 0, 0], [2, 0, 0], [0, 0, 2]])
    expected = np.outer([1.5, 0, 1 - 1 / 8, 1 + 1 / 16], [1, 0, 0])
    np.testing.assert_allclose(Body((1, 1, 1), pitch=17).velocity(points), expected, atol=1e-6)


@pytest.mark.parametrize("body", BODIES)
def test_the_exact_solution_is_a_potential_flow_along_the_wall(body):
    rng = np.random.default_rng(0)
    wall = body.surface_points(200, rng)
    normals = (wall @ body.frame.T / np.square(body.semi_axes)) @ body.frame
    assert np.abs((body.velocity(wall) * normals).sum(-1)).max() < 1e-5

    fluid = 1.02 * body.volume_points(200, rng).astype(np.float64)
    assert not body.contains(fluid).any()
    steps = 1e-3 * np.eye(3)
    gradient = (
        body.velocity(fluid[:, None] + steps) - body.velocity(fluid[:, None] - steps)
    ) / 2e-3
    assert np.abs(np.trace(gradient, axis1=1, axis2=2)).max() < 2e-3
    assert np.abs(gradient - gradient.transpose(0, 2, 1)).max() < 2e-3
    np.testing.assert_allclose(body.velocity(np.full(3, 100.0)), [1, 0, 0], atol=1e-5)


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("anchors", [1024, 2048])
def test_the_shipped_model_predicts_the_flow(session, body, anchors):
    feeds = sample_feeds(body, anchors=anchors, queries=256)
    pressure, velocity = session.run(["pressure", "velocity"], feeds)
    exact = exact_outputs(body, feeds)
    assert relative_l2(pressure, exact["pressure"]) < 0.02
    assert relative_l2(velocity, exact["velocity"]) < 0.01


def test_the_shipped_model_uses_its_anchors(session):
    feeds = sample_feeds(Body(), anchors=256, queries=128)
    other = sample_feeds(Body((0.6, 0.6, 0.4), pitch=-25), anchors=256)
    wrong = feeds | {name: other[name] for name in ("surface_anchors", "volume_anchors")}
    assert relative_l2(session.run(None, wrong)[0], session.run(None, feeds)[0]) > 0.1


def test_the_shipped_file_is_small_and_holds_no_paths():
    assert MODEL.stat().st_size < 1_100_000
    assert b'.py"' not in MODEL.read_bytes()


def test_the_picture_shows_where_a_prediction_is_wrong():
    plane = Plane(Body(), columns=60)
    exact = plane.body.velocity(plane.points)
    wrong_above = exact * np.where(plane.points[..., 1:2] > 0, 1.2, 1)
    good, bad = (np.asarray(draw_flow(plane, v), dtype=int) for v in (exact, wrong_above))
    height, width, _ = good.shape
    changed = np.abs(good - bad).sum(-1) > 60
    upper, lower = changed[height // 4], changed[3 * height // 4]
    shares = [[part.mean() > 0.5 for part in np.array_split(row, 3)] for row in (upper, lower)]
    assert shares == [[True, False, True], [False, False, False]]
    assert width > 1000
