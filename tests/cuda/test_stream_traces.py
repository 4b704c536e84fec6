"""What a stream's steps ask of the real CUDA provider. Their values are tested on the CPU.

The stand-in cannot plan cuDNN's convolutions, so of those only the placement is seen.
"""

import sys
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from runtime.test_streams import MODELS, signal, stream
from test_runtime_traces import Pretence, on_cuda

from tools.checks import dry_cuda
from tools.checks.dry_cuda import phase

pytestmark = [pytest.mark.dry_cuda, pytest.mark.slow]


BODIES = {name: body for name, (body, _) in MODELS.items()} | {
    "causal pool": "p = Pad(x, left)  m = AveragePool<kernel_shape=[4]>(p)  y = CumSum(m, s2)",
    "elu": "m = AveragePool<kernel_shape=[3], pads=[1,1]>(x)  y = Elu<alpha=0.5>(m)",
}


def bundle(name):
    return stream(BODIES[name], target="cuda").bundle


def streamed(name):
    session = on_cuda(bundle(name))
    cache, x = session.prime(), signal(8)
    rows = [session.step(cache, {"x": piece})["y"] for piece in (x[:, :, :1], x[:, :, :7], x, x)]
    with phase("step"):
        rows.append(y := session.step(cache, {"x": x})["y"])
    with phase("fork"):
        fork = cache.fork()
    rows.append(session.flush(fork)["y"])
    places = {tensor.device_name() for tensor in cache.state.tensors().values()}
    return x.nbytes, y.nbytes, np.concatenate(rows, 2).shape[2], places


@pytest.mark.parametrize(
    ("name", "rows", "guards"),
    [
        ("causal pool", 32, 0),
        ("averaged", 32, 0),
        ("elu", 32, 0),
        ("linear", 64, 0),
        ("edges", 36, 0),
        ("a window that looks ahead", 32, 1),
        ("chunks", 32, 1),
    ],
)
def test_a_step_moves_only_its_rows_and_waits_once(name, rows, guards):
    trace = dry_cuda.run(streamed, name)
    step, (given, answered, total, places) = trace["step"], trace.result
    assert (total, places) == (rows, {"cuda"})
    assert [copy.bytes for copy in step.of("copy", "upload")] == [given]
    assert [copy.bytes for copy in step.of("copy", "download")] == [answered, *[1] * guards]
    assert [wait.name for wait in step.of("wait")] == ["stream"]
    assert not step.memcpy_nodes and not step.of("allocate") and not trace["fork"].events


def placed(path, folder):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(folder / "placed.onnx")
    session = ort.InferenceSession(path, options, ["CUDAExecutionProvider"])
    nodes = onnx.load(folder / "placed.onnx", load_external_data=False).graph.node
    return session.get_providers()[0], [n.input[0] for n in nodes if "Memcpy" in n.op_type]


@pytest.mark.parametrize(
    "name", ["cut off", "strided", "transposed, cropped", "reflected", "two delays"]
)
def test_convolutions_need_no_memcpy_node(name, tmp_path):
    made = bundle(name)
    found = dry_cuda.run(placed, made.graph_path("query"), tmp_path).result
    assert found == ("CUDAExecutionProvider", [])


def with_tensors(name):
    session, torch = on_cuda(bundle(name)), Pretence("torch")
    cache, x = session.prime(), torch.Tensor(ort.OrtValue.ortvalue_from_numpy(signal(8), "cuda", 0))
    with mock.patch.dict(sys.modules, torch=torch):
        session.step(cache, {"x": x})
        with phase("step"):
            rows = [session.step(cache, {"x": x})["y"]]
        rows.append(session.flush(cache)["y"])
    return [(type(y).__module__, y.__dlpack_device__(), y.shape[2]) for y in rows]


@pytest.mark.parametrize(("name", "rest"), [("causal pool", 0), ("averaged", 1)])
def test_tensors_stay_on_the_gpu_also_from_a_flush(name, rest):
    trace = dry_cuda.run(with_tensors, name)
    assert trace.result == [("torch", (2, 0), 8), ("torch", (2, 0), rest)]
    assert not trace["step"].of("copy", "upload") + trace["step"].of("copy", "download")
