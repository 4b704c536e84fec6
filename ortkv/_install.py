"""What is installed of ONNX Runtime and of NVIDIA's libraries, and how to mend it."""

import contextlib
import ctypes
import functools
import importlib.util
import io
import sys
from pathlib import Path
from typing import NamedTuple

from ortkv._errors import Error

CPU_BUILD, GPU_BUILD = "onnxruntime", "onnxruntime-gpu"
_WINDOWS = sys.platform == "win32"
# Each file on Linux and on Windows, for a major version of CUDA.
_DRIVER = "libcuda.so.1", "nvcuda.dll"
_LIBRARIES = {
    "CUDA runtime": ("libcudart.so.{}", "cudart64_{}.dll"),
    "cuBLAS": ("libcublas.so.{}", "cublas64_{}.dll"),
    "cuRAND": ("libcurand.so.10", None),
    "cuDNN": ("libcudnn.so.9", "cudnn64_9.dll"),
}
_CAPABILITY = 75, 76  # The attributes of a device that hold its major and minor number.


class Piece(NamedTuple):
    """Something that CUDA needs. Where it is not usable, `state` ends with how to mend it."""

    usable: bool
    state: str


def builds() -> dict[str, str]:
    """The packages that put files into the folder `onnxruntime`, with their versions.

    It imports nothing of theirs, so it works when they have broken each other.
    """
    spec = importlib.util.find_spec("onnxruntime")
    sites = [Path(spec.origin).parents[1]] if spec and spec.origin else map(Path, sys.path)
    found = {}
    for record in sorted(r for site in sites for r in site.glob("o[nr]*.dist-info/RECORD")):
        if b"\nonnxruntime/__init__.py," in b"\n" + record.read_bytes():
            name, _, version = record.parent.stem.partition("-")
            found[name.replace("_", "-")] = version
    return found


def clash() -> str | None:
    """A sentence on the builds that overwrite each other, with the mending command; or None."""
    if len(names := builds()) < 2:
        return None
    return f"{' and '.join(names)} overwrite each other's files. Run: {reinstall_command()}"


def reinstall_command(build: str | None = None) -> str:
    """Leaves one whole build: by default the user's own choice, and else the one for GPUs.

    Removing one build deletes the files of all, so all must go first.
    """
    names, order = builds(), {CPU_BUILD: 0, GPU_BUILD: 1}
    usual = CPU_BUILD if sys.platform == "darwin" else GPU_BUILD
    build = build or max(names, key=lambda name: order.get(name, 2), default=usual)
    removal = f"pip uninstall -y {' '.join(names)} && " if names else ""
    return f"{removal}pip install {build}"


def why_no_cuda() -> str | None:
    """Sentences on all that the CUDA provider lacks here, and how to mend it; or None."""
    import onnxruntime

    if sys.platform == "darwin":
        return "There is no CUDA on macOS."
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        return clash() or f"It needs {GPU_BUILD}. Run: {reinstall_command(GPU_BUILD)}"
    lacking = (f"{name}: {p.state}" for name, p in nvidia_pieces().items() if not p.usable)
    return "\n".join(lacking) or None


@functools.cache
def load_nvidia_libraries() -> None:
    """Load the libraries of the extra `gpu`, or else the system's. Call it before CUDA starts."""
    import onnxruntime

    with contextlib.redirect_stdout(io.StringIO()):  # It prints what `nvidia_pieces` reports.
        onnxruntime.preload_dlls()


@functools.cache
def load_webgpu() -> str:
    """Register the plugin of the extra `webgpu` with ONNX Runtime, and give its provider's name."""
    import onnxruntime

    try:
        import onnxruntime_ep_webgpu as plugin
    except ImportError:
        raise Error('WebGPU needs a plugin. In a clone, run: pip install ".[webgpu]"') from None
    if (name := plugin.get_ep_name()) not in onnxruntime.get_available_providers():
        onnxruntime.register_execution_provider_library(name, plugin.get_library_path())
    return str(name)


def require_webgpu_branches() -> None:
    """Version 0.5 of the plugin gives zeros from some If nodes on int64, with no error."""
    from importlib import metadata

    found = metadata.distributions(name="onnxruntime-ep-webgpu")
    if (plugin := next(iter(found), None)) and plugin.version.startswith("0.5."):
        raise Error(
            f"Version {plugin.version} of the WebGPU plugin computes TwinKV's repair wrongly. "
            'Leave the repair out, or in a clone run: pip install ".[webgpu]"'
        )


def nvidia_pieces() -> dict[str, Piece]:
    """The driver, and each library that the CUDA provider loads."""
    import onnxruntime

    major = int((onnxruntime.cuda_version or "13").split(".")[0])
    load_nvidia_libraries()
    pieces = {"NVIDIA driver": _driver(major)}
    for name, files in _LIBRARIES.items():
        if file := files[_WINDOWS]:
            pieces[name] = _library(file.format(major), major)
    return pieces


def _library(file: str, major: int) -> Piece:
    try:
        library = ctypes.CDLL(file)
    except OSError:
        return Piece(False, f'missing ({file}); in a clone, run: pip install ".[gpu]"')
    if "cudnn" not in file:
        return Piece(True, f"loads ({file})")
    # Its builds for two versions of CUDA have one name, and their wheels share a folder.
    if (built := library.cudnnGetCudartVersion() // 1000) != major:
        removal = f"pip uninstall -y nvidia-cudnn-cu{built} nvidia-cudnn-cu{major}"
        command = f"{removal} && pip install nvidia-cudnn-cu{major}"
        return Piece(False, f"built for CUDA {built}, not {major}; run: {command}")
    version = library.cudnnGetVersion()
    return Piece(True, f"loads ({file}, version {version // 10000}.{version // 100 % 100})")


def _driver(major: int) -> Piece:
    advice = f"install NVIDIA's driver for CUDA {major} or later, and try it with: nvidia-smi"
    try:
        driver = ctypes.CDLL(_DRIVER[_WINDOWS])
    except OSError:
        return Piece(False, f"missing ({_DRIVER[_WINDOWS]}); with a GPU, {advice}")
    version, count = ctypes.c_int(), ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    supports = f"for CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    if version.value < 1000 * major:
        return Piece(False, f"too old, {supports}; {advice}")
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        advice = "check CUDA_VISIBLE_DEVICES, and run: nvidia-smi"
        return Piece(False, f"finds no GPU (error {status}); {advice}")
    devices = ", ".join(_describe_device(driver, index) for index in range(count.value))
    return Piece(True, f"{supports}, with {devices}")


def _describe_device(driver: ctypes.CDLL, index: int) -> str:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDeviceGetName(name, len(name), device)
    for number, attribute in zip((major, minor), _CAPABILITY, strict=True):
        driver.cuDeviceGetAttribute(ctypes.byref(number), attribute, device)
    return f"{name.value.decode(errors='replace')} (sm_{major.value}{minor.value})"
