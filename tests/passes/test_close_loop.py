from one_pass import DECODER, SEQUENCE, around, nodes
from support.graphs import graph

import ortkv
from ortkv_format.manifest import RowLayout
from ortkv_passes.ir.stage import Stage
from ortkv_passes.partition.grow import close_loop
from tools.graphs.oracle import assert_close, original, random_feeds


def test_old_keys_and_values_come_from_buffers():
    before, after = around(close_loop, graph(DECODER, SEQUENCE), grow={"x": 1})
    for program, recomputed in ((before, 2), (after, 0)):
        stages = [node.outputs[0].stage for node in nodes(program, op="MatMul")]
        assert stages.count(Stage.OLD_ROWS) == recomputed
    assert [slot.rows.stage for slot in after.cache.values()] == [Stage.QUERIES] * 2
    assert list(after.controls) == ["length", "tail"]


def test_the_last_row_alone_is_returned_also_when_rows_are_folded_under_a_batch():
    model = graph("h = MatMul(x, w0)  y = Reshape(h, flat)", "float[B,T,8] x", flat=[-1, 8])
    feeds, bundle = random_feeds(model, B=2, T=3), ortkv.optimize(model, grow={"x": 1})
    session = ortkv.Session(bundle)
    expected = original(model).run(None, feeds)[0].reshape(2, 3, 8)[:, -1]
    assert_close(session.step(session.prime(), feeds, last=True)["y"], expected)
    assert bundle.manifest.outputs[0].layout == RowLayout(0, "x[0]")
