import numpy as np
import pytest
from one_pass import around, nodes
from support.graphs import graph

import ortkv
from ortkv_passes.lower.scatter import scatter_by_elements

INPUTS = "float[3,2,W] grid, int64[N,{}] cells, float[{}] values"


def scattering(depth, reduction="add"):
    inputs = INPUTS.format(depth, ["N,2,W", "N,W", "N"][depth - 1])
    return graph(f'y = ScatterND<reduction="{reduction}">(grid, cells, values)', inputs, opset=18)


def session_of(model):
    return ortkv.Session(ortkv.optimize(model, query=["cells", "values"], check=False), threads=2)


@pytest.mark.parametrize(("reduction", "left"), [("add", 0), ("none", 1)])
def test_only_a_reduction_is_rewritten(reduction, left):
    body = f'first = Slice(q, i0, i1, i1)  y = ScatterND<reduction="{reduction}">(q, at, first)'
    _, after = around(scatter_by_elements, graph(body, opset=18, at=[[[0, 1]]]))
    assert len(nodes(after, "query", "ScatterND")) == left


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("count", [0, 200_000])
def test_no_term_is_lost_where_indices_repeat(depth, count):
    grid, session = np.ones((3, 2, 16), "f4"), session_of(scattering(depth))
    cells = np.random.default_rng(0).integers(-2, 2, (count, depth))
    values, expected = np.ones((count, *grid.shape[depth:]), "f4"), grid.copy()
    np.add.at(expected, tuple(cells.T), values)
    cache = session.prime({"grid": grid})
    for _ in range(5):
        found = session.query(cache, {"cells": cells, "values": values})["y"]
        np.testing.assert_array_equal(found, expected)


def test_an_index_out_of_range_still_fails():
    session = session_of(scattering(2))
    cache = session.prime({"grid": np.ones((3, 2, 1), "f4")})
    with pytest.raises(ortkv.Error, match="invalid ind"):
        session.query(cache, {"cells": np.array([[0, 2]]), "values": np.ones((1, 1), "f4")})
