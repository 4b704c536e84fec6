from one_pass import around, ops
from support.graphs import graph

from ortkv_passes.ops.norm import expose_norms


def test_a_product_with_an_inverse_root_becomes_a_division():
    body = "e = Mul(q, q)  v = ReduceMean(e, m1)  r = Sqrt(v)  i = Reciprocal(r)  y = Mul(q, i)"
    before, after = (ops(program, "query") for program in around(expose_norms, graph(body)))
    assert (before - after, after - before) == ({"Reciprocal": 1, "Mul": 1}, {"Div": 1})
