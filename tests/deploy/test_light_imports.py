import subprocess
import sys

import numpy as np
import pytest
from deploy_cases import case

HEAVY = {"torch", "transformers", "onnx", "onnx_ir", "onnxscript", "ortkv_passes", "ray", "pyarrow"}
QUERY = """
import numpy, ortkv
session = ortkv.Session("bundle")
session.prime(dict(numpy.load("anchors.npz"))).save("cache")
assert session.query(session.load_cache("cache"), dict(numpy.load("queries.npz")))
"""


def imported_by(code, folder):
    command = [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True)
    return {module.partition(".")[0] for module in done.stdout.splitlines()[-1].split()}


@pytest.mark.parametrize("name", ["flow", "guarded", "causal"])
def test_loading_and_querying_imports_neither_torch_nor_the_compiler(name, tmp_path):
    given = case(name, "onnxruntime")
    given.bundle.save(tmp_path / "bundle")
    np.savez(tmp_path / "anchors.npz", **given.anchors)
    np.savez(tmp_path / "queries.npz", **given.calls[0])
    modules = imported_by(QUERY, tmp_path)
    assert "onnxruntime" in modules
    assert not modules & HEAVY


def test_help_imports_no_numerical_library(tmp_path):
    modules = imported_by("from ortkv._cli import main; main(['--help'])", tmp_path)
    assert "click" in modules
    assert not modules & {*HEAVY, "numpy", "onnxruntime", "rich"}
