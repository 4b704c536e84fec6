import json
import subprocess
import sys

import numpy as np
import pytest
from written_bundles import centred, running_sum, two_domain_feeds, two_domains

REPORT = {
    "flops": {"original": 4e9, "prime": 3e9, "query": 1e9},
    "lengths": {"A": 64},
    "cache_bytes": {"centre": 72_350_000},
    "stops": [{"node": "[bold]\x1b[2J\nname[/x]", "op": "Softmax", "reason": "mixes the rows"}],
    "notes": ["a note"],
}


def imported_by(arguments):
    script = f"import sys, ortkv._cli as c; assert c.main({arguments}) == 0; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_help_imports_nothing_heavy():
    assert not imported_by(["--help"]) & {"numpy", "onnxruntime", "onnx", "rich.console"}


def test_running_imports_no_compiler(cli, tmp_path):
    two_domains(tmp_path)
    np.savez("in.npz", **two_domain_feeds())
    modules = imported_by(["run", "bundle", "in.npz", "-o", "out.npz"])
    assert "onnxruntime" in modules
    assert not modules & {"onnx", "onnx_ir", "torch", "ortkv_passes", "pyvista"}


def test_explain_shows_the_saving_and_keeps_names_as_text(cli, tmp_path):
    centred(tmp_path, guard=True, report=REPORT)
    text = cli("explain", "bundle").out
    for expected in ("75.0%", "72.35 MB", "exact", "d is small", "mixes the rows", "a note"):
        assert expected in text
    assert r"[bold]\x1b[2J\nname[/x]" in text
    data = json.loads(cli("explain", "bundle", "--json").out)
    assert (data["saved_share"], data["stops"]) == (0.75, REPORT["stops"])


def test_verify_has_a_status_for_each_outcome(cli, tmp_path):
    centred(tmp_path)
    centred(tmp_path / "other", "y = Neg(d)")
    two_domains(tmp_path / "unrelated")
    assert json.loads(cli("verify", "bundle", "model.onnx", "--json").out)["passed"]
    assert "Failed" in cli("verify", "bundle", "other/model.onnx", status=1).out
    assert "inputs" in cli("verify", "bundle", "unrelated/model.onnx", status=2).err
    assert "absent.onnx" in cli("verify", "bundle", "absent.onnx", status=2).err
    assert "not an ONNX" in cli("verify", "bundle", "bundle/manifest.json", status=2).err
    assert "no bundle" in cli("verify", "absent", "model.onnx", status=2).err


@pytest.mark.parametrize(("make", "symbol"), [(centred, "Q"), (running_sum, "N")])
def test_bench_times_both_at_the_chosen_length(cli, tmp_path, make, symbol):
    make(tmp_path)
    bench = ["bench", "bundle", "model.onnx", "--seconds", 0]
    assert "Speed-up" in cli(*bench).out
    data = json.loads(cli(*bench, "--length", f"{symbol}=3000", "--json").out)
    assert data["shapes"]["x"][1] >= 3000
    assert data["speedup"] == data["original"] / data["query"]


def test_doctor_tries_each_provider(cli):
    facts = json.loads(cli("doctor", "--json").out)
    assert facts["CPU"] == "works"
    assert {"CUDA", "CPU kernels", "extra: mesh"} <= set(facts)


def test_cuda_that_is_not_usable_is_an_error(cli, tmp_path):
    if json.loads(cli("doctor", "--json").out)["CUDA"] == "works":
        pytest.skip("this machine has a GPU")
    two_domains(tmp_path)
    np.savez("in.npz", **two_domain_feeds())
    assert "CUDA" in cli("run", "bundle", "in.npz", "-o", "o.npz", "--device=cuda", status=2).err
    assert not list(tmp_path.glob("o.npz*"))
