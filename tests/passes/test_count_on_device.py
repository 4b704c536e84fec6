from one_pass import CUDA, around, nodes, ops
from support.graphs import graph

from ortkv_passes.lower.cuda.lengths import count_on_device


def test_a_length_that_is_data_comes_from_a_range():
    body = "n = Shape<start=1, end=2>(q)  f = Cast<to=1>(n)  root = Sqrt(f)  y = Mul(q, root)"
    before, after = around(count_on_device, graph(body), CUDA)
    assert (ops(before, "query")["Range"], ops(after, "query")["Range"]) == (0, 1)
    assert nodes(after, "query", "Cast")[0].operand(0).op != "integers"


def test_a_length_that_is_a_shape_stays_on_the_host():
    body = "n = Shape<start=1, end=2>(q)  v, i = TopK<axis=1>(q, n)  y = Neg(v)"
    _, after = around(count_on_device, graph(body), CUDA)
    assert (ops(after, "query")["TopK"], ops(after, "query")["Range"]) == (1, 0)
