"""The checks of `doctor --device cuda`: their values on the CPU, and their calls in a dry run."""

import pytest

from ortkv import _acceptance
from ortkv._acceptance import Device
from tools.checks import dry_cuda

pytestmark = pytest.mark.slow


def outcomes(device, *kinds):
    checks = _acceptance.checks(device or Device.named("cuda"))
    chosen = {name: check for name, check in checks.items() if name.startswith(kinds)}
    return dict(_acceptance.outcomes(chosen))


def test_its_tolerances_hold_for_the_cuda_target_on_the_cpu():
    device = Device("CPUExecutionProvider", "cuda")
    found = outcomes(device, "fixed", "growing", "merged", "evicting")
    assert len(found) == 15 and all(outcome.passed for outcome in found.values()), found


@pytest.mark.dry_cuda
def test_a_device_that_computes_nothing_passes_only_the_placement():
    placed = "nodes of a"
    found = dry_cuda.run(outcomes, None, "fixed", "growing", "replayed", placed).result
    assert len(found) == 17
    for name, outcome in found.items():
        assert outcome.passed == name.startswith(placed), (name, outcome)
        assert outcome.figures, (name, outcome)  # It ran to its end.
