from pathlib import Path

import numpy as np
import onnx
import pytest

import ortkv
from ortkv import Error
from ortkv._jobs.files.draws import Draw
from ortkv._jobs.files.feeds import read_feeds
from ortkv_format.manifest import Input
from tools.graphs.build import parse

INPUTS = [
    Input("geometry", "float32", (1, "G", 3), "anchor"),
    Input("field", "float32", (1, "G", 1), "anchor"),
    Input("indices", "int64", (1, "S"), "anchor"),
    Input("centres", "float32", (1, "S", 3), "anchor"),
]
POOLING = """g (float[1, G, 3] geometry, int64[S] indices, float[1, Q, 3] x) => (float[1, Q, 3] y) {
    keys = Gather<axis=1>(geometry, indices)
    columns = Transpose<perm=[0, 2, 1]>(keys)
    scores = MatMul(x, columns)
    weights = Softmax(scores)
    values = Tanh(keys)
    y = MatMul(weights, values)
}"""


@pytest.fixture
def strip(tmp_path, monkeypatch):
    """Each half has an area of 1: the left in 4000 cells, and the right in 400."""
    pyvista = pytest.importorskip("pyvista")
    monkeypatch.chdir(tmp_path)
    edges = np.concatenate([np.linspace(-1, 0, 4001), np.linspace(0, 1, 401)[1:]])
    pyvista.RectilinearGrid(edges, [0.0, 1], [0.0]).save("strip.vtr")
    np.save("field.npy", (edges[1:] + edges[:-1]) / 2)


def drawn(*draws, files=("geometry=strip.vtr:cells",)):
    return read_feeds([*files, *(Draw.parse(text, 0) for text in draws)], INPUTS).feeds


def test_each_rows_chance_follows_its_size():
    sizes, counts = np.float64([0, 1, 1, 2, 4, 100]), np.zeros(6)
    with pytest.warns(match="not even by area"):
        for seed in range(2000):
            rows = Draw("a", 3, "area", seed=seed).rows(6, sizes)
            assert len(set(rows)) == 3
            counts[rows] += 1
    np.testing.assert_allclose(counts / 2000, [0, 0.25, 0.25, 0.5, 1, 1], atol=0.03)


@pytest.mark.parametrize("rows", ["cells", "points"])
def test_a_draw_by_area_is_even_over_the_surface(strip, rows):
    files = [f"geometry=strip.vtr:{rows}"]
    assert (drawn("geometry=400", files=files)["geometry"][..., 0] > 0).mean() < 0.15
    x = drawn("geometry=400:area", files=files)["geometry"][0, :, 0]
    assert abs((x > 0).mean() - 0.5) < 0.06


def test_a_field_in_another_file_stays_with_its_rows(strip):
    files = ["geometry=strip.vtr:cells", "field.npy"]
    feeds = drawn("field=50:area", "geometry=50:area", files=files)
    np.testing.assert_allclose(feeds["field"][..., 0], feeds["geometry"][..., 0])
    with pytest.warns(match="rows do not match"):
        drawn("field=50", "geometry=50:area", files=files)


def test_indices_point_into_the_drawn_rows(strip):
    feeds = drawn("indices=40:of=geometry", "centres=40:of=geometry", "geometry=100:area")
    assert feeds["indices"].shape == (1, 40) and len(np.unique(feeds["indices"])) == 40
    np.testing.assert_equal(feeds["centres"], feeds["geometry"][:, feeds["indices"][0]])
    assert abs((drawn("indices=400:area:of=geometry")["indices"] >= 4000).mean() - 0.5) < 0.06


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        (["geometry=0"], "NAME=COUNT"),
        (["geometry=9:aera"], ":area"),
        (["geometry=9:volume"], "a surface, so it has no volume"),
        (["field=9:area"], "not read from a mesh"),
        (["geometry=9", "geometry=8"], "twice"),
        (["geometry=9", "indices=10:of=geometry"], "10 rows of 'geometry', which has 9"),
        (["geometry=9:area", "indices=5:area:of=geometry"], "already drawn by area"),
        (["indices=5:of=geomtry"], "Did you mean 'geometry'"),
        (["indices=5"], "indices=5:of=INPUT"),
        (["field=5:of=geometry"], "both read from a file and drawn"),
    ],
)
def test_errors_name_the_cause(strip, draws, message):
    with pytest.raises(Error, match=message):
        drawn(*draws, files=["geometry=strip.vtr:cells", "field.npy"])


def test_every_command_draws_the_same_rows(cli, strip):
    onnx.save(parse(POOLING), "model.onnx")
    files = ["geometry=strip.vtr:cells", "x=strip.vtr:cells"]
    draws = ["geometry=200:area", "indices=64:of=geometry", "x=300"]
    options = [*(f"--draw={draw}" for draw in draws), "--seed", 3]
    sample = [f"--sample={file}" for file in files]
    cli("optimize", "model.onnx", "-o", "bundle", "--query", "x", *sample, *options)
    cli("run", "bundle", *files, *options, "-o", "out.csv")
    bundle = ortkv.Bundle.load("bundle")
    feeds = read_feeds([*files, *(Draw.parse(d, 3) for d in draws)], bundle.manifest.inputs).feeds
    assert bundle.manifest.report["ranges"]["geometry"]["high"][0] == pytest.approx(
        feeds["geometry"][..., 0].max()
    )
    keys = feeds["geometry"][0, feeds["indices"]]
    weights = np.exp(feeds["x"][0] @ keys.T)
    expected = np.hstack([feeds["x"][0], weights @ np.tanh(keys) / weights.sum(1, keepdims=True)])
    np.testing.assert_allclose(np.loadtxt("out.csv", delimiter=",", skiprows=1), expected, 0, 1e-5)
    assert Path("out.csv").read_text().startswith("x,y,z,y_0,")
    tuning = "--max-error", 1, "--keep", 0.5, "--policy", "uniform", "--json"
    assert '"trials"' in cli("tune", "bundle", *files, *options, *tuning).out
    assert "--sample" in cli("optimize", "model.onnx", *options, status=2).err
