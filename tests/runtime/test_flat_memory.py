"""Memory over 100,000 calls, with the workloads of tools/bench_runtime.py."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("index", range(3))
def test_memory_is_flat(index):
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "bench_runtime.py"))
    work = list(tool["workloads"]().values())[index]
    early, late = tool["resident_megabytes"](work, 100_000)
    assert late - early < 2, "a leak of 24 bytes a call would show"
