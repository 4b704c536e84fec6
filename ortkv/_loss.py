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
    errors, sizes = error_terms(actual, expected)
    return error_of_sums(errors.sum(), sizes.sum(), expected.dtype)


def error_terms(actual: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What each entry adds to the error, and to the size that the error is relative to."""
    if is_discrete(expected.dtype):
        return np.asarray(actual != expected, np.float64), np.ones(expected.shape)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    # Masked logits would swamp the norm, and hide any error in the others.
    hidden = ~np.isfinite(expected) | ((expected <= -_MASK_SIZED) & (actual == expected))
    actual, expected = np.where(hidden, 0, actual), np.where(hidden, 0, expected)
    return np.square(actual - expected), np.square(expected)


def error_of_sums(error: float, size: float, dtype: np.dtype) -> float:
    """The relative error, from the sums of `error_terms`."""
    if error == 0:
        return 0.0
    share = float(error / size) if size and np.isfinite(error) else np.inf
    return share if is_discrete(dtype) else share**0.5


def is_discrete(dtype: np.dtype) -> bool:
    return dtype.kind in "biuOSU"
