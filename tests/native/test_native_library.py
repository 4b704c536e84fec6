"""Finding, describing and registering the libraries."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from support.native import cpu_library, open_session

from ortkv import _native
from ortkv._errors import Error
from tools.graphs.build import node_model

X = np.ones((1, 1, 1, 2), np.float32)
FEEDS = {"X": X, "Cos": 2 * X, "Sin": 0 * X}


def ran_the_kernel(options):
    """The function here only copies X, while the kernel doubles it."""
    body = [helper.make_node("Identity", ["X"], ["Y"])]
    imports = [helper.make_opsetid("", 18)]
    function = helper.make_function("ortkv", "Rotary", list(FEEDS), ["Y"], body, imports)
    model = node_model("Rotary", FEEDS, {"Y": X.dtype}, [function]).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return bool(session.run(None, FEEDS)[0].max() == 2)


def test_a_cpu_session_gets_the_kernels():
    cpu_library()
    options = onnxruntime.SessionOptions()
    assert _native.register(options, cuda=False)
    assert ran_the_kernel(options)


def test_a_cuda_session_never_gets_the_cpu_kernels():
    cpu_library()
    options = onnxruntime.SessionOptions()
    _native.register(options, cuda=True)
    assert not ran_the_kernel(options)


def test_the_cuda_library_loads_without_a_gpu_and_leaves_other_operators_alone():
    library = _native.library_path(cuda=True)
    if library is None:
        pytest.skip("the CUDA library is not built")
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(library))
    assert not ran_the_kernel(options)


def test_turning_the_kernels_off(monkeypatch):
    monkeypatch.setenv("ORTKV_NO_NATIVE", "1")
    options = onnxruntime.SessionOptions()
    assert not _native.register(options, cuda=False)
    assert not ran_the_kernel(options)
    assert all("ORTKV_NO_NATIVE" in line for line in _native.describe().values())


def test_a_missing_or_damaged_library(monkeypatch, tmp_path):
    name = cpu_library().name
    monkeypatch.setenv("ORTKV_NATIVE_DIR", str(tmp_path))
    assert "not built" in _native.describe()["CPU kernels"]
    (tmp_path / name).write_bytes(b"not a library")
    assert "cannot be loaded" in _native.describe()["CPU kernels"]
    with pytest.raises(Error, match="Install ortkv again"):
        _native.register(onnxruntime.SessionOptions(), cuda=False)


def test_an_unknown_instruction_set_is_an_error():
    with pytest.raises(Exception, match="ORTKV_ISA is avx9"):
        open_session(node_model("Rotary", FEEDS, {"Y": X.dtype}), cpu_library(), isa="avx9")
