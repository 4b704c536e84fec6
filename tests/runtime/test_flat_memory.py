"""Memory over 100,000 calls, with the workloads of tools/bench/runtime.py."""

import pytest

from tools.bench.runtime import resident_megabytes, workloads


@pytest.mark.slow
@pytest.mark.parametrize("index", range(3))
def test_memory_is_flat(index):
    work = list(workloads().values())[index]
    early, late = resident_megabytes(work, 100_000)
    assert late - early < 2, "a leak of 24 bytes a call would show"
