"""The gate of tools/bench/protocol, and a short run of the tool."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tools.bench.protocol.report import gate

CLONE = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("gains", "control", "seconds", "verdict"),
    [
        ([1.0, 1.2, 0.8], 0.005, 1, "pass"),
        ([1.0, 3.0, -1.0], 0.005, 1, "no gain"),
        ([0.0, 0.0, 0.0], 0.0, 1, "no gain"),
        ([-1.0, -1.2, -0.8], 0.005, 1, "worse"),
        ([1.0, 1.2, 0.8], 0.02, 1, "control"),
        ([1.0, 1.2, 0.8], 0.005, 3, "slow"),
    ],
)
def test_the_gate(gains, control, seconds, verdict):
    assert gate(np.array(gains), control, seconds, saved=2) == verdict


@pytest.mark.long
def test_the_protocol_runs_on_fields_and_resumes(tmp_path):
    command = [sys.executable, "-m", "tools.bench.protocol", tmp_path]
    command += ["--only=fields", "--samples=2"]
    first, second = (
        subprocess.run(command, cwd=CLONE, capture_output=True, text=True, check=True)
        for _ in range(2)
    )
    assert "fields-costs" in first.stderr and "fields-" not in second.stderr
    assert second.stdout == first.stdout
    rows = [line.split("|")[1:] for line in first.stdout.splitlines() if "±" in line]
    errors = {row[0].strip(): float(row[5].split()[0]) for row in rows if row}
    assert errors["farthest merged"] < errors["fewer anchors"] < errors["knorm"]
