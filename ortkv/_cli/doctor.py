"""`ortkv doctor`"""

import os
import platform

import click

import ortkv
from ortkv._cli import options, terminal

_WORKS = "works"
_LIBRARIES = ("numpy", "onnx")
_ENGINES = ("onnxruntime", "onnxruntime-gpu")
_EXTRAS = {
    "export": ("torch", "transformers", "onnxscript"),
    "mesh": ("pyvista",),
    "parquet": ("pyarrow",),
    "plot": ("matplotlib",),
    "ray": ("ray",),
}


@click.command("doctor")
@options.as_json
def command(as_json: bool) -> None:
    """Show what is installed, and which devices and kernels work."""
    from ortkv import _native

    engines = {name: version for name in _ENGINES if (version := _version(name))}
    facts = {
        "ortkv": ortkv.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "CPU cores": str(os.cpu_count()),
        **engines,
        **{name: _version(name) or "missing" for name in _LIBRARIES},
        "CPU": _try_provider("CPUExecutionProvider"),
        "CUDA": _try_provider("CUDAExecutionProvider"),
        **_native.describe(),
        **{f"extra: {extra}": _describe_extra(extra) for extra in _EXTRAS},
    }
    if as_json:
        terminal.say_json(facts)
    else:
        terminal.say_table(["item", "state"], facts.items())
    if len(engines) > 1:
        terminal.warn(
            "onnxruntime and onnxruntime-gpu overwrite each other's files. "
            "Uninstall both, and then install one."
        )
    if facts["CPU"] != _WORKS:
        raise ortkv.CheckError("ONNX Runtime cannot run on the CPU. Install it again.")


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


def _try_provider(provider: str) -> str:
    """Run a graph: a build can list a provider that it cannot use, and fall back to the CPU."""
    try:
        import numpy as np
        import onnxruntime

        from ortkv._builder import FLOAT, Builder

        if provider not in onnxruntime.get_available_providers():
            return "not in this build of ONNX Runtime; it needs onnxruntime-gpu"
        onnxruntime.set_default_logger_severity(4)
        op = Builder()
        x = op.input("x", FLOAT, 1)
        model = op.model({"y": (x * x, (FLOAT, 1))}).SerializeToString()
        session = onnxruntime.InferenceSession(model, providers=[provider], enable_fallback=False)
        if provider not in session.get_providers():
            return "not usable: no GPU, or its driver or libraries are missing"
        (square,) = session.run(None, {"x": np.array([3], np.float32)})
        return _WORKS if square[0] == 9 else "gives wrong results"
    except Exception as error:
        return f"not usable: {' '.join(str(error).split())[-160:]}"
