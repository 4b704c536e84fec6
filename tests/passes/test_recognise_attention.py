from one_pass import DECODER, SEQUENCE, around, nodes, ops
from support.graphs import CROSS, graph

from ortkv_passes.ops.attention.neutral import ATTENTION
from ortkv_passes.ops.attention.recognise import recognise_attention


def test_two_products_and_a_softmax_become_one_node_with_the_scale():
    body = CROSS.replace("s = MatMul(q, kt)", "r = MatMul(q, kt)  s = Mul(r, half)")
    before, after = around(recognise_attention, graph(body, half=0.5))
    assert (ops(before)["MatMul"], ops(after)["MatMul"], ops(after)["Softmax"]) == (4, 2, 0)
    assert [node.attrs for node in nodes(after, op=ATTENTION)] == [{"scale": 0.5}]


def test_a_mask_becomes_the_bias():
    _, after = around(recognise_attention, graph(DECODER, SEQUENCE), grow={"x": 1})
    assert [len(node.operands) for node in nodes(after, op=ATTENTION)] == [4]
