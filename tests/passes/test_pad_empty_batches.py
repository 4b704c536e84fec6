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


@pytest.mark.parametrize("opset", [20, 24])
@pytest.mark.parametrize("target", TARGETS)
def test_attention_among_no_anchors_gives_no_rows(target, opset):
    body = """
        x = Slice(a, i1, end, i1)  k = Tanh(x)  kt = Transpose<perm=[0,2,1]>(k)
        s = MatMul(x, kt)  bias = MatMul(k, kt)  z = Add(s, bias)  p = Softmax<axis=-1>(z)
        h = MatMul(p, k)  m = ReduceSum(h, i1)  y = Add(q, m)
    """
    model = graph(body, "float[B,A,8] a, float[B,Q,8] q", end=np.int64([2**63 - 1]), opset=opset)
    session = ortkv.Session(ortkv.optimize(model, query="q", target=target, check=False))
    for anchors in (1, 2, 5):
        feeds = random_feeds(model, B=2, A=anchors, Q=3)
        found = session.query(session.prime({"a": feeds["a"]}), {"q": feeds["q"]})
        assert_close(found, answers(original(model), feeds))


@pytest.mark.parametrize("opset", [20, 24])
@pytest.mark.parametrize("mask", ["Where(seen, s, never)", "Add(s, bias)"])
@pytest.mark.parametrize("target", TARGETS)
def test_a_first_step_that_attends_among_old_rows_has_none(target, mask, opset):
    """Keys of a batch that a slice has capped cannot be kept, so each step makes them again."""
    layer = """
        k{0} = Tanh(x{0})  kt{0} = Transpose<perm=[0,2,1]>(k{0})  z{0} = MatMul(x{0}, kt{0})
        u{0} = {2}  p{0} = Softmax<axis=-1>(u{0})  {1} = MatMul(p{0}, k{0})
    """
    body = """
        x0 = Slice(x, i0, cap, i0)  shape = Shape(x)  n = Gather(shape, place)
        columns = Range(first, n, place)  rows = Unsqueeze(columns, i1)
        seen = LessOrEqual(columns, rows)  bias = Where(seen, nothing, never)
    """
    for index, result in enumerate(("x1", "y")):
        body += layer.format(index, result, mask.replace("s,", f"z{index},"))
    numbers = {"first": np.int64(0), "place": np.int64(1), "nothing": 0.0, "never": -1e9}
    model = graph(body, "float[B,T,8] x", cap=np.int64([100]), opset=opset, **numbers)
    bundle = ortkv.optimize(model, grow={"x": 1}, target=target, check=False)
    assert any("again for the rows so far" in note for note in bundle.manifest.report["notes"])
    session, x = ortkv.Session(bundle), random_feeds(model, B=2, T=6)["x"]
    cache, whole = session.prime({}), answers(original(model), {"x": x})["y"]
    for rows in (slice(0, 3), slice(3, 4), slice(4, 6)):
        assert_close(session.step(cache, {"x": x[:, rows]}), {"y": whole[:, rows]})
