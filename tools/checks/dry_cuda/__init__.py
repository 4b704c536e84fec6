"""Runs ONNX Runtime's real CUDA provider with no GPU, and records what it asks of one.

    def work(path):  # At the top of a module, so that the child process can import it.
        session = ortkv.Session(path, providers="cuda")
        cache = session.prime(anchors)
        with dry_cuda.phase("query"):
            session.query(cache, queries)

    trace = dry_cuda.run(work, "bundle")
    assert not trace["query"].memcpy_nodes and not trace["query"].oversized

Kernels compute nothing, so only values that were merely copied mean anything. The host crashes if
it reads a device's memory, as it would with a GPU. ortkv's own CUDA kernel has NVIDIA's runtime
linked in and cannot run here, so the native kernels are off.
"""

import functools
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any
from unittest import mock

from tools.checks.dry_cuda import child, library
from tools.checks.dry_cuda.child import phase
from tools.checks.dry_cuda.library import unavailable
from tools.checks.dry_cuda.trace import Event, Node, Phase, Trace

__all__ = ["Event", "Node", "Phase", "Trace", "environment", "phase", "run", "unavailable"]


def run(function: Callable[..., Any], *args: Any, true_bytes: int = 1, **kwargs: Any) -> Trace:
    """Call `function` in a process that has the stand-in for CUDA. Its exceptions are raised here.

    A download of at most `true_bytes` reads as ones, so that a guard computed on the device holds.
    Calls share one process, because it takes seconds to start.
    """
    work = functools.partial(function, *args, **kwargs)
    try:
        return _worker().submit(child.call, work, true_bytes).result()
    except BrokenExecutor:
        _worker.cache_clear()
        raise RuntimeError("The dry run crashed. Did the host read a device's memory?") from None


def environment() -> dict[str, str]:
    """The variables that give any new process the stand-in."""
    folders = filter(None, [str(library.build()), os.environ.get("LD_LIBRARY_PATH")])
    return {"LD_LIBRARY_PATH": os.pathsep.join(folders), "ORTKV_NO_NATIVE": "1"}


@functools.cache
def _worker() -> ProcessPoolExecutor:
    worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, environment()):
        worker.submit(int)  # The first task starts the process.
    return worker
