"""`ortkv doctor`"""

import os
import platform
import sys
from collections.abc import Sequence

import click

import ortkv
from ortkv import _install
from ortkv._cli import options, terminal

_WORKS = "works"
_LIBRARIES = ("numpy", "onnx")
_EXTRAS = {
    "export": ("torch", "transformers", "onnxscript"),
    "mesh": ("pyvista",),
    "parquet": ("pyarrow",),
    "plot": ("matplotlib",),
    "ray": ("ray",),
    "webgpu": ("onnxruntime-ep-webgpu",),
}


@click.command("doctor")
@options.as_json
def command(as_json: bool) -> None:
    """Show what is installed, and which devices and kernels work."""
    from ortkv import _native

    cpu = _try_provider("CPUExecutionProvider")
    nvidia = _install.nvidia_pieces() if cpu == _WORKS and sys.platform != "darwin" else {}
    lacking = [name for name, piece in nvidia.items() if not piece.usable]
    facts = {
        "ortkv": ortkv.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "CPU cores": str(os.cpu_count()),
        **_install.builds(),
        **({"clash": clash} if (clash := _install.clash()) else {}),
        **{name: _version(name) or "missing" for name in _LIBRARIES},
        "CPU": cpu,
        "CUDA": _try_provider("CUDAExecutionProvider", lacking),
        **{name: piece.state for name, piece in nvidia.items()},
        **_native.describe(),
        **{f"extra: {extra}": _describe_extra(extra) for extra in _EXTRAS},
    }
    if as_json:
        terminal.say_json(facts)
    else:
        terminal.say_table(["item", "state"], facts.items())
    if cpu != _WORKS:
        command = _install.reinstall_command()
        raise ortkv.CheckError(f"ONNX Runtime cannot run on the CPU. Run: {command}")


def _version(package: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _describe_extra(extra: str) -> str:
    versions = {package: _version(package) for package in _EXTRAS[extra]}
    if all(versions.values()):
        return ", ".join(f"{package} {version}" for package, version in versions.items())
    return f'not installed; in a clone, run: pip install ".[{extra}]"'


def _try_provider(provider: str, lacking: Sequence[str] = ()) -> str:
    """Run a graph: a build can list a provider that it cannot use, and fall back to the CPU."""
    try:
        import numpy as np
        import onnxruntime

        from ortkv._builder import FLOAT, Builder

        if provider not in onnxruntime.get_available_providers():
            return f"not in this build of ONNX Runtime. {_install.why_no_cuda()}"
        if lacking:
            return f"not usable without: {', '.join(lacking)}"
        onnxruntime.set_default_logger_severity(4)
        op = Builder()
        x = op.input("x", FLOAT, 1)
        model = op.model({"y": (x * x, (FLOAT, 1))}).SerializeToString()
        session = onnxruntime.InferenceSession(model, providers=[provider], enable_fallback=False)
        if provider not in session.get_providers():
            return "not usable: the provider did not start"
        (square,) = session.run(None, {"x": np.array([3], np.float32)})
        return _WORKS if square[0] == 9 else "gives wrong results"
    except Exception as error:
        return f"not usable: {' '.join(str(error).split())[-160:]}"
