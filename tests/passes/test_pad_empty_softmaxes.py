"""Its effect on WebGPU is tested in tests/devices."""

import onnx
import onnx.reference
import pytest
from runtime.test_streams import MODELS, finished, signal, stream

from tools.graphs.oracle import assert_close

BODIES = {
    "softmax": "c = Conv<pads=[3,3]>(x, k7)  y = Softmax<axis=1>(c)",
    "attention": MODELS["a window that looks ahead"][0],
}


@pytest.mark.parametrize("name", BODIES)
def test_a_softmax_has_entries_in_a_step_that_gives_no_row(name):
    compiled, x = stream(BODIES[name], target="portable"), signal(9, batch=1)
    query, cache = onnx.load(compiled.bundle.graph_path("query")), compiled.session.prime()
    (scores,) = (node.input[0] for node in query.graph.node if node.op_type == "Softmax")
    feeds = cache.tensors() | {"x": x[:, :, :1]}
    seen, y = onnx.reference.ReferenceEvaluator(query).run([scores, "y"], feeds)
    assert seen.size and not y.size
    assert_close(finished(compiled, cache, x, [1, 1]), compiled.original.run(None, {"x": x})[0])
