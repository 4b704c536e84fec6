"""`ortkv doctor`"""

import os
import platform
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict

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
@click.option(
    "--device",
    type=click.Choice(["cpu", "cuda", "webgpu"]),
    help="Also test ortkv there: exactness, node placement, TwinKV and speed. It takes a minute.",
)
@options.as_json
def command(device: str | None, as_json: bool) -> None:
    """Show what is installed, and which devices and kernels work."""
    facts = _facts()
    report: dict[str, object] = dict(facts)
    if not as_json:
        terminal.say_table(["item", "state"], facts.items())
    try:
        if facts["CPU"] != _WORKS:
            command = _install.reinstall_command()
            raise ortkv.CheckError(f"ONNX Runtime cannot run on the CPU. Run: {command}")
        if device:
            _accept(device, report, terminal.note if as_json else terminal.say)
    finally:
        if as_json:
            terminal.say_json(report)


def _accept(name: str, report: dict[str, object], say: Callable[[str], None]) -> None:
    """Each line is said as its check ends, so that a crash leaves those before it."""
    from ortkv import _acceptance

    start, device = time.monotonic(), _acceptance.Device.named(name)
    checks = _acceptance.checks(device)
    found: list[dict[str, object]] = []
    suite = {"provider": device.provider, "target": device.target, "passed": False, "checks": found}
    report["acceptance"] = suite
    say(f"\nChecks on {device.provider}, with the target {device.target}:")
    for title, outcome in _acceptance.outcomes(checks):
        found.append({"name": title, **asdict(outcome)})
        verdict = "passed" if outcome.passed else "FAILED"
        say(f"  {verdict}  {title:{max(map(len, checks))}}  {outcome.detail}")
    if failed := sum(not check["passed"] for check in found):
        raise ortkv.CheckError(f"{failed} of {len(found)} checks failed on {device.provider}.")
    suite["passed"] = True
    say(f"All {len(found)} checks passed, in {time.monotonic() - start:.0f} s.")


def _facts() -> dict[str, str]:
    from ortkv import _native

    cpu = _try_provider("CPUExecutionProvider")
    nvidia = _install.nvidia_pieces() if cpu == _WORKS and sys.platform != "darwin" else {}
    lacking = [name for name, piece in nvidia.items() if not piece.usable]
    return {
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
