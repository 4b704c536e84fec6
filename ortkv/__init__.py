"""A KV-cache compiler for ONNX Runtime."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ortkv._errors import CheckError, Error, GuardError
from ortkv._version import __version__ as __version__

if TYPE_CHECKING:
    from ortkv._api.bundle import Bundle
    from ortkv._api.dropin.session import InferenceSession
    from ortkv._api.optimize import optimize
    from ortkv._api.session import Session
    from ortkv._compression.repair import twinkv_repair
    from ortkv._compression.settings import Compression, TwinKV
    from ortkv._runtime.cache import Cache

__all__ = [
    "Bundle",
    "Cache",
    "CheckError",
    "Compression",
    "Error",
    "GuardError",
    "InferenceSession",
    "Session",
    "TwinKV",
    "optimize",
    "twinkv_repair",
]

# Imported on first use, so that `ortkv --help` does not wait for NumPy and ONNX Runtime.
_HOMES = {
    "Bundle": "_api.bundle",
    "Cache": "_runtime.cache",
    "Compression": "_compression.settings",
    "InferenceSession": "_api.dropin.session",
    "Session": "_api.session",
    "TwinKV": "_compression.settings",
    "optimize": "_api.optimize",
    "twinkv_repair": "_compression.repair",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ortkv' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"ortkv.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
