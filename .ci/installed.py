"""Checks an install with no extras. Run it with that environment's Python, outside the clone.

The two arguments are the kernels to expect on the CPU and on CUDA: `native` or `ONNX`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import ortkv
import ortkv_format
import ortkv_models
import ortkv_passes
from ortkv import _native

for package in (ortkv, ortkv_format, ortkv_models, ortkv_passes):
    folder = Path(package.__file__).parent
    assert folder.is_relative_to(sys.prefix), folder
    assert (folder / "py.typed").is_file(), folder
for line, expected in zip(_native.describe().values(), sys.argv[1:], strict=True):
    assert line.startswith(expected), line
repair = ortkv.twinkv_repair([[1, 0], [1, 0], [0, 1]], [0, 1], window=0, sink=0, recent=0)
assert repair.retained.tolist() == [1, 2]


def run(command: str, status: int = 0) -> str:
    program = Path(sys.executable).with_name("ortkv")
    done = subprocess.run([program, *command.split()], cwd=work, capture_output=True, text=True)
    assert done.returncode == status, f"ortkv {command}\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr


with tempfile.TemporaryDirectory() as work:
    run("demo . --columns 64")
    assert Path(work, "flow.png").stat().st_size
    run("optimize flow.onnx -o bundle --query surface_queries --query volume_queries")
    job = "run bundle flow-inputs.npz"
    run(f"{job} -o outputs.npz")

    Path(work, "mesh.vtu").touch()
    Path(work, "points.parquet").touch()
    needs = {
        "export": "export abupt-tiny -o model.onnx",
        "mesh": f"{job} volume_queries=mesh.vtu -o outputs.npz",
        "parquet": f"{job} volume_queries=points.parquet -o outputs.npz",
        "ray": f"{job} -o outputs.npz --ray",
    }
    for extra, command in needs.items():
        message = run(command, status=2)
        assert f'pip install ".[{extra}]"' in message, message
