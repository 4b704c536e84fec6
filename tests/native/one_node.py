"""Runs one `ortkv` node in ONNX Runtime."""

import os
from unittest import mock

import onnx
import onnxruntime
import pytest
from onnx import helper

from ortkv import _native

INSTRUCTION_SETS = ["generic", "avx2", "avx512"]


def node_model(op_type, feeds, outputs, functions=(), **attributes):
    """`feeds` gives the inputs' names and types, and `outputs` maps names to NumPy types."""

    def value(name, dtype):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)

    graph = helper.make_graph(
        [helper.make_node(op_type, list(feeds), list(outputs), domain="ortkv", **attributes)],
        op_type,
        [value(name, array.dtype) for name, array in feeds.items()],
        [value(name, dtype) for name, dtype in outputs.items()],
    )
    imports = [helper.make_opsetid("", 18), helper.make_opsetid("ortkv", 1)]
    return helper.make_model(graph, opset_imports=imports, functions=functions, ir_version=10)


def open_session(model: onnx.ModelProto, library=None, *, isa="", threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Each tensor gets a block of its own, so that a sanitizer sees an overrun.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    if library:
        options.register_custom_ops_library(str(library))
    with mock.patch.dict(os.environ, ORTKV_ISA=isa):
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )


def cpu_library(isa=""):
    """Skips the test if the library was not built or this processor lacks `isa`."""
    library = _native.library_path()
    if library is None:
        pytest.skip("the native library is not built")
    with mock.patch.dict(os.environ, ORTKV_ISA=isa):
        if f"native, {isa}" not in _native.describe()["CPU kernels"]:
            pytest.skip(f"this processor has no {isa}")
    return library


def host_cuda_library():
    library = cpu_library().with_stem("libortkv_cuda_on_host")
    if not library.exists():
        pytest.skip("the CUDA sources are not built for the host; .ci/native does that")
    return library
