from one_pass import CUDA, DECODER, SEQUENCE, around, nodes
from support.graphs import graph

from ortkv_passes.lower.cuda.heads import pad_heads
from ortkv_passes.ops.attention.cached import CACHED_ATTENTION
from tools.graphs.build import random_weights


def test_the_cache_holds_the_padding():
    model = graph(DECODER, SEQUENCE, **random_weights(w0=(8, 12), w1=(8, 12), w2=(8, 5)))
    _, after = around(pad_heads, model, CUDA, grow={"x": 1})
    (node,) = nodes(after, "query", CACHED_ATTENTION)
    assert [x.shape[3] for x in node.operands[:3]] == [16, 16, 8]
    assert set(node.operands[1:3]) == after.cache.keys()
    assert after.graphs["compressed"].outputs[after.attention[0].queries].shape[3] == 16
