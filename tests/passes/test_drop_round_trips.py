from one_pass import CUDA, around, ops
from support.graphs import graph

from ortkv_passes.lower.halves import drop_round_trips

BODY = """
    half = Cast<to=10>(q)  wide = Cast<to=1>(half)  turned = Transpose<perm=[0,2,1]>(wide)
    again = Cast<to=10>(turned)  y = Relu(again)
"""


def test_a_widening_and_its_undoing_cancel_and_the_first_rounding_stays():
    before, after = around(drop_round_trips, graph(BODY, outputs="float16[] y"), CUDA)
    assert (ops(before, "query")["Cast"], ops(after, "query")["Cast"]) == (3, 1)
