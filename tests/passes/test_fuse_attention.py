from one_pass import CUDA, DECODER, SEQUENCE, around, nodes, ops
from support.graphs import CROSS, graph

from ortkv_passes.lower.cuda.attention import fuse_attention


def test_a_causal_mask_becomes_a_flag_and_the_written_buffers_are_read():
    _, after = around(fuse_attention, graph(DECODER, SEQUENCE), CUDA, grow={"x": 1})
    for name in ("query", "compressed"):
        (node,) = nodes(after, name, "Attention")
        assert (node.attrs["is_causal"], node.optional(3)) == (1, None)
        assert [x.op for x in node.operands[1:3]] == ["TensorScatter"] * 2


def test_a_fixed_cache_is_read_where_it_lies():
    _, after = around(fuse_attention, graph(CROSS), CUDA)
    (node,) = nodes(after, "query", "com.microsoft::MultiHeadAttention")
    assert set(node.operands[1:]) <= after.cache.keys()


def test_an_opset_whose_attention_has_no_cuda_kernel_is_fused_with_a_copy_and_noted():
    _, after = around(fuse_attention, graph(DECODER, SEQUENCE, opset=25), CUDA, grow={"x": 1})
    assert ops(after, "query")["com.microsoft::MultiHeadAttention"] == 1
    assert "copies the keys" in after.notes[-1]
