import numpy as np
import pytest
from one_pass import around, ops
from support.graphs import Compiled, graph

from ortkv_passes.lower.empty import pad_empty_tiles
from tools.graphs.build import random_weights
from tools.graphs.oracle import answers, assert_close, random_feeds

WEIGHTS = random_weights(gates=(1, 24, 8), state=(1, 24, 8), four=(1, 32, 8), kernel=(8, 8, 1))
JOIN = "rest = Slice(a, i1, i99, i1)  x = Concat<axis=1>(rest, q)  t = Transpose<perm=[0,2,1]>(x)"
ROW_WISE = {
    "GRU": f"{JOIN}  all, y = GRU<hidden_size=8>(x, gates, state)",
    "LSTM": f"{JOIN}  all, h, y = LSTM<hidden_size=8>(x, four, four)",
    "Conv": f"{JOIN}  y = Conv(t, kernel)",
    "ConvTranspose": f"{JOIN}  y = ConvTranspose(t, kernel)",
    "MaxPool": f"{JOIN}  y = MaxPool<kernel_shape=[2]>(x)",
    "GlobalAveragePool": f"{JOIN}  y = GlobalAveragePool(x)",
    "Pad": f'{JOIN}  p = Constant<value_ints=[0,0,1,0,0,2]>()  y = Pad<mode="wrap">(x, p)',
}


def test_only_a_tile_that_may_be_empty_is_padded():
    before, after = around(pad_empty_tiles, graph(ROW_WISE["MaxPool"], **WEIGHTS))
    assert (ops(after, "prime") - ops(before, "prime"))["concat"] == 1
    assert ops(after, "query") == ops(before, "query")  # A chunk has a row.


def test_an_operator_that_was_not_tiled_is_left_alone():
    body = "all, h = GRU<hidden_size=8>(a, gates, state)  c = ReduceMax(h, i1)  y = Add(q, c)"
    before, after = around(pad_empty_tiles, graph(body, **WEIGHTS))
    assert ops(after, "prime") == ops(before, "prime")


@pytest.mark.parametrize("op", ROW_WISE)
@pytest.mark.parametrize("then", ["Identity(m)", "CumSum(m, s1)"], ids=["chunks", "whole"])
def test_either_side_may_have_no_rows(op, then):
    body = ROW_WISE[op].replace(" y =", " m =") + f"  y = {then}"
    compiled = Compiled(graph(body, **WEIGHTS))
    assert op in compiled.operators("prime")
    for anchors, queries in [(3, 2), (1, 2), (3, 0)]:
        feeds = random_feeds(compiled.model, A=anchors, Q=queries)
        cache = compiled.session.prime({"a": feeds["a"]})
        found = compiled.session.query(cache, {"q": feeds["q"]})
        assert_close(found, answers(compiled.original, feeds))


def test_a_recurrence_with_no_new_steps_is_stopped_by_its_guard():
    body = "x = Concat<axis=0>(a, q)  y = GRU<hidden_size=8>(x, gates, state)"
    model = graph(body, "float[A,2,8] a, float[Q,2,8] q", **WEIGHTS)
    assert Compiled(model).check_or_guard(random_feeds(model, A=3, Q=0))


def test_strings_are_padded_too():
    body = """rest = Slice(a, i1, i99, i0)  x = Concat<axis=0>(rest, q)
        y = TfIdfVectorizer<min_gram_length=1, max_gram_length=1, max_skip_count=0, mode="TF",
            ngram_counts=[0], ngram_indexes=[0, 1], pool_strings=["u", "v"]>(x)"""
    words = np.array([["u", "v", "u"]], object)
    compiled = Compiled(graph(body, "string[A,3] a, string[Q,3] q"))
    compiled.check({"a": words, "q": words}).check({"a": words.repeat(2, 0), "q": words})
