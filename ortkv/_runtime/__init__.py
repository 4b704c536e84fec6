"""Runs bundles. Imports NumPy and ONNX Runtime, and nothing that compiles."""

from ortkv._runtime.cache import Cache
from ortkv._runtime.session import Session

__all__ = ["Cache", "Session"]
