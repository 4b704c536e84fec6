import numpy as np
import pytest
from one_pass import DECODER, SEQUENCE, around, nodes
from support.graphs import graph

import ortkv
from ortkv_passes.ir import dims
from ortkv_passes.ir.topology import Topology
from ortkv_passes.lower.windows import KEPT, slide_windows
from ortkv_passes.rules.cost import Costs
from tools.graphs.oracle import assert_close, original, random_feeds

POSITIONS = """
    shape = Shape(x)  n = Gather(shape, s1)  c = Range(s0, n, s1)  r = Unsqueeze(c, i1)
    causal = LessOrEqual(c, r)  distance = Sub(r, c)  near = Less(distance, s4)
    band = And(causal, near)  zero = Constant<value=float {0}>()
    low = Constant<value=float {-inf}>()
"""
# Each makes `shown`, and has that window.
MASKS = {
    "sliding": ("shown = Identity(band)", 3),
    "chunked": ("a = Div(r, s5)  b = Div(c, s5)  same = Equal(a, b)  shown = And(causal, same)", 4),
    "stored": ("ends = Concat<axis=0>(rows, rows)  shown = Slice(table, starts, ends)", 3),
    "causal": ("shown = Identity(causal)", None),
    "with a sink": ("first = Equal(c, s0)  shown = Or(band, first)", None),
    "half of the rows": (
        "half = Div(r, s2)  late = LessOrEqual(half, c)  shown = And(causal, late)",
        None,
    ),
}
STORED = {"table": np.tri(40, dtype=bool) & ~np.tri(40, k=-4, dtype=bool), "starts": [0, 0]}
# Each makes `h`, which full attention then reads.
BEFORE = {
    "convolution": """t = Transpose<perm=[0,2,1]>(x)  u = Conv<pads=[4,0], dilations=[2]>(t, kernel)
        h = Transpose<perm=[0,2,1]>(u)""",
    "shift": "t = Pad(x, front)  u = Slice(t, i0, m1, i1)  h = Add(x, u)",
}


def layer(source, mask, out, scores="Identity"):
    return f"""
        q{out} = MatMul({source}, w0)  k{out} = MatMul({source}, w1)  v{out} = MatMul({source}, w2)
        t{out} = Transpose<perm=[0,2,1]>(k{out})  s{out} = MatMul(q{out}, t{out})
        z{out} = {scores}(s{out})  bias{out} = Where({mask}, zero, low)
        m{out} = Add(z{out}, bias{out})  p{out} = Softmax<axis=-1>(m{out})
        {out} = MatMul(p{out}, v{out})
    """


def windows(model, target="onnxruntime"):
    """Each growing tensor's, once steps that hold no more than that have matched the original."""
    bundle = ortkv.optimize(model, grow={"x": 1}, target=target, check=False)
    session, x = ortkv.Session(bundle, threads=1), random_feeds(model, T=24)["x"]
    cache, found = session.prime(), []
    for piece in np.split(x, [1, 2, 9, 10, 11, 12, 13, 14, 21], 1):
        found.append(session.step(cache, {"x": piece})["y"])
        cache.state = cache.state.trimmed()
    assert_close(np.concatenate(found, 1), original(model).run(None, {"x": x})[0])
    return [entry.grows.window for entry in bundle.manifest.cache if entry.grows]


def test_a_runner_that_keeps_every_row_needs_no_control():
    model = graph(POSITIONS + layer("x", "band", "y"), SEQUENCE)
    before, after = around(slide_windows, model, grow={"x": 1})
    assert [slot.window for slot in after.cache.values()] == [3, 3]
    assert after.graphs["compressed"] is before.graphs["compressed"]
    assert "kept" in after.graphs["query"].defaults


def test_a_graph_with_no_window_is_left_alone():
    before, after = around(slide_windows, graph(DECODER, SEQUENCE), grow={"x": 1})
    assert after is before


@pytest.mark.parametrize("name", MASKS)
def test_the_window_is_what_the_mask_can_reach(name):
    text, rows = MASKS[name]
    body = f"{POSITIONS} rows = Unsqueeze(n, i0)  {text} {layer('x', 'shown', 'y')}"
    assert windows(graph(body, SEQUENCE, **STORED)) == [rows, rows]


@pytest.mark.parametrize("target", ["onnxruntime", "portable", "cuda"])
@pytest.mark.parametrize("scores", ["Identity", "Tanh"])
def test_only_the_sliding_layer_has_a_window(scores, target):
    body = POSITIONS + layer("x", "band", "h", scores) + layer("h", "causal", "y")
    assert sorted(windows(graph(body, SEQUENCE), target), key=str) == [3, 3, None, None]


def test_keys_that_a_full_layer_shares_keep_all_their_rows():
    body = POSITIONS + layer("x", "band", "a") + layer("x", "causal", "b") + "y = Add(a, b)"
    assert windows(graph(body, SEQUENCE)) == [None, None]


@pytest.mark.parametrize(("name", "rows"), [("convolution", 4), ("shift", 1)])
def test_rows_that_mix_with_their_neighbours_keep_only_those(name, rows):
    kernel = np.random.default_rng(0).normal(0, 0.2, (8, 8, 3)).astype("f4")
    body = POSITIONS + BEFORE[name] + layer("h", "causal", "y")
    model = graph(body, SEQUENCE, kernel=kernel, front=[0, 1, 0, 0, 0, 0])
    assert sorted(windows(model), key=str) == [rows, None, None]


def test_a_convolution_joins_only_the_old_rows_that_it_reads():
    kernel = np.random.default_rng(0).normal(size=(8, 8, 3)).astype("f4")
    body = f"{POSITIONS} {BEFORE['convolution']} {layer('h', 'causal', 'y')}"
    _, after = around(slide_windows, graph(body, SEQUENCE, kernel=kernel), grow={"x": 1})
    (convolution,) = nodes(after, "query", "Conv")
    joined = Topology([convolution.operand(0)]).nodes
    lengths = [node.outputs[0].shape[2] for node in joined if node.op == "concat"]
    costs = Costs({KEPT: 500, dims.leaves(after.rows.old)[0]: 900}, default=1)
    assert 5 <= max(map(costs.value, lengths)) <= 9
