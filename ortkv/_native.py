"""Finds the compiled kernels and registers them with ONNX Runtime.

Every operator in the domain `ortkv` also has a function body, so the kernels are optional. Each
provider has a library of its own, and a session gets only the one for its provider.
"""

from __future__ import annotations

import ctypes
import os
import sys
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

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
    would win over the functions and pull their nodes off the GPU.
    """
    path = library_path(cuda=cuda)
    if path is None:
        return False
    options.register_custom_ops_library(str(path))
    return True


def describe() -> dict[str, str]:
    """What runs the `ortkv` operators on each provider, for `ortkv doctor`."""
    cpu, cuda = library_path(), library_path(cuda=True)
    off = "turned off by ORTKV_NO_NATIVE" if _turned_off() else None
    report = {
        "CPU kernels": f"ONNX functions ({off or 'no C++ compiler at install time'})",
        "CUDA kernels": f"ONNX functions ({off or 'no working nvcc at install time'})",
    }
    if cpu:
        instruction_set = ctypes.CDLL(str(cpu)).ortkv_instruction_set
        instruction_set.restype = ctypes.c_char_p
        report["CPU kernels"] = f"native, {instruction_set().decode()} ({cpu})"
    if cuda:
        report["CUDA kernels"] = f"native TwinKVRepair, checked on first use ({cuda})"
    return report


def _turned_off() -> bool:
    return os.environ.get("ORTKV_NO_NATIVE", "0") not in ("", "0")


def _folders() -> list[Path]:
    if chosen := os.environ.get("ORTKV_NATIVE_DIR"):
        return [Path(chosen)]
    # An editable install keeps the sources in the clone and the libraries in site-packages.
    package = [Path(folder) for folder in sys.modules["ortkv"].__path__]
    return [Path(__file__).parent, *package, Path(sysconfig.get_path("platlib")) / "ortkv"]
