"""Eviction policies, and what it takes to write one. See docs/compression.md."""

from ortkv._builder import Builder, Value
from ortkv._compression.policies import (
    Farthest,
    KeyDiff,
    KeyNorm,
    Policy,
    SnapKV,
    StreamingLLM,
    Uniform,
)
from ortkv._compression.tokens import Tokens

__all__ = [
    "Builder",
    "Farthest",
    "KeyDiff",
    "KeyNorm",
    "Policy",
    "SnapKV",
    "StreamingLLM",
    "Tokens",
    "Uniform",
    "Value",
]
