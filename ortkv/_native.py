"""Finds the compiled kernels and registers them with ONNX Runtime.

Every operator in the domain `ortkv` also has a function body, so the kernels are optional. Each
provider has a library of its own, and a session gets only the one for its provider.
"""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ortkv._errors import Error
from ortkv._install import load_nvidia_libraries

if TYPE_CHECKING:
    import onnxruntime

_SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")


def library_path(*, cuda: bool = False) -> Path | None:
    """The CPU (or CUDA) library, or None if it was not built or ORTKV_NO_NATIVE=1."""
    if _turned_off():
        return None
    name = f"libortkv_{'cuda' if cuda else 'cpu'}{_SUFFIX}"
    return next((folder / name for folder in _folders() if (folder / name).is_file()), None)


def register(options: onnxruntime.SessionOptions, *, cuda: bool) -> bool:
    """Give a session the kernels for its provider. False means that the functions will run.

    Call it once for each `options`. A CUDA session never gets the CPU library, whose kernels
    would win over the functions and pull their nodes off the GPU. The first one in a process
    compares the CUDA kernel with the function, and raises `CheckError` if they differ.
    """
    if cuda:
        load_nvidia_libraries()
    path = library_path(cuda=cuda)
    if path is None:
        return False
    if cuda:
        from ortkv._twinkv.self_check import check_kernel

        if not check_kernel(path):
            return False
    try:
        options.register_custom_ops_library(str(path))
    except Exception as error:  # ONNX Runtime's errors share no narrower base class.
        raise Error(
            f"Cannot load the native kernels in {path}: {error}\n"
            "Install ortkv again to rebuild them, or set ORTKV_NO_NATIVE=1 to do without."
        ) from error
    return True


def describe() -> dict[str, str]:
    """What runs the `ortkv` operators on each provider, for `ortkv doctor`."""
    cpu, cuda = library_path(), library_path(cuda=True)
    off = "turned off by ORTKV_NO_NATIVE" if _turned_off() else None
    report = {
        "CPU kernels": f"ONNX functions ({off or 'not built: installing needs GCC or Clang'})",
        "CUDA kernels": f"ONNX functions ({off or 'not built: installing needs nvcc'})",
    }
    if cpu:
        report["CPU kernels"] = _describe_library(cpu)
    if cuda:
        report["CUDA kernels"] = f"native TwinKVRepair, checked on first use ({cuda})"
    return report


def instruction_set() -> str | None:
    """The one that the CPU kernels use here. None if there are no kernels."""
    if (path := library_path()) is None:
        return None
    function = ctypes.CDLL(str(path)).ortkv_instruction_set
    function.restype = ctypes.c_char_p
    return str(function().decode())


def _describe_library(path: Path) -> str:
    try:
        return f"native, {instruction_set()} ({path})"
    except OSError as error:
        return f"cannot be loaded, so install ortkv again ({error})"


def _turned_off() -> bool:
    return os.environ.get("ORTKV_NO_NATIVE", "0") not in ("", "0")


def _folders() -> list[Path]:
    if chosen := os.environ.get("ORTKV_NATIVE_DIR"):
        return [Path(chosen)]
    # In an editable install these are the clone and site-packages, which has the libraries.
    return [Path(folder) for folder in sys.modules["ortkv"].__path__]
