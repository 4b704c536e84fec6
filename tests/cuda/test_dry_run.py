"""The dry run sees each fault that the other tests rely on it to see."""

import numpy as np
import onnx.parser
import onnxruntime as ort
import pytest

from tools.checks import dry_cuda

pytestmark = pytest.mark.dry_cuda


def run_once(text, feeds, device=0):
    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(header + text).SerializeToString()
    providers = [("CUDAExecutionProvider", {"device_id": device})]
    session = ort.InferenceSession(model, providers=providers)
    with dry_cuda.phase("run"):
        outputs = session.run(None, feeds)
    with dry_cuda.phase("idle"):
        return outputs


def test_a_node_without_a_cuda_kernel_shows_with_its_copies():
    text = "g (float[N,2,2] x) => (float[N] y) { a = Relu(x) b = Det(a) y = Neg(b) }"
    trace = dry_cuda.run(run_once, text, {"x": np.ones((10, 2, 2), np.float32)}, device=1)
    run = trace["run"]
    assert run.operators("CPU") == {"Det": 1}
    assert [node.op_type for node in run.memcpy_nodes] == ["MemcpyToHost", "MemcpyFromHost"]
    assert run.kernels == {"_UnaryElementWise": 2}
    assert {event.device for event in run.of("launch")} == {1}
    assert run.bytes("copy", "upload") == run.bytes("copy", "download") == 160 + 40
    assert run.of("wait") and run.bytes("allocate") >= 160
    assert trace["idle"] == dry_cuda.Phase()


@pytest.mark.parametrize(("batch", "fits"), [(65535, True), (65536, False)])
def test_a_flash_kernel_shows_with_its_grid(batch, fits):
    text = """g (float16[B,1,8] x) => (float16[B,1,8] y) {
        y = com.microsoft.MultiHeadAttention<num_heads=1>(x, x, x) }"""
    run = dry_cuda.run(run_once, text, {"x": np.ones((batch, 1, 8), np.float16)})["run"]
    assert any("flash" in name for name in run.kernels), run
    assert (not run.oversized) == fits


def there_and_back(array):
    return ort.OrtValue.ortvalue_from_numpy(array, "cuda").numpy()


def test_copies_keep_their_values_and_a_guard_holds():
    assert dry_cuda.run(there_and_back, np.arange(5)).result.tolist() == [0, 1, 2, 3, 4]
    assert dry_cuda.run(there_and_back, np.array([False])).result.all()
    assert not dry_cuda.run(there_and_back, np.array([False]), true_bytes=0).result.any()
