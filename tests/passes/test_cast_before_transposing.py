from one_pass import CUDA, around, nodes
from support.graphs import graph

from ortkv_passes.lower.workarounds import cast_before_transposing

BODY = "f = Tanh(q)  t = Transpose<perm=[0,2,1]>(f)  y = MatMul(t, w0)"


def test_a_converted_product_reads_the_transpose_itself():
    model = graph(BODY, "float[1,A,8] a, float[1,8,Q] q")
    pair = around(cast_before_transposing, model, CUDA, "float16", 5e-3)
    assert [nodes(p, "query", "MatMul")[0].operand(0).op for p in pair] == ["Cast", "transpose"]
