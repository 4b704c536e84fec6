import sys
from pathlib import Path

import numpy as np
import pytest
from written_bundles import two_domains

from ortkv import Error
from ortkv._jobs.files.draws import Draw
from ortkv._jobs.files.feeds import read_feeds
from ortkv._jobs.files.meshes import read_mesh
from ortkv_format.manifest import Input


@pytest.fixture
def pyvista(tmp_path):
    pyvista = pytest.importorskip("pyvista")
    two_domains(tmp_path)
    body = pyvista.Sphere(center=(1, 2, 3), theta_resolution=8, phi_resolution=8)
    body.point_data["height"] = body.points[:, 2]
    body.cell_data["pressure"] = np.arange(body.n_cells)
    for suffix in ("vtp", "vtk", "stl"):
        body.save(tmp_path / f"body.{suffix}")
    pyvista.ImageData(dimensions=(3, 4, 5)).cast_to_unstructured_grid().save(tmp_path / "air.vtu")
    return pyvista


@pytest.mark.parametrize("suffix", ["vtp", "vtk", "stl"])
def test_predictions_at_cell_centres_become_a_field(cli, pyvista, suffix):
    cli("run", "bundle", f"anchors=body.{suffix}", "volume=air.vtu:cells", "-o", "out.vtu")
    result, centre = pyvista.read("out.vtu"), pyvista.read("body.vtp").points.mean(0)
    expected = result.cell_centers().points * centre
    np.testing.assert_allclose(result.cell_data["velocity"], expected, atol=1e-4)
    assert "pressure" not in result.array_names


def test_a_field_of_the_mesh_is_never_overwritten(cli, pyvista):
    inputs = ["anchors=body.stl", "surface=body.vtp:cells"]
    cli("run", "bundle", *inputs, "--draw", "anchors=10", "-o", "out.vtp")
    result = pyvista.read("out.vtp")
    assert result.cell_data["pressure"].tolist() == list(range(result.n_cells))
    assert result.cell_data["pressure_predicted"].shape == (result.n_cells,)


def test_drawn_rows_follow_the_seed_and_match_across_inputs(cli, pyvista):
    inputs = [
        Input(name, "float32", (1, "N", n), "anchor") for name, n in (("at", 6), ("height", 1))
    ]
    arguments = ["at=body.vtp:points,normals", "height=body.vtp:height"]
    first, again, other = (
        read_feeds([*arguments, *(Draw(e.name, 7, seed=seed) for e in inputs)], inputs).feeds
        for seed in (0, 0, 1)
    )
    np.testing.assert_equal(first, again)
    np.testing.assert_equal(first["at"][..., 2], first["height"][..., 0])
    np.testing.assert_allclose(np.linalg.norm(first["at"][..., 3:], axis=-1), 1, atol=1e-5)
    assert not np.array_equal(first["at"], other["at"])


@pytest.mark.parametrize(
    ("queries", "output", "message"),
    [
        (["volume=air.vtu"], "out.vtp", "not a surface"),
        (["surface=body.stl"], "out.stl", "cannot hold fields"),
        (["surface=body.vtp:hieght"], "out.vtp", "Did you mean 'height'"),
        (["surface=body.vtp", "volume=air.vtu"], "out.vtu", "one mesh"),
        (["volume=short.vtu"], "out.vtu", "damaged"),
    ],
)
def test_errors_name_the_cause(cli, pyvista, queries, output, message):
    Path("short.vtu").write_bytes(Path("air.vtu").read_bytes()[:900])
    assert message in cli("run", "bundle", "anchors=body.stl", *queries, "-o", output, status=2).err
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("suffix", ["vtp", "vtk", "stl"])
def test_a_mesh_that_is_cut_short_is_refused(pyvista, tmp_path, suffix, binary):
    whole = tmp_path / f"whole.{suffix}"
    pyvista.read(tmp_path / "body.vtp").save(whole, binary=binary)
    content, expected = whole.read_bytes(), read_mesh(whole, ["cells"])[0]
    for tenths in range(10):
        short = tmp_path / f"{tenths}.{suffix}"
        short.write_bytes(content[: len(content) * tenths // 10])
        try:
            np.testing.assert_array_equal(read_mesh(short, ["cells"])[0], expected)
        except Error as error:
            assert "damaged" in str(error)


def test_a_missing_extra_gives_its_install_command(cli, tmp_path, monkeypatch):
    two_domains(tmp_path)
    Path("body.stl").touch()
    monkeypatch.setitem(sys.modules, "pyvista", None)
    error = cli("run", "bundle", "anchors=body.stl", "-o", "out.npz", status=2).err
    assert 'pip install ".[mesh]"' in error
