import numpy as np
import pytest
from one_pass import around, ops
from support.graphs import graph

import ortkv
from ortkv_passes import TARGETS
from ortkv_passes.lower.empty import pad_empty_batches
from tools.graphs.oracle import answers, assert_close, original, random_feeds

ATTEND = """
    kt = Transpose<perm=[0,2,1]>(k)  s = MatMul(x, kt)  p = Softmax<axis=-1>(s)  y = MatMul(p, k)
"""
ALL_BUT_ONE = "k = Slice(a, i1, end, i0)  x = Slice(q, i1, end, i0)"


def attending(body):
    return graph(body + ATTEND, "float[B,A,8] a, float[B,Q,8] q", end=np.int64([2**63 - 1]))


@pytest.mark.parametrize(
    ("body", "added"), [(ALL_BUT_ONE, 2), ("k = Relu(a)  x = Relu(q)", 0)], ids=["cut", "whole"]
)
def test_only_a_batch_that_a_slice_may_empty_is_padded(body, added):
    before, after = around(pad_empty_batches, attending(body))
    assert (ops(after, "query") - ops(before, "query"))["concat"] == added


@pytest.mark.parametrize("target", TARGETS)
def test_attention_over_no_batch_gives_no_rows(target, monkeypatch):
    monkeypatch.setenv("ORTKV_NO_NATIVE", "1")
    model = attending(ALL_BUT_ONE)
    session = ortkv.Session(ortkv.optimize(model, query="q", target=target, check=False))
    for batch in (1, 3):
        feeds = random_feeds(model, B=batch, A=4, Q=3)
        found = session.query(session.prime({"a": feeds["a"]}), {"q": feeds["q"]})
        assert_close(found, answers(original(model), feeds))
