import csv
from pathlib import Path

import numpy as np
import onnx
import pytest
import written_meshes
from test_run_command import interrupt_after
from written_bundles import two_domains

import ortkv
from tools.graphs.build import parse

pyvista = pytest.importorskip("pyvista")

# p = 7 + g.x, so the force on any closed body is -g times its volume.
# The shear is 3 (e - (e.n) n) with e along x, whose integral over a unit sphere is 8 pi e.
GRADIENT = np.float64([-2, 0.5, -3])
ANALYTIC = """g (float[1, A, 3] anchors, float[1, Q, 6] x)
    => (float[1, Q, 1] pressure, float[1, Q, 3] shear, float[1, Q, 4] both)
    <float[6, 1] g = {-2, 0.5, -3, 0, 0, 0}, float[3, 1] nothing = {0, 0, 0}, float base = {7},
     int64[3] last = {3, 4, 5}, int64[1] first = {3}, float[3] e = {1, 0, 0}, float k = {3},
     int64[1] one = {1}> {
    centre = ReduceMean(anchors, one)
    zero = MatMul(centre, nothing)
    level = Add(zero, base)
    rise = MatMul(x, g)
    pressure = Add(rise, level)
    n = Gather<axis=2>(x, last)
    along = Gather<axis=2>(x, first)
    across = Mul(along, n)
    tangent = Sub(e, across)
    shear = Mul(tangent, k)
    both = Concat<axis=2>(pressure, shear)
}"""
REFERENCE = ("--speed", 4, "--density", 1.25, "--area", 2)
DYNAMIC = 10


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("analytic")
    onnx.save(parse(ANALYTIC), folder / "model.onnx")
    ortkv.optimize(folder / "model.onnx", query=["x"], check=False).save(folder / "bundle")
    return folder / "bundle"


@pytest.fixture
def sweep(cli, bundle):
    """Sweeps boxes a, b and c, whose volumes are 1, 2 and 3."""
    Path("designs").mkdir()
    for volume, name in enumerate("abc", 1):
        pyvista.Cube(x_length=volume).triangulate().save(f"designs/{name}.stl")

    def run(*options, x="{}:cells,normals", status=0):
        inputs = "anchors={}", f"x={x}"
        return cli("sweep", bundle, "designs", *inputs, "-o", "out", *options, status=status)

    return run


def table():
    with Path("out/forces.csv").open(newline="") as file:
        return {row["case"]: row for row in csv.DictReader(file)}


def force(case, part=""):
    return np.float64([table()[case][f"f{axis}{part}"] for axis in "xyz"])


@pytest.mark.parametrize("rows", ["cells", "points"])
def test_a_spheres_force_is_the_analytic_one(sweep, rows):
    sphere = pyvista.Sphere(radius=1, center=(3, -2, 1), theta_resolution=120, phi_resolution=120)
    faces = sphere.regular_faces.copy()
    faces[0] = faces[0, ::-1]
    pyvista.PolyData.from_regular_faces(sphere.points, faces).save("designs/sphere.vtp")
    sweep(*REFERENCE, "--match", "*.vtp", x=f"{{}}:{rows},normals")
    pressure, shear = -GRADIENT * 4 / 3 * np.pi, np.float64([8 * np.pi, 0, 0])
    np.testing.assert_allclose(force("sphere", "_pressure"), pressure, rtol=1e-3)
    np.testing.assert_allclose(force("sphere", "_pressure"), -GRADIENT * sphere.volume, rtol=1e-5)
    np.testing.assert_allclose(force("sphere", "_shear"), shear, atol=1e-3 * shear[0])
    expected = {"drag": pressure[0] + shear[0], "lift": pressure[2], "surface_area": 4 * np.pi}
    expected |= {"cd": expected["drag"] / 20, "cl": pressure[2] / 20, "cd_shear": shear[0] / 20}
    for name, value in expected.items():
        assert float(table()["sphere"][name]) == pytest.approx(value, rel=1e-3)


def test_fields_and_forces_with_the_model_loaded_once(sweep, monkeypatch):
    made, init = [], ortkv.Session.__init__
    monkeypatch.setattr(ortkv.Session, "__init__", lambda *a, **k: made.append(init(*a, **k)))
    sweep()
    assert len(made) == 1 and list(table()) == ["a", "b", "c"] and "cd" not in table()["a"]
    for volume, name in enumerate("abc", 1):
        np.testing.assert_allclose(force(name, "_pressure"), -GRADIENT * volume, rtol=1e-5)
        fields = pyvista.read(Path("out", table()[name]["fields"]))
        expected = 7 + fields.cell_centers().points @ GRADIENT
        np.testing.assert_allclose(fields.cell_data["pressure"], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "drag", "lift"),
    [
        ([], 2 + 12, 3),
        (["--pressure", "both[0]", "--shear", "both[1:]"], 2 + 12, 3),
        (["--only", "pressure"], 2, 3),
        (["--shear-on", "fluid"], 2 - 12, 3),
        (["--stresses", "kinematic"], 14 * 1.25, 3 * 1.25),
        (["--stresses", "coefficient"], 14 * DYNAMIC, 3 * DYNAMIC),
        (["--drag-direction", "-x", "--lift-direction", "0,3,4"], -14, -0.3 + 2.4),
    ],
)
def test_conventions(sweep, options, drag, lift):
    sweep(*REFERENCE, "--match", "a.*", *options)
    found = [float(table()["a"][name]) for name in ("drag", "lift", "cd", "cl")]
    np.testing.assert_allclose(found, [drag, lift, drag / 20, lift / 20], rtol=1e-5)


def test_a_model_whose_points_meet_through_a_mean(sweep, cli):
    pooled = """g (float[1, Q, 3] x) => (float[1, Q, 1] pressure, float[1, 1, 3] centre)
        <float[3, 1] g = {-2, 0.5, -3}, int64[1] one = {1}> {
        centre = ReduceMean(x, one)
        offset = Sub(x, centre)
        pressure = MatMul(offset, g)
    }"""
    onnx.save(parse(pooled), "pooled.onnx")
    ortkv.optimize("pooled.onnx", query=["x"], check=False).save("pooled")
    cli("sweep", "pooled", "designs", "{}:cells", "-o", "out", "--chunk", 5, "--format", "csv")
    np.testing.assert_allclose(force("c"), -3 * GRADIENT, rtol=1e-5)
    rows = np.loadtxt("out/fields/c.x.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(rows[:, 3], rows[:, :3] @ GRADIENT, atol=1e-5)
    np.testing.assert_allclose(np.load("out/fields/c.other.npz")["centre"], 0, atol=1e-6)


def test_ambient_pressure_on_an_open_surface(sweep):
    pyvista.Plane(i_size=2).save("designs/lid.vtp")
    for ambient in (0, 5):
        sweep("--match", "lid*", "--ambient", ambient)
        np.testing.assert_allclose(force("lid", "_pressure"), [0, 0, -2 * (7 - ambient)], atol=1e-5)


def test_it_carries_on_past_bad_files(sweep):
    whole = Path("designs/b.stl").read_bytes()
    Path("designs/b.stl").write_bytes(whole[:200])
    Path("designs/=1+1.vtp").write_text("nothing")
    Path("designs/notes.txt").write_text("Not a design.")
    said = sweep(status=1).err
    assert "2 of 4 cases failed" in said and "'notes.txt'" in said
    statuses = {name: row["status"] for name, row in table().items()}
    assert statuses == {"'=1+1": "failed", "a": "done", "b": "failed", "c": "done"}
    assert "b.stl is damaged" in table()["b"]["message"] and not table()["b"]["drag"]
    Path("designs/b.stl").write_bytes(whole)
    Path("designs/=1+1.vtp").unlink()
    assert sweep().err.count("Done already") == 2
    np.testing.assert_allclose(force("b", "_pressure"), -2 * GRADIENT, rtol=1e-5)


def test_results_that_are_not_numbers_fail_their_case(sweep):
    cube = pyvista.Cube()
    cube.cell_data["n"] = np.full((6, 3), np.nan)
    cube.save("designs/nan.vtp")
    sweep("--match", "nan.*", x="{}:cells,n", status=1)
    assert "The output 'pressure' has NaN" in table()["nan"]["message"]


def test_it_resumes_within_a_case(sweep, monkeypatch):
    seen = interrupt_after(monkeypatch, 4)
    sweep("--chunk", 4, status=130)
    assert [row["status"] for row in table().values()] == ["done", "pending", "pending"]
    assert "Resuming after 4 of 12" in sweep("--chunk", 4).err
    assert len(seen) == 9 + 1
    np.testing.assert_allclose(force("b", "_pressure"), -2 * GRADIENT, rtol=1e-5)


def test_a_case_that_changes_while_half_done_starts_again(sweep, monkeypatch):
    interrupt_after(monkeypatch, 4)
    sweep("--chunk", 4, status=130)
    pyvista.Cube(x_length=5).triangulate().save("designs/b.stl")
    assert "Resuming" not in sweep().err
    np.testing.assert_allclose(force("b", "_pressure"), -5 * GRADIENT, rtol=1e-5)


def test_only_what_changed_runs_again(sweep, cli):
    def run_again(*options, **more):
        return 3 - sweep(*options, **more).err.count("Done already")

    assert run_again() == 3
    Path("designs/a.stl").touch()
    assert run_again(*REFERENCE, "--chunk", 5) == 0 and table()["a"]["cd"]
    pyvista.Cube(x_length=5).triangulate().save("designs/b.stl")
    Path("out/fields/c.vtp").write_text("overwritten")
    assert run_again() == 2
    np.testing.assert_allclose(force("b", "_pressure"), -5 * GRADIENT, rtol=1e-5)
    assert run_again("--restart") == 3
    assert run_again("--draw", "anchors=5") == 3
    assert run_again(x="{}:cells,normals,facing=in") == 3
    np.testing.assert_allclose(force("a", "_pressure"), GRADIENT, rtol=1e-5)
    assert run_again("--format", "csv") == 3
    assert sorted(path.name for path in Path("out/fields").iterdir()) == ["a.csv", "b.csv", "c.csv"]
    onnx.save(parse(ANALYTIC.replace("{-2, 0.5", "{-4, 0.5")), "other.onnx")
    ortkv.optimize("other.onnx", query=["x"], check=False).save("other")
    inputs = "anchors={}", "x={}:cells,normals", "--format", "csv"
    assert "Done already" not in cli("sweep", "other", "designs", *inputs, "-o", "out").err
    assert force("a", "_pressure")[0] == pytest.approx(4, rel=1e-5)


def test_a_change_in_one_of_a_meshs_files_is_seen(sweep):
    for volume in (1, 4):
        piece = pyvista.Cube(x_length=volume).points_to_double()
        piece.clear_data()
        written_meshes.pieces(Path("designs/car.pvtp"), [piece])
        sweep()
        assert list(table()) == ["a", "b", "c", "car"]
        np.testing.assert_allclose(force("car", "_pressure"), -GRADIENT * volume, rtol=1e-5)


def test_a_design_in_other_units_is_marked(sweep):
    pyvista.Cube(x_length=2).scale(39.37).save("designs/inches.stl")
    assert "inches: It is 39.4 times" in sweep().err
    assert "scale=0.0254" in table()["inches"]["message"] and not table()["a"]["message"]


def test_a_folder_for_each_case_with_a_surface_and_a_volume(cli, tmp_path):
    two_domains(tmp_path)
    for number in (2, 10):
        Path(f"runs/run{number}").mkdir(parents=True)
        pyvista.Cube(x_length=number).save(f"runs/run{number}/body.vtp")
        pyvista.ImageData(dimensions=(9, 3, 3)).save(f"runs/run{number}/air.vti")
        np.save(f"run{number}.npy", np.full((4, 3), number))
    inputs = "anchors={name}.npy", "surface={}/body.vtp:cells", "volume={}/air.vti"
    cli("sweep", "bundle", "runs", *inputs, "-o", "out")
    assert list(table()) == ["run2", "run10"]
    np.testing.assert_allclose(force("run10"), [-10] * 3, rtol=1e-5)
    air = pyvista.read("out/fields/run10.volume.vtu")
    np.testing.assert_allclose(air["velocity"], air.points * 10)
    np.testing.assert_allclose(air["field"], air["velocity"])
    assert "pressure" in pyvista.read("out/fields/run10.surface.vtp").cell_data
    assert np.load("out/fields/run10.other.npz")["field"].shape == (1, 4, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--speed", 3], "--density and --area"),
        ([*REFERENCE, "--area", "nan"], "above 0"),
        (["--stresses", "kinematic"], "--density"),
        (["--pressure", "presure"], "Did you mean 'pressure'"),
        (["--lift-direction", "x"], "right angles"),
        (["--drag-direction", "1,0"], "three numbers"),
        (["--match", "*.obj"], "no cases"),
        (["--draw", "anchor=5"], "Did you mean 'anchors'"),
        (["-o", "designs/.."], "not an earlier sweep's"),
    ],
)
def test_bad_usage_stops_before_any_case(sweep, options, message):
    assert message in sweep(*options, status=2).err
    assert not Path("out").exists()
