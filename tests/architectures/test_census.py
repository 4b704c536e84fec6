"""The census's tool, and the types of model that need more of the exporter than most."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def census(*arguments):
    command = [sys.executable, "-m", "tools.checks.census", *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_a_run_resumes_and_gives_the_reason_for_each_miss(tmp_path):
    results = tmp_path / "results.jsonl"
    earlier = {"kind": "llama", "outcome": "wrong", "reason": "a | b\nc"}
    results.write_text(json.dumps(earlier) + "\n")
    done = census(results, "gpt2", "llama", "--jobs", 2)
    assert done.returncode == 1, done.stderr
    assert "Cached: 1 of 2 (50%)." in done.stdout
    assert "| `llama` | wrong | a \\| b c |" in done.stdout
    assert "Cached types: `gpt2`." in done.stdout
    assert len(results.read_text().splitlines()) == 2
