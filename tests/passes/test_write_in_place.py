from one_pass import CUDA, DECODER, SEQUENCE, around
from support.graphs import graph

from ortkv_passes.lower.cuda.write import write_in_place


def test_each_graph_of_a_step_returns_the_buffers():
    _, after = around(write_in_place, graph(DECODER, SEQUENCE), CUDA, grow={"x": 1})
    for name in ("query", "compressed"):
        for buffer, slot in after.cache.items():
            written = after.graphs[name].outputs[slot.rows_name]
            assert (slot.in_place, written.op, written.source) == (True, "TensorScatter", buffer)
