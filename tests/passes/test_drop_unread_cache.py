from one_pass import around
from support.graphs import CROSS, graph

from ortkv_passes.ir.graph import FLOAT, INT64
from ortkv_passes.lower.unread import drop_unread_cache


def test_a_length_that_no_node_needs_goes():
    before, after = around(drop_unread_cache, graph(CROSS))
    assert [x.dtype for x in before.cache] == [FLOAT, FLOAT, INT64]
    assert [x.dtype for x in after.cache] == [FLOAT, FLOAT]
    assert list(after.graphs["prime"].outputs) == ["cache_0", "cache_1"]


def test_a_length_that_a_node_needs_stays():
    model = graph(
        "n = Shape<start=1, end=2>(a)  count = Concat<axis=0>(i1, n, i1)  y = Tile(q, count)"
    )
    _, after = around(drop_unread_cache, model)
    assert [x.dtype for x in after.cache] == [INT64]
