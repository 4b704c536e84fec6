"""The error of a lossy result: the measure that every `max_error` refers to."""

from typing import Any

import numpy as np

_MASK_SIZED = 1e9


def relative_error(actual: Any, expected: Any) -> float:
    """Relative L2 error. For integers, booleans and text, the share of entries that differ."""
    if isinstance(expected, list):
        same = len(actual) == len(expected)
        return max(map(relative_error, actual, expected), default=0.0) if same else np.inf
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        return np.inf
    if expected.dtype.kind in "biuOSU":
        return float(np.count_nonzero(actual != expected) / max(expected.size, 1))
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    # Masked logits would swamp the norm, and hide any error in the others.
    hidden = ~np.isfinite(expected) | ((expected <= -_MASK_SIZED) & (actual == expected))
    difference = np.linalg.norm(actual[~hidden] - expected[~hidden])
    if difference == 0:
        return 0.0
    scale = np.linalg.norm(expected[~hidden])
    return float(difference / scale) if scale and np.isfinite(difference) else np.inf
