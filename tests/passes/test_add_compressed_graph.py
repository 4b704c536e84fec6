import numpy as np
from one_pass import around
from support.graphs import CROSS, graph, joined

from ortkv_passes.emit.files import write_graphs
from ortkv_passes.lower.compressed import add_compressed_graph
from tools.graphs.oracle import answers, assert_close, original, random_feeds


def test_a_key_with_a_count_of_two_stands_for_two_keys(tmp_path):
    model = graph(CROSS)
    before, after = around(add_compressed_graph, model)
    assert after.graphs.keys() - before.graphs.keys() == {"compressed"}
    write_graphs(after, tmp_path)
    (pair,), feeds = after.attention, random_feeds(model, A=4, Q=3)
    cache = answers(original(tmp_path / "prime.onnx"), {"a": feeds["a"]})
    cache[pair.log_counts] = np.log([[[2, 1, 1, 1]]], dtype="f4")
    found = answers(original(tmp_path / "compressed.onnx"), cache | {"q": feeds["q"]})["y"]
    doubled = feeds | {"a": feeds["a"][:, [0, 0, 1, 2, 3]]}
    assert_close(found, original(model).run(None, doubled)[0])


def test_a_cache_with_no_attention_gets_none():
    _, after = around(add_compressed_graph, joined("m = Relu(h)"))
    assert list(after.graphs) == ["prime", "query"]
