from one_pass import CUDA, DECODER, SEQUENCE, around
from support.graphs import graph

from ortkv_passes.ir.graph import INT64
from ortkv_passes.lower.cuda.lengths import lengths_as_shapes


def integer_inputs(program):
    return [
        x
        for entry in program.graphs.values()
        for x in entry.inputs.values()
        if x.dtype == INT64 and x.rank < 2
    ]


def test_controls_are_passed_as_shapes():
    before, after = around(lengths_as_shapes, graph(DECODER, SEQUENCE), CUDA, grow={"x": 1})
    assert after.shape_controls.keys() == before.controls.keys() == {"length", "tail", "held"}
    assert integer_inputs(before)
    assert not integer_inputs(after)


def test_the_anchors_length_is_cached_as_a_shape():
    body = "n = Shape<start=1, end=2>(a)  counts = Concat<axis=0>(i1, i1, n)  y = Tile(q, counts)"
    before, after = around(lengths_as_shapes, graph(body), CUDA)
    assert integer_inputs(before)
    assert not integer_inputs(after)
