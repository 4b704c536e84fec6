import numpy as np
from one_pass import around
from support.graphs import Compiled, graph

from ortkv_passes.partition.nonempty import guard_nonempty
from tools.graphs.oracle import random_feeds


def test_a_proof_that_needs_a_row_adds_a_guard():
    model = graph("first = Slice(a, i0, i1, i1)  y = Add(q, first)")
    before, after = around(guard_nonempty, model)
    assert not before.guards
    assert [guard.assumes for guard in after.guards] == ["a[1] is not 0"]


def test_no_queries_do_not_reach_a_kernel_that_would_abort():
    body = """x = Concat<axis=1>(a, q, r)  p = Pad(x, front)  s = Slice(p, i0, m1, i1)
        h = Add(s, x)  y = GRU<hidden_size=8>(h, gates, gates)"""
    inputs = "float[2,A,8] a, float[2,Q,8] q, float[2,R,8] r"
    gates = np.full((1, 24, 8), 0.1, "f4")
    compiled = Compiled(
        graph(body, inputs, gates=gates, front=[0, 1, 0, 0, 0, 0]), query=["q", "r"]
    )
    assert compiled.check_or_guard(random_feeds(compiled.model, A=3, Q=2, R=0))
    assert not compiled.check_or_guard(random_feeds(compiled.model, A=3, Q=2, R=1))


def test_no_queries_mean_to_a_reshape_what_they_do_in_the_original():
    body = """h = Add(q, a)  n = Shape<end=2>(q)  shape = Concat<axis=0>(i1, n, m1)
        y = Reshape(h, shape)"""
    compiled = Compiled(graph(body, "float[1,1,8] a, float[1,Q,8] q"))
    compiled.check_or_guard(random_feeds(compiled.model, Q=0))
    assert compiled.session.fallbacks == 1
