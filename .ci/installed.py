"""Checks an install with no extras. Run it with that environment's Python, outside the clone.

The first two arguments are the kernels to expect on the CPU and on CUDA: `native` or `ONNX`.
With --commands after them, it also runs the demo and its bundle, and asks for each extra.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import ortkv
import ortkv_format
import ortkv_models
import ortkv_passes
from ortkv import _install, _native

for package in (ortkv, ortkv_format, ortkv_models, ortkv_passes):
    folder = Path(package.__file__).parent
    assert folder.is_relative_to(sys.prefix), folder
    assert (folder / "py.typed").is_file(), folder
assert list(_install.builds()) == ["onnxruntime-gpu"], _install.builds()
for line, expected in zip(_native.describe().values(), sys.argv[1:3], strict=True):
    assert line.startswith(expected), line
repair = ortkv.twinkv_repair([[1, 0], [1, 0], [0, 1]], [0, 1], window=0, sink=0, recent=0)
assert repair.retained.tolist() == [1, 2]


def run(command: str, status: int = 0) -> str:
    program = Path(sys.executable).with_name("ortkv")
    done = subprocess.run([program, *command.split()], cwd=work, capture_output=True, text=True)
    said = done.stdout + done.stderr
    assert done.returncode == status, f"ortkv {command}\n{said}"
    assert "CUDA" not in said and "Warning" not in said, said  # The CPU is the quiet default.
    return said


def commands() -> None:
    run("demo . --columns 64")
    assert Path(work, "flow.png").stat().st_size
    job = "run flow-bundle flow-inputs.npz"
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


if "--commands" in sys.argv:
    with tempfile.TemporaryDirectory() as work:
        commands()
