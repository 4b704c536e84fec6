import pytest
from one_pass import CUDA, SEQUENCE, around, nodes
from support.graphs import Compiled, graph

from ortkv_passes.ops.linear_attention import fuse_linear_attention
from tools.graphs.oracle import random_feeds

KERNEL = "com.microsoft::LinearAttention"
DECAYS = {
    "none": "kept = Identity(s)",
    "by head": "e = Exp(g)  f = Unsqueeze(e, i3)  kept = Mul(s, f)",
    "by key": "column = Unsqueeze(g, i3)  f = Exp(column)  kept = Mul(f, s)",
    "by value": "row = Unsqueeze(g, i2)  f = Exp(row)  kept = Mul(f, s)",
}
BY_PRODUCTS = """kr = Unsqueeze(k, i2)  vr = Unsqueeze(v, i2)  qr = Unsqueeze(q, i2)
    recalled = MatMul(kr, %s)  error = Sub(vr, recalled)  rate = Unsqueeze(beta, i3)
    u = Mul(error, rate)  kc = Transpose<perm=[0,1,3,2]>(kr)  written = MatMul(kc, %s)
    next = Add(kept, written)  read = MatMul(qr, %s)  out = Squeeze(read, i2)"""
BY_SUMS = """kc = Unsqueeze(k, i3)  each = Mul(kept, kc)  recalled = ReduceSum<keepdims=0>(each, m2)
    error = Sub(v, recalled)  u = Mul(beta, error)  ur = Unsqueeze(u, i2)  written = Mul(kc, ur)
    next = Add(written, kept)  qc = Unsqueeze(q, i3)  read = Mul(next, qc)
    out = ReduceSum<keepdims=0>(read, i2)"""
DELTA, PLAIN = BY_PRODUCTS % ("kept", "u", "next"), BY_PRODUCTS % ("kept", "vr", "next")


def scan(decay, rest, inputs=SEQUENCE):
    """Two heads of four."""
    narrow, turn = decay == "by head", f"{DECAYS[decay]}\n{rest}"
    body = f"""h = Reshape(x, heads)  p = MatMul(x, w0)  t = Tanh(p)  ks = Reshape(t, heads)
        vs = Sin(h)  gates = Sigmoid(h)  betas = Slice(gates, i3, i4, i3)  logs = Neg(gates)
        gs = {"Slice(logs, i0, i1, i3)" if narrow else "Identity(logs)"}
        n = Shape<end=1>(x)  size = Concat<axis=0>(n, state)  zeros = ConstantOfShape(size)
        last, rows = Scan(zeros, h, ks, vs, gs, betas) <num_scan_inputs=5,
            scan_input_axes=[1,1,1,1,1], scan_output_axes=[2], body = turn
            (float[] s, float[] q, float[] k, float[] v, float[] g, float[] beta)
            => (float[] next, float[] out) {{ {turn} }}>
        y = Transpose<perm=[0,2,1,3]>(rows)"""
    return graph(body, inputs, heads=[0, 0, 2, 4], state=[2, 4, 4])


def rules(program):
    return [node.attrs["update_rule"].decode() for node in nodes(program, "query", KERNEL)]


@pytest.mark.parametrize(
    ("decay", "rest", "rule"),
    [
        ("none", PLAIN, "linear"),
        ("by head", PLAIN, "gated"),
        ("none", BY_SUMS, "delta"),
        ("by head", BY_SUMS, "gated_delta"),
        ("by key", DELTA, "gated_delta"),
    ],
)
def test_each_rule_is_fused(decay, rest, rule):
    _, after = around(fuse_linear_attention, scan(decay, rest), grow={"x": 1})
    assert rules(after) == [rule] and not nodes(after, "query", "Scan")


@pytest.mark.parametrize(
    ("decay", "rest"),
    [
        ("by value", DELTA),
        ("by head", BY_PRODUCTS % ("s", "u", "next")),
        ("by head", BY_PRODUCTS % ("kept", "u", "kept")),
        ("by head", DELTA.replace("Sub(vr, recalled)", "Sub(recalled, vr)")),
        ("by head", DELTA.replace("MatMul(kr,", "MatMul(qr,")),
        ("by head", BY_SUMS.replace("(read, i2)", "(read, i3)")),
    ],
)
def test_a_near_miss_stays_a_scan(decay, rest):
    _, after = around(fuse_linear_attention, scan(decay, rest), CUDA, grow={"x": 1})
    assert not rules(after)


def test_a_free_batch_is_not_padded():
    model = scan("by key", DELTA, "float[B,T,8] x")
    compiled = Compiled(model, grow={"x": 1}).check_steps(random_feeds(model, B=3, T=9), [2, 1, 6])
    (kernel,) = (n for n in compiled.graph("query").graph.node if n.op_type == "LinearAttention")
    assert kernel.input[3] == compiled.manifest.cache[0].name
