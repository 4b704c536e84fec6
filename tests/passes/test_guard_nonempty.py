from one_pass import around
from support.graphs import graph

from ortkv_passes.partition.nonempty import guard_nonempty


def test_a_proof_that_needs_a_row_adds_a_guard():
    model = graph("first = Slice(a, i0, i1, i1)  y = Add(q, first)")
    before, after = around(guard_nonempty, model)
    assert not before.guards
    assert [guard.assumes for guard in after.guards] == ["a[1] is not 0"]
