"""Lossy cache compression: a policy chooses keys, TwinKV may repair that, and others merge."""

from ortkv._compression.settings import Compression, TwinKV

__all__ = ["Compression", "TwinKV"]
