import numpy as np
import pytest
from one_pass import around, ops
from support.graphs import Compiled
from support.native import cpu_library

import ortkv
from ortkv_passes.lower.index import index_points
from ortkv_passes.ops.search.neutral import SPATIAL_INDEX
from tools.graphs.oracle import assert_close, random_feeds
from tools.graphs.searches import FIRST_WITHIN, SQUARED, search_model

TWO_SEARCHES = SQUARED + FIRST_WITHIN + "v, j = TopK<largest=0>(d, two)"


@pytest.mark.parametrize(("queries", "where"), [(["c"], "prime"), (["c", "p"], "query")])
def test_searches_share_an_index_that_is_built_when_the_points_are_known(queries, where):
    model = search_model(TWO_SEARCHES, points="B,A,3", outputs="int64[] y, int64[] j", k=2)
    _, after = around(index_points, model, query=dict.fromkeys(queries))
    built = {name: ops(after, name)[SPATIAL_INDEX] for name in after.graphs}
    assert built == {"prime": 0, "query": 0, where: 1}


def test_constant_points_are_indexed_in_prime():
    grid = np.random.default_rng(0).normal(size=(1, 1, 2000, 3)).astype("f4")
    body = SQUARED.replace("p4 = Unsqueeze(p, one)", "") + "y, i = TopK<largest=0>(d, k)"
    compiled = Compiled(search_model(body, p4=grid), query=["c"])
    assert "SpatialIndex" in compiled.operators("prime")
    compiled.check(random_feeds(compiled.model, B=2, Q=5, N=1))


@pytest.mark.parametrize("primed_natively", [False, True])
def test_a_cache_file_serves_with_and_without_the_kernels(primed_natively, tmp_path, monkeypatch):
    cpu_library()
    compiled = Compiled(search_model(), query=["c"])
    feeds = random_feeds(compiled.model, B=2, Q=50, N=300)
    monkeypatch.setenv("ORTKV_NO_NATIVE", "1")
    sessions = [compiled.session, ortkv.Session(compiled.bundle)]
    writer, reader = sessions if primed_natively else reversed(sessions)
    writer.prime({"p": feeds["p"]}).save(tmp_path / "cache")
    assert ((tmp_path / "cache").stat().st_size > 2 * feeds["p"].nbytes) == primed_natively
    found = reader.query(reader.load_cache(tmp_path / "cache"), {"c": feeds["c"]})
    assert_close([*found.values()], compiled.original.run(None, feeds), 0)
