"""Which ONNX Runtime ortkv asks for, and what `doctor` says of a damaged environment."""

import ctypes
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pytest
from packaging.requirements import Requirement

from ortkv import _install
from tools.checks import dry_cuda

ROOT = Path(__file__).parents[2]
needs_gpu_build = pytest.mark.skipif(not dry_cuda.library.provider(), reason="no onnxruntime-gpu")


def dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return map(Requirement, project["dependencies"])


def test_the_manual_lists_what_to_install_beside_ones_own_build():
    names = [each.name for each in dependencies() if not each.name.startswith("onnxruntime")]
    assert f"pip install {' '.join(names)}\n" in (ROOT / "docs/gpu.md").read_text()


@pytest.mark.parametrize(
    ("system", "machine", "build"),
    [
        ("linux", "x86_64", "onnxruntime-gpu"),
        ("linux", "aarch64", "onnxruntime-gpu"),
        ("win32", "AMD64", "onnxruntime-gpu"),
        ("win32", "ARM64", "onnxruntime"),
        ("darwin", "arm64", "onnxruntime"),
        ("darwin", "x86_64", "onnxruntime"),
        ("linux", "ppc64le", "onnxruntime"),
    ],
)
def test_each_platform_gets_one_build(system, machine, build):
    builds = [each for each in dependencies() if each.name.startswith("onnxruntime")]
    platform = {"sys_platform": system, "platform_machine": machine}
    assert [each.name for each in builds if each.marker.evaluate(platform)] == [build]


def plant(site, *packages):
    """Records as pip leaves them, around an ONNX Runtime that cannot be imported."""
    (site / "onnxruntime").mkdir()
    (site / "onnxruntime/__init__.py").write_text("raise ImportError('files of two builds')")
    for package in packages:
        folder = "onnxruntime_genai" if "genai" in package else "onnxruntime"
        (record := site / f"{package}-1.31.0.dist-info/RECORD").parent.mkdir()
        record.write_text(f"{folder}/__init__.py,sha256=,1\n")


@pytest.mark.parametrize(
    ("packages", "command"),
    [
        (["onnxruntime_gpu", "onnxruntime_genai"], None),
        (
            ["onnxruntime", "onnxruntime_gpu"],
            "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu",
        ),
        (
            ["onnxruntime_gpu", "onnxruntime_qnn"],
            "pip uninstall -y onnxruntime-gpu onnxruntime-qnn && pip install onnxruntime-qnn",
        ),
    ],
)
def test_two_builds_clash_and_the_users_own_is_kept(tmp_path, monkeypatch, packages, command):
    plant(tmp_path, *packages)
    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.syspath_prepend(tmp_path)
    clash = _install.clash()
    assert (clash and clash.partition("Run: ")[2]) == command


def test_doctor_mends_builds_that_broke_each_other(tmp_path):
    plant(tmp_path, "onnxruntime", "onnxruntime_gpu")
    command = [sys.executable, "-m", "ortkv", "doctor", "--json"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    facts = json.loads(done.stdout)
    assert done.returncode == 1 and "files of two builds" in facts["CPU"]
    for text in (facts["clash"], done.stderr):
        assert "pip uninstall -y onnxruntime onnxruntime-gpu && pip install" in text


def test_a_build_without_cuda_gets_the_command_that_replaces_it(cli, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr(_install, "builds", lambda: {"onnxruntime": "1.31.0"})
    monkeypatch.setattr(sys, "platform", "linux")
    state = json.loads(cli("doctor", "--json").out)["CUDA"]
    assert "pip uninstall -y onnxruntime && pip install onnxruntime-gpu" in state


def machine(absent="nothing", driver=13020, start=0, cudnn_for=13000):
    """A `ctypes.CDLL` that finds NVIDIA's libraries, but for the one named `absent`."""

    def setting(value):
        return lambda slot, *_: setattr(slot._obj, "value", value)

    def load(file):
        if absent in file:
            raise OSError(file)
        return SimpleNamespace(
            cuDriverGetVersion=setting(driver),
            cuInit=lambda _: start,
            cuDeviceGetCount=setting(0),
            cudnnGetCudartVersion=lambda: cudnn_for,
            cudnnGetVersion=lambda: 91500,
        )

    return load


@needs_gpu_build
@pytest.mark.parametrize(
    ("fault", "piece", "remedy"),
    [
        ({"absent": "cudnn"}, "cuDNN", 'pip install ".[gpu]"'),
        ({"absent": "cublas"}, "cuBLAS", 'pip install ".[gpu]"'),
        ({"absent": "curand"}, "cuRAND", 'pip install ".[gpu]"'),
        ({"absent": "cudart"}, "CUDA runtime", 'pip install ".[gpu]"'),
        ({"cudnn_for": 12080}, "cuDNN", "pip uninstall -y nvidia-cudnn-cu12"),
        ({"absent": "libcuda."}, "NVIDIA driver", "nvidia-smi"),
        ({"driver": 12080}, "NVIDIA driver", "too old, for CUDA 12.8"),
        ({"start": 100}, "NVIDIA driver", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_each_lacking_piece_is_named_alone_with_its_remedy(monkeypatch, fault, piece, remedy):
    _install.load_nvidia_libraries()
    monkeypatch.setattr(ctypes, "CDLL", machine(**fault))
    (line,) = _install.why_no_cuda().splitlines()
    assert line.startswith(f"{piece}: ") and remedy in line


@pytest.mark.dry_cuda
def test_nothing_is_lacking_where_the_provider_starts():
    pieces = dry_cuda.run(_install.nvidia_pieces).result
    assert all(piece.usable for piece in pieces.values()), pieces
    assert "Dry run (sm_80)" in pieces["NVIDIA driver"].state


@pytest.mark.parametrize(
    ("packages", "whole", "up_to_date", "fits"),
    [
        ([], False, False, True),
        (["onnxruntime_gpu"], True, False, True),
        (["onnxruntime"], True, True, True),  # As on macOS.
        (["onnxruntime"], True, False, False),
        (["onnxruntime", "onnxruntime_gpu"], True, True, False),
        (["onnxruntime_gpu"], False, True, False),
    ],
)
def test_the_scripts_tell_a_venv_that_needs_mending(tmp_path, packages, whole, up_to_date, fits):
    (site := tmp_path / "lib/python3.11/site-packages").mkdir(parents=True)
    plant(site, *packages)
    if not whole:
        (site / "onnxruntime/__init__.py").unlink()
    script = ". tools/environment.sh; venv=$0 record=$1; onnxruntime_fits"
    record = __file__ if up_to_date else "absent"
    done = subprocess.run(["bash", "-c", script, tmp_path, record], cwd=ROOT)
    assert done.returncode == (not fits)
