"""Notices coordinates far outside those of the sample, which often means other units."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ortkv._jobs.files.arrays import blocks

_FAR = 1.0  # In widths of the sample's range, beyond its edge.
_SHRUNK = 100
_FEWEST_POINTS = 8


def measure_ranges(feeds: Mapping[str, np.ndarray]) -> dict[str, dict[str, list[float]]]:
    """The bounding box of each input that looks like 2-D or 3-D points."""
    ranges = {}
    for name, array in feeds.items():
        if array.dtype.kind == "f" and _has_points(array):
            low, high = _bounds(array)
            if np.isfinite([low, high]).all():
                ranges[name] = {"low": low.tolist(), "high": high.tolist()}
    return ranges


def range_warnings(feeds: Mapping[str, np.ndarray], ranges: Mapping[str, Any]) -> Iterator[str]:
    for name, array in feeds.items():
        if name not in ranges or array.dtype.kind not in "fiu" or not array.size:
            continue
        known_low, known_high = np.array(ranges[name]["low"]), np.array(ranges[name]["high"])
        width = (known_high - known_low).max()
        if array.shape[-1:] != known_low.shape or not width:
            continue
        low, high = _bounds(array)
        outside = (low < known_low - _FAR * width) | (high > known_high + _FAR * width)
        size, known_size = np.abs([low, high]).max(), np.abs([known_low, known_high]).max()
        shrunk = _has_points(array) and size < known_size / _SHRUNK
        if outside.any() or shrunk:
            where = "far outside" if outside.any() else "a tiny part of"
            yield (
                f"{name!r} spans {_box(low, high)}, {where} the sample's "
                f"{_box(known_low, known_high)}. Check its units and origin."
            )


def _has_points(array: np.ndarray) -> bool:
    return array.ndim > 1 and array.shape[-1] in (2, 3) and array[..., 0].size >= _FEWEST_POINTS


def _bounds(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.full(array.shape[-1], np.inf), np.full(array.shape[-1], -np.inf)
    for axis in range(array.shape[-1]):
        for block in blocks(array[..., axis]):
            low[axis] = np.fmin(low[axis], np.fmin.reduce(block))
            high[axis] = np.fmax(high[axis], np.fmax.reduce(block))
    return low, high


def _box(low: np.ndarray, high: np.ndarray) -> str:
    return " x ".join(f"[{a:.3g}, {b:.3g}]" for a, b in zip(low, high, strict=True))
