"""Finds the native libraries, and opens sessions that use them."""

import os
from unittest import mock

import pytest

from ortkv import _native
from tools.graphs.oracle import cpu_session, quiet_options

INSTRUCTION_SETS = ["generic", "avx2", "avx512"]
INTEGER_SETS = ["generic", "avx2", "vnni"]


def open_session(model, library=None, *, isa="", threads=1):
    options = quiet_options([library] if library else [], threads)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Each tensor gets a block of its own, so that a sanitizer sees an overrun.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    with mock.patch.dict(os.environ, ORTKV_ISA=isa):
        return cpu_session(model, options)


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
        pytest.skip("the CUDA sources are not built for the host; .ci/run does that")
    return library
