from one_pass import around, ops
from support.graphs import graph

from ortkv_passes.ops.linear import LINEAR, fuse_linear
from tools.graphs.build import random_weights


def test_a_product_takes_in_its_bias_activation_and_residual():
    body = "h = MatMul(q, w)  biased = Add(h, b)  active = Relu(biased)  y = Add(active, q)"
    model = graph(body, "float[1,Q,64] q", **random_weights(w=(64, 64), b=(64,)))
    before, after = around(fuse_linear, model)
    assert set(ops(before, "query")) == {"input", "constant", "MatMul", "Add", "Relu"}
    assert set(ops(after, "query")) == {"input", "constant", LINEAR}
