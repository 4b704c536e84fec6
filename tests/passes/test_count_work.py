from one_pass import around
from support.graphs import joined

from ortkv_passes.partition.work import count_work


def test_each_graph_is_counted_at_typical_lengths():
    before, after = around(count_work, joined("m = Relu(h)"))
    one_side = 2 * 2 * 1024 * 8 * 8
    assert not before.flops
    assert after.flops == {"original": 2 * one_side, "prime": one_side, "query": one_side}
    assert after.bytes_per_row == 2 * 8 * 4  # a node's operand and its result
