import shutil
from pathlib import Path

import numpy as np
import pytest
import written_meshes as written
from written_bundles import two_domains
from written_meshes import CENTROIDS, CUBES, POINTS, TIMES, WALL, WALL_CENTROIDS

from ortkv import Error
from ortkv._jobs.files.meshes import read_mesh

pyvista = pytest.importorskip("pyvista")


def cubes(time=2.5):
    mesh = pyvista.UnstructuredGrid({pyvista.CellType.HEXAHEDRON: CUBES}, POINTS)
    mesh.cell_data["p"] = np.float64([time, 2 * time])
    return mesh


def wall(time=2.5):
    mesh = pyvista.PolyData.from_regular_faces(POINTS[:6], WALL)
    mesh.cell_data["p"] = np.float64([time, 2 * time])
    return mesh


def read(path, words=""):
    return read_mesh(Path(path), list(filter(None, words.split(","))))[0]


def assert_cubes(path, words="", time=2.5):
    expected = np.column_stack([CENTROIDS, [1, 1], [time, 2 * time]])
    np.testing.assert_allclose(read(path, f"cells,volume,p,{words}"), expected, atol=1e-12)


@pytest.fixture(params=["foam", "folder", "decomposed", "case", "encas", "cgns", "CGNS", "pvd"])
def solved(request, tmp_path):
    """A file with blocks and times, and the name of its volume's block."""
    path = tmp_path / f"air.{request.param}"
    if request.param in ("case", "encas"):
        written.ensight(path)
        return path, "fluid"
    if request.param in ("cgns", "CGNS"):
        written.cgns(path, pytest.importorskip("h5py"), has_family=request.param == "cgns")
        return path, "Internal"
    if request.param == "pvd":
        for t in TIMES:
            pyvista.MultiBlock({"fluid": cubes(t), "wall": wall(t)}).save(tmp_path / f"{t}0.vtm")
        steps = "".join(f'<DataSet timestep="{t}" part="0" file="{t}0.vtm"/>' for t in TIMES)
        path.write_text(f'<VTKFile type="Collection"><Collection>{steps}</Collection></VTKFile>')
        return path, "fluid"
    written.openfoam(tmp_path / "run")
    if request.param == "decomposed":
        written.openfoam(tmp_path / "run/processor0")
        for time in TIMES:
            shutil.rmtree(tmp_path / "run" / str(time))
    if request.param == "folder":
        return tmp_path / "run", "internalMesh"
    (tmp_path / "run/air.foam").touch()
    return tmp_path / "run/air.foam", "internalMesh"


def test_a_solvers_block_and_time_are_chosen(solved):
    path, volume = solved
    assert_cubes(path, f"block={volume},time=1", time=1)
    assert_cubes(path, f"block={volume},time=first", time=1)
    assert_cubes(path, f"block={volume},time=2.5")
    with pytest.warns(match="last of 2 times"):
        assert_cubes(path, f"block={volume}")
    expected = np.column_stack([WALL_CENTROIDS, [1, 1]])
    np.testing.assert_allclose(read(path, "cells,area,block=wa*,time=last"), expected)
    for words, message in [
        ("time=last", f"different kinds.*{volume}.*wall"),
        ("time=last,block=wal", "no block 'wal'. Did you mean 'wall'"),
        (f"time=2,block={volume}", r"no time 2\..* 1\.0, 2\.5"),
        (f"time=noon,block={volume}", "no time noon"),
    ]:
        with pytest.raises(Error, match=message):
            read(path, words)


def test_a_solvers_patch_takes_a_field(cli, solved, tmp_path):
    two_domains(tmp_path)
    path, volume = solved
    inputs = f"anchors={path}:block={volume},time=1", f"surface={path}:cells,block=wall,time=1"
    cli("run", "bundle", *inputs, "-o", "out.vtp")
    result = pyvista.read("out.vtp")
    expected = (np.array(WALL_CENTROIDS) - POINTS.mean(0)).sum(1)
    np.testing.assert_allclose(result.cell_data["pressure"], expected, atol=1e-6)
    np.testing.assert_allclose(result.cell_centers().points, WALL_CENTROIDS)


@pytest.mark.parametrize("suffix", ["vtu", "vtk", "vtkhdf", "vtm", "vti", "vtr", "vts", "pvtu"])
def test_volumes(tmp_path, suffix):
    path, image = tmp_path / f"air.{suffix}", pyvista.ImageData(dimensions=(3, 2, 2))
    image.cell_data["p"] = cubes().cell_data["p"]
    if suffix == "pvtu":  # Each piece has the other's cube as a ghost.
        halves = [cubes(), cubes()]
        for half, ghosts in zip(halves, ([0, 1], [1, 0]), strict=True):
            half.cell_data["vtkGhostType"] = np.uint8(ghosts)
        written.pieces(path, halves)
    else:
        meshes = {"vti": image, "vtr": image.cast_to_rectilinear_grid()}
        meshes |= {"vts": image.cast_to_structured_grid(), "vtm": pyvista.MultiBlock([cubes()])}
        meshes.get(suffix, cubes()).save(path)
    assert_cubes(path)
    np.testing.assert_allclose(read(path, "cells,volume,scale=2"), [[1, 1, 1, 8], [3, 1, 1, 8]])


@pytest.mark.parametrize("suffix", ["ply", "obj", "vtp", "pvtp", "vtkhdf", "STL"])
def test_surfaces(tmp_path, suffix):
    path, mesh = tmp_path / f"wall.{suffix}", wall().triangulate()
    written.pieces(path, [mesh]) if suffix == "pvtp" else mesh.save(path)
    centroids = mesh.points[mesh.regular_faces].mean(1)
    expected = np.column_stack([centroids, [[0, 0, -1, 0.5]] * 4])
    np.testing.assert_allclose(read(path, "cells,normals,area"), expected, atol=1e-7)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_an_obj_file_as_a_modeller_saves_it(tmp_path, encoding):
    text = "v 0 0 0\nv 3 0 0\nv 0 3 0 1.0\nv 9 9 9\nvt 0 0\nvn 0 0 1\nmtllib gone.mtl\ng wing\n"
    text += "usemtl paint\ns off\nf 1/1/1 2/1/1 3/1/1"
    (tmp_path / "a.obj").write_text(text, encoding, newline="\r\n")
    assert read(tmp_path / "a.obj", "cells,area").tolist() == [[1, 1, 0, 4.5]]


def test_scaling_leaves_the_fields(tmp_path):
    mesh = wall()
    mesh.point_data.set_vectors(np.ones((6, 3)), "u")
    mesh.save(tmp_path / "wall.vtp")
    expected = np.hstack([POINTS[:6] / 2, np.ones((6, 3))])
    np.testing.assert_equal(read(tmp_path / "wall.vtp", "points,u,scale=0.5"), expected)


def test_blocks_of_one_kind_are_joined(tmp_path):
    wheels = pyvista.MultiBlock({"front": wall(1), "rear": wall(2).cast_to_unstructured_grid()})
    pyvista.MultiBlock({"body": wall(3), "gone": None, "wheels": wheels}).save(tmp_path / "c.vtm")
    with pytest.warns(match="Joined the blocks 'body', 'wheels/front', 'wheels/rear'"):
        assert read(tmp_path / "c.vtm", "p").ravel().tolist() == [3, 6, 1, 2, 2, 4]
    assert len(read(tmp_path / "c.vtm", "block=*")) == 18
    assert read(tmp_path / "c.vtm", "p,block=wheels").ravel().tolist() == [1, 2, 2, 4]
    assert read(tmp_path / "c.vtm", "p,block=front,block=body").ravel().tolist() == [3, 6, 1, 2]


@pytest.mark.parametrize("suffix", ["vtm", "pvtu", "case"])
def test_a_missing_piece_is_refused(tmp_path, suffix):
    path = tmp_path / f"air.{suffix}"
    if suffix == "vtm":
        pyvista.MultiBlock([cubes(), cubes()]).save(path)
    else:
        written.ensight(path) if suffix == "case" else written.pieces(path, [cubes(), cubes()])
    next(tmp_path.rglob("p.1" if suffix == "case" else "*_1.vtu")).unlink()
    with pytest.raises(Error, match="damaged"):
        read(path, "cells,time=last" + ",block=fluid" * (suffix == "case"))


@pytest.mark.parametrize(
    ("suffix", "binary"), [("ply", True), ("ply", False), ("obj", False), ("vtkhdf", True)]
)
def test_a_file_that_is_cut_short_is_refused(tmp_path, suffix, binary):
    path = tmp_path / f"body.{suffix}"
    pyvista.Sphere(theta_resolution=8, phi_resolution=8).save(path, binary=binary)
    content = path.read_bytes()
    for twentieths in range(20):
        short = content[: len(content) * twentieths // 20]
        if suffix == "obj":  # It has no count of faces, so only a broken line can show.
            short = short[: short.rfind(b"\n") + 4]
        path.write_bytes(short)
        with pytest.raises(Error, match="damaged"):
            read(path, "cells")


@pytest.mark.parametrize("suffix", ["cgns", "case", "foam", "pvd", "vtm", "pvtu", "vti", "ply"])
def test_a_file_of_something_else_is_refused(tmp_path, suffix):
    (tmp_path / f"notes.{suffix}").write_text("Not a mesh at all.\n")
    with pytest.raises(Error, match="damaged"):
        read(tmp_path / f"notes.{suffix}")


def test_a_file_that_crashes_its_reader_is_refused(tmp_path):
    written.ensight(path := tmp_path / "air.case")
    (tmp_path / "air.geo").write_text("")
    with pytest.raises(Error, match="damaged"):
        read(path, "block=fluid,time=1")
    written.ensight(path)
    assert_cubes(path, "block=fluid,time=last")


@pytest.mark.parametrize("binary", [False, True])
def test_a_ply_file_with_faces_of_several_sizes(tmp_path, binary):
    mesh = pyvista.PolyData(POINTS, [3, 0, 1, 4, 4, 6, 7, 10, 9, 3, 1, 2, 5])
    mesh.save(path := tmp_path / "mixed.ply", binary=binary)
    assert read(path, "area").ravel().tolist() == [0.5, 1, 0.5]
    path.write_bytes(path.read_bytes().rstrip(b" \n")[:-1])
    with pytest.raises(Error, match="less than its header says"):
        read(path)


def test_a_field_that_cannot_be_read_leaves_the_mesh(tmp_path):
    written.openfoam(tmp_path)
    (tmp_path / "2.5/p").write_text((tmp_path / "2.5/p").read_text().replace("(2.5", "($unknown"))
    with pytest.warns(match="Part of .* was not read"):
        np.testing.assert_allclose(read(tmp_path, "cells,block=wall,time=last"), WALL_CENTROIDS)


def test_points_that_are_missing_or_not_numbers_are_refused(tmp_path):
    mesh = wall()
    mesh.points[4, 1] = np.nan
    mesh.save(tmp_path / "nan.vtp")
    with pytest.raises(Error, match=r"NaN or infinite coordinates in 1 .* index 4"):
        read(tmp_path / "nan.vtp")
    wall().save(tmp_path / "a.vtp", binary=False)
    (tmp_path / "a.vtp").write_text((tmp_path / "a.vtp").read_text().replace("0 3 4 1", "0 3 99 1"))
    with pytest.raises(Error, match="damaged"):
        read(tmp_path / "a.vtp")
