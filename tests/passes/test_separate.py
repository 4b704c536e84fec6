from collections import Counter

import numpy as np
import pytest
from one_pass import SEQUENCE, around, nodes
from support.graphs import Compiled, graph, joined

import ortkv
from ortkv_passes.ir.stage import Stage
from ortkv_passes.separate.separate import separate
from tools.graphs.oracle import random_feeds


def stages(program):
    return Counter(node.outputs[0].stage for node in nodes(program, op="MatMul"))


def test_row_wise_operators_run_once_on_each_side():
    before, after = around(separate, joined("m = Relu(h)"))
    assert stages(before) == {Stage.QUERIES: 2}
    assert stages(after) == {Stage.ANCHORS: 2, Stage.QUERIES: 2}
    assert not after.stops


def test_an_operator_that_mixes_rows_stops_it():
    _, after = around(separate, joined("m = Softmax<axis=1>(h)"))
    assert stages(after) == {Stage.ANCHORS: 1, Stage.QUERIES: 2}
    assert [stop.origin.op for stop in after.stops] == ["Softmax"]


def test_the_top_values_of_masked_scores_keep_old_rows_apart():
    """Sparse attention: a row sees its three best keys so far."""
    body = """
        k = MatMul(x, w0)  kt = Transpose<perm=[0,2,1]>(k)  s = MatMul(x, kt)
        n = Shape<start=1, end=2>(x)  length = Squeeze(n)  columns = Range(s0, length, s1)
        rows = Unsqueeze(columns, i1)  seen = LessOrEqual(columns, rows)
        masked = Where(seen, s, low)  shape = Shape<end=2>(s)  three = Concat<axis=0>(shape, i3)
        spare = Expand(low, three)  enough = Concat<axis=2>(masked, spare)
        top, places = TopK(enough, i3)  third = Slice(top, i2, i3, i2)
        good = GreaterOrEqual(masked, third)  chosen = And(seen, good)
        sparse = Where(chosen, s, low)  p = Softmax(sparse)  o = MatMul(p, x)  y = MatMul(o, w1)
    """
    model = graph(body, SEQUENCE, low=np.float32(-np.inf))
    compiled = Compiled(model, grow={"x": 1}).check_steps(random_feeds(model, T=12), [2, 1, 6, 3])
    assert not compiled.report["notes"]


def test_rows_stay_apart_through_copies_of_them_all():
    """A dense mixture of experts gives every expert all the rows, folded into one axis."""
    body = """
        x = Concat<axis=1>(a, q)  rows = Reshape(x, flat)  copies = Tile(rows, thrice)
        each = Reshape(copies, apart)  e = MatMul(each, experts)  total = ReduceSum(e, i0)
        shape = Shape(x)  y = Reshape(total, shape)
    """
    experts = np.random.default_rng(0).normal(size=(3, 8, 8)).astype("f4")
    stored = {"flat": [-1, 8], "thrice": [3, 1], "apart": [3, -1, 8], "experts": experts}
    compiled = Compiled(graph(body, "float[B,A,8] a, float[B,Q,8] q", **stored)).check_lengths()
    assert compiled.manifest.chunking.exact and not compiled.stops
    assert compiled.saved == 0.5


def test_a_sequence_that_is_tiled_is_not_causal():
    body = "twice = Tile(x, counts)  n = Shape<start=1, end=2>(x)  end = Add(n, i1)"
    model = graph(f"{body}  y = Slice(twice, i1, end, i1)", SEQUENCE, counts=[1, 2, 1])
    with pytest.raises(ortkv.Error):
        ortkv.optimize(model, grow={"x": 1}, check=False)


@pytest.mark.parametrize("target", ["onnxruntime", "portable", "cuda"])
def test_frames_of_earlier_rows_keep_a_decoder_a_decoder(target):
    """A convolution whose taps each row chooses reads its frames by `unfold`."""
    body = """
        n = Shape<start=1, end=2>(x)  length = Squeeze(n)  columns = Range(s0, length, s1)
        rows = Unsqueeze(columns, i1)  places = Add(rows, taps)  seen = LessOrEqual(columns, rows)
        h = MatMul(x, w0)  padded = Pad(h, front)  frames = Gather<axis=1>(padded, places)
        chosen = Unsqueeze(x, i2)  products = Mul(frames, chosen)
        k = ReduceSum<keepdims=0>(products, i2)  t = Transpose<perm=[0,2,1]>(k)  s = MatMul(x, t)
        masked = Where(seen, s, low)  p = Softmax(masked)  y = MatMul(p, k)
    """
    stored = {"taps": [[3, 0, 2]], "front": [0, 3, 0, 0, 0, 0], "low": np.float32(-np.inf)}
    model = graph(body, SEQUENCE, **stored)
    compiled = Compiled(model, grow={"x": 1}, target=target)
    compiled.check_steps(random_feeds(model, T=312), [2, 1, 6, 300, 3])
    assert compiled.report["notes"] == ["Of 1 growing tensors, a cache keeps 3 rows at most."]
    assert not compiled.manifest.stream
