from one_pass import DECODER, SEQUENCE, around, nodes
from support.graphs import graph

from ortkv_passes.ops.attention.cached import CACHED_ATTENTION, CachedOperands, attend_in_place
from ortkv_passes.ops.attention.neutral import ATTENTION


def test_a_growing_cache_is_read_where_it_lies():
    before, after = around(attend_in_place, graph(DECODER, SEQUENCE), grow={"x": 1})
    (neutral,), (cached,) = (
        nodes(before, "query", ATTENTION),
        nodes(after, "query", CACHED_ATTENTION),
    )
    given = CachedOperands.of(cached)
    assert neutral.operand(1).op == "concat"
    assert {given.keys, given.values} <= after.cache.keys()
    assert given.new_keys.on_queries
    assert given.length is not None
