"""Memory over many calls, with the workloads of tools/bench/runtime.py."""

import pytest

from tools.bench.runtime import resident_megabytes, workloads


@pytest.mark.parametrize(
    "calls",
    [pytest.param(10_000, marks=pytest.mark.slow), pytest.param(100_000, marks=pytest.mark.long)],
)
@pytest.mark.parametrize("index", range(3))
def test_memory_is_flat(index, calls):
    work = list(workloads().values())[index]
    early, late = resident_megabytes(work, calls)
    assert late - early < 2, "over 100,000 calls, a leak of 24 bytes a call would show"
