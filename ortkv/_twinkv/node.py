"""The operator's signature, and how to put it in a graph."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import onnx

DOMAIN = "ortkv"
NAME = "TwinKVRepair"
OPSET = 18
MODEL_PATH = Path(__file__).with_name("repair.onnx")

# Name: element type and rank, in the node's order. Keys may also be float16.
INPUTS = {
    "keys": ("float32", 4),
    "retained": ("int64", 3),
    "threshold": ("float32", 0),
    "window": ("int64", 0),
    "sink": ("int64", 0),
    "recent": ("int64", 0),
    "max_swaps": ("int64", 0),
    "keep_twins": ("bool", 0),
    "positions": ("int64", 3),
    "valid": ("bool", 3),
}
OUTPUTS = {
    "repaired": ("int64", 3),
    "swaps": ("int64", 4),
    "swap_best": ("float32", 4),
    "orphan_count": ("int64", 2),
    "donor_count": ("int64", 2),
    "status": ("int64", 2),
}
_LARGEST_COUNT = 2**63 - 1


def function_proto() -> onnx.FunctionProto:
    """The function body, for the `functions` of a model that imports ("ortkv", 1)."""
    import onnx

    return onnx.load(MODEL_PATH).functions[0]


def settings(
    *,
    threshold: float = 0.85,
    window: int = 32,
    sink: int = 4,
    recent: int = 64,
    max_swaps: int | None = None,
    keep_twins: bool = False,
) -> dict[str, np.ndarray]:
    """The node's inputs after `keys` and `retained`, in order, to feed or to store as constants.

    `positions` and `valid` come out empty, which means not given.
    """
    limit = _LARGEST_COUNT if max_swaps is None else max_swaps
    counts = {"window": window, "sink": sink, "recent": recent, "max_swaps": limit}
    return {
        # Rounding to float32 must not bring a threshold just outside the range into it.
        "threshold": np.array(threshold if abs(threshold) <= 1 else np.nan, np.float32),
        **{
            name: np.array(max(-1, min(count, _LARGEST_COUNT)), np.int64)
            for name, count in counts.items()
        },
        "keep_twins": np.array(keep_twins, np.bool_),
        "positions": np.empty((1, 1, 0), np.int64),
        "valid": np.empty((1, 1, 0), np.bool_),
    }
