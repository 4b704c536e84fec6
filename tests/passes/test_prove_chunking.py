from one_pass import around
from support.graphs import CROSS, graph

from ortkv_passes.partition.chunking import prove_chunking


def test_independent_rows_get_a_group_and_a_free_length():
    model = graph(CROSS, "float[1,5,8] a, float[1,3,8] q")
    before, after = around(prove_chunking, model)
    assert (before.inputs[1].group, before.inputs[1].queries.shape[1]) == (None, 3)
    assert (after.inputs[1].group, repr(after.inputs[1].chunked_rows)) == (0, "q[1] queries")
    assert [(part.group, part.axis) for part in after.outputs[0].parts] == [(0, 1)]


def test_rows_that_meet_are_named():
    _, after = around(prove_chunking, graph("y = Softmax<axis=1>(q)"), query={"q": 1})
    assert after.unchunkable == "node 'y' (Softmax) mixes query rows"
