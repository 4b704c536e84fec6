"""The searches' kernels and functions, against the plain graph in ONNX Runtime, bit for bit."""

from functools import cache

import numpy as np
import pytest
from support.native import cpu_library, open_session

import ortkv
from tools.graphs.build import node_model
from tools.graphs.oracle import original
from tools.graphs.searches import FIRST_WITHIN, NEAREST, SQUARED, search_model

BODIES = {
    "nearest": SQUARED + NEAREST,
    "rooted": SQUARED + "r = Sqrt(d)  m = Neg(r)  y, i = TopK(m, k)",
    "within": SQUARED + FIRST_WITHIN,
}


@cache
def sessions(name, k, library, width):
    shapes = {"centres": f"B,Q,{width}", "points": f"B,N,{width}"}
    model = search_model(BODIES[name], k=k, radius=0.25, **shapes)
    bundle = ortkv.optimize(model, query=["c", "p"], check=False)
    return original(model), open_session(bundle.folder / "query.onnx", library, threads=2)


def cloud(kind, rng, *shape, width=3):
    points = rng.normal(size=(*shape, width))
    if kind == "lattice":
        points = np.round(2 * points) / 2
    elif kind == "one place":
        points[:] = 0.25
    elif kind == "extremes":
        points *= 10.0 ** rng.choice([-30, -21, 0, 19, 37], (*shape, 1))
    elif kind == "not finite":
        odd = rng.random(points.shape) < rng.choice([0.02, 0.7], (shape[0], 1, 1))
        points[odd] = rng.choice([np.nan, np.inf, -np.inf], odd.sum())
    return points.astype("f4")


def compare(name, k, library, centres, points):
    plain, ours = sessions(name, k, library, centres.shape[2])
    feeds = {"c": centres, "p": points}
    for found, wanted in zip(ours.run(["y", "i"], feeds), plain.run(None, feeds), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("kind", ["normal", "lattice", "one place", "extremes", "not finite"])
@pytest.mark.parametrize("k", [1, 9, 333])
@pytest.mark.parametrize("name", BODIES)
def test_kernel(name, k, kind):
    rng = np.random.default_rng(k)
    for batch, centres, points, width in [(3, 150, 333, 3), (1, 70, 1500, 3), (2, 51, 601, 4)]:
        clouds = (cloud(kind, rng, batch, rows, width=width) for rows in (centres, points))
        compare(name, k, cpu_library(), *clouds)


@pytest.mark.parametrize("name", BODIES)
def test_function_in_several_tiles(name):
    rng = np.random.default_rng(0)
    compare(name, 9, None, cloud("lattice", rng, 2, 301), cloud("lattice", rng, 2, 4000))


@pytest.mark.parametrize("form", ["kernel", "function"])
@pytest.mark.parametrize("name", ["nearest", "within"])
def test_empty_operands(name, form):
    library, rng = cpu_library() if form == "kernel" else None, np.random.default_rng(0)
    for k, batch, centres, points in [(1, 2, 0, 5), (1, 0, 4, 5), (0, 2, 4, 5), (0, 2, 4, 0)]:
        clouds = (cloud("normal", rng, batch, rows) for rows in (centres, points))
        compare(name, k, library, *clouds)
    with pytest.raises(Exception, match=r"cannot take 9 neighbours from 8|k argument \[9\]"):
        compare(name, 9, library, cloud("normal", rng, 1, 4), cloud("normal", rng, 1, 8))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"Points": np.zeros((1, 8, 2), "f4")}, "like Centres"),
        ({"Points": np.zeros((3, 8, 3), "f4")}, "like Centres"),
        ({"Centres": np.zeros((2, 4, 5), "f4")}, "D from 1 to 4"),
        ({"Index": np.zeros(5, "i4")}, "what SpatialIndex gives"),
        ({"Index": np.full(99, 9, "i4")}, "what SpatialIndex gives"),
    ],
)
def test_wrong_operands_are_named(changed, message):
    feeds = {"Centres": np.zeros((2, 4, 3), "f4"), "Points": np.zeros((1, 8, 3), "f4")}
    feeds |= {"K": np.array([2]), "Index": np.zeros(0, "i4")} | changed
    session = open_session(node_model("Nearest", feeds, {"y": "f4", "i": "i8"}), cpu_library())
    with pytest.raises(Exception, match=message):
        session.run(None, feeds)
