import numpy as np
import pytest

from ortkv._jobs.files.mesh.geometry import Geometry

pyvista = pytest.importorskip("pyvista")
Cell = pyvista.CellType

ELL = np.float64([[0, 0, 0], [3, 0, 0], [3, 1, 0], [1, 1, 0], [1, 3, 0], [0, 3, 0]])
TRAPEZIUM = np.float64([[0, 0, 0], [3, 0, 0], [1, 1, 0], [0, 1, 0]])
CORNER = np.float64([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]])
UP = np.float64([0, 0, 1])


def prism_faces(sides):
    ring = np.arange(sides)
    walls = [[i, (i + 1) % sides, (i + 1) % sides + sides, i + sides] for i in ring]
    return [list(ring[::-1]), list(ring + sides), *walls]


def polyhedron(faces):
    return [len(faces), *(entry for face in faces for entry in (len(face), *face))]


def middles(points, pairs):
    return np.vstack([points, points[np.array(pairs)].mean(1)])


MIXED = [face[:: (-1) ** number] for number, face in enumerate(prism_faces(4))]
CELLS = {
    "trapezium": (Cell.QUAD, TRAPEZIUM, None, 2, [13 / 12, 5 / 12, 0]),
    "concave polygon": (Cell.POLYGON, ELL, None, 5, [1.1, 1.1, 0]),
    "strip": (Cell.TRIANGLE_STRIP, TRAPEZIUM, [0, 1, 3, 2], 2, [13 / 12, 5 / 12, 0]),
    "pixel": (Cell.PIXEL, [[0, 0, 0], [2, 0, 0], [0, 1, 0], [2, 1, 0]], None, 2, [1, 0.5, 0]),
    "quadratic triangle": (
        *(Cell.QUADRATIC_TRIANGLE, middles(CORNER[:3], [[0, 1], [1, 2], [2, 0]]), None),
        *(1 / 2, [1 / 3, 1 / 3, 0]),
    ),
    "tetrahedron": (Cell.TETRA, CORNER, None, 1 / 6, [1 / 4] * 3),
    "inverted tetrahedron": (Cell.TETRA, CORNER[::-1][[1, 0, 2, 3]], None, 1 / 6, [1 / 4] * 3),
    "pyramid": (Cell.PYRAMID, [*TRAPEZIUM, 4 * UP], None, 8 / 3, [13 / 16, 5 / 16, 1]),
    "wedge": (Cell.WEDGE, [*CORNER[:3], *CORNER[:3] + UP], None, 1 / 2, [1 / 3, 1 / 3, 1 / 2]),
    "hexahedron": (Cell.HEXAHEDRON, [*TRAPEZIUM, *TRAPEZIUM + UP], None, 2, [13 / 12, 5 / 12, 0.5]),
    "concave polyhedron": (
        *(Cell.POLYHEDRON, [*ELL, *ELL + UP], polyhedron(prism_faces(6))),
        *(5, [1.1, 1.1, 0.5]),
    ),
    "polyhedron wound anyhow": (
        *(Cell.POLYHEDRON, [*TRAPEZIUM, *TRAPEZIUM + UP], polyhedron(MIXED)),
        *(2, [13 / 12, 5 / 12, 0.5]),
    ),
}


@pytest.mark.parametrize("name", CELLS)
def test_sizes_and_centroids(name):
    kind, points, ids, size, centroid = CELLS[name]
    ids = ids or list(range(len(points)))
    grid = pyvista.UnstructuredGrid([len(ids), *ids] * 2, [kind] * 2, np.float64(points) + 1000)
    geometry = Geometry(grid, "out")
    np.testing.assert_allclose(geometry.sizes(on_cells=True), [size] * 2, rtol=1e-9)
    np.testing.assert_allclose(geometry.sizes(on_cells=False).sum(), 2 * size, rtol=1e-9)
    np.testing.assert_allclose(geometry.centroids - 1000, [centroid] * 2, atol=1e-9)


def sphere(centre=(0, 0, 0), **options):
    return pyvista.Sphere(
        radius=1, center=centre, theta_resolution=16, phi_resolution=12, **options
    )


def rewound(mesh, which):
    faces = mesh.regular_faces.copy()
    faces[which] = faces[which, ::-1]
    return pyvista.PolyData.from_regular_faces(mesh.points, faces)


def soup(mesh):
    points = mesh.points[mesh.regular_faces].reshape(-1, 3).astype(float)
    points += np.random.default_rng(0).uniform(-1e-7, 1e-7, points.shape)
    return pyvista.PolyData.from_regular_faces(points, np.arange(len(points)).reshape(-1, 3))


def normals(mesh, facing="out"):
    return Geometry(mesh, facing).normals(on_cells=True)


SURFACES = {
    "sphere": sphere,
    "torus": lambda: pyvista.ParametricTorus(u_res=16, v_res=16, clean=True).compute_normals(
        auto_orient_normals=True
    ),
    "two bodies": lambda: sphere().append_polydata(sphere((5, 0, 0))),
    "a hole": lambda: sphere().remove_cells([7]),
    "half a body": lambda: sphere((100, 0, 0), end_theta=180),
}
WINDINGS = {
    "as it is": [],
    "the first": [0],
    "every third": slice(None, None, 3),
    "most": slice(20, None),
    "the first half": slice(320),
    "all": slice(None),
}


@pytest.mark.parametrize("prepare", [lambda mesh: mesh, soup], ids=["joined", "soup"])
@pytest.mark.parametrize("winding", WINDINGS)
@pytest.mark.parametrize("surface", SURFACES)
def test_normals_point_out_however_the_faces_are_wound(surface, winding, prepare):
    mesh = SURFACES[surface]()
    expected = normals(mesh, "file")
    centres = mesh.cell_centers().points
    assert (expected * (centres - centres.mean(0))).sum() > 0
    given = prepare(rewound(mesh, WINDINGS[winding]))
    np.testing.assert_allclose(normals(given), expected, atol=1e-4)
    np.testing.assert_allclose(normals(given, "in"), -expected, atol=1e-4)


@pytest.mark.parametrize("side", [1, -1])
def test_a_sheet_faces_as_most_of_it_does(side):
    sheet = pyvista.Plane(direction=(0, 0, side), i_resolution=4, j_resolution=4).triangulate()
    sheet.points[:, 2] = 0.2 * sheet.points[:, 0] ** 2
    assert (side * normals(rewound(sheet, [0, 5]))[:, 2] > 0.9).all()


@pytest.mark.parametrize("which", [[], slice(None)])
def test_loose_patches_follow_their_body(which):
    dent = rewound(sphere((0, 3, 0), end_phi=80).scale(0.3), slice(None))  # Concave, as an arch is.
    mesh = sphere().append_polydata(dent)
    np.testing.assert_allclose(normals(rewound(mesh, which)), normals(mesh, "file"), atol=1e-12)


def test_point_normals_and_faces_with_no_area():
    mesh = rewound(sphere(), [0])
    faces = np.vstack([mesh.regular_faces, [0, 0, 5]])
    geometry = Geometry(pyvista.PolyData.from_regular_faces(mesh.points, faces), "out")
    assert ((geometry.normals(on_cells=False) * mesh.points).sum(1) > 0.99).all()
    assert not geometry.normals(on_cells=True)[-1].any()
    assert np.isfinite(geometry.centroids).all()
