"""Notices coordinates in other units: unlike the sample's, or another mesh's; and other rates."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ortkv._jobs.files.arrays import BLOCK_BYTES, release
from ortkv._jobs.files.feeds import Files
from ortkv._jobs.files.meshes import Mesh
from ortkv._jobs.rates import rate_warnings
from ortkv_format.manifest import Manifest

_FAR = 1.0  # In widths of the sample's range, beyond its edge.
_RESIZED = 2.5
_SHRUNK = 20  # For queries, which may well be a small region.
UNLIKE = 8
"""The ratio of sizes that is suspect where there is no like to compare with like."""
_FEWEST_POINTS, _MOST_COLUMNS = 8, 16
_UNITS = {
    1000: ("millimetres", "metres"),
    100: ("centimetres", "metres"),
    1 / 0.0254: ("inches", "metres"),
    25.4: ("millimetres", "inches"),
    1 / 0.3048: ("feet", "metres"),
}


def measure_ranges(feeds: Mapping[str, np.ndarray]) -> dict[str, dict[str, list[float]]]:
    """The bounding box of each input that looks like points, with or without other columns."""
    ranges = {}
    for name, array in feeds.items():
        if isinstance(array, np.ndarray) and array.dtype.kind == "f" and _has_points(array):
            low, high = _bounds(array)
            if np.isfinite([low, high]).all():
                ranges[name] = {"low": low.tolist(), "high": high.tolist()}
    return ranges


def range_warnings(files: Files, manifest: Manifest) -> Iterator[str]:
    yield from rate_warnings(manifest, files.rates)
    ranges = manifest.report.get("ranges", {})
    for entry in manifest.inputs:
        array = files.feeds.get(entry.name)
        if entry.name in ranges and array is not None and array.dtype.kind in "fiu" and array.size:
            yield from _compare(entry.name, array, ranges[entry.name], entry.role == "anchor")
    for one, other in itertools.permutations(files.meshes.values(), 2):
        # The air may be far larger than the body in it, but the body is never the larger.
        limit = {(2, 2): UNLIKE, (3, 3): UNLIKE, (2, 3): _RESIZED}
        times = size(one) / (size(other) or math.inf)
        if one.path != other.path and times > limit.get((one.dimension, other.dimension), math.inf):
            yield f"{one.path} is {times:.3g} times the size of {other.path}.{advice(times)}"


def unchecked_units(files: Files, manifest: Manifest) -> str | None:
    """A note, if meshes were read and the bundle has nothing to compare their sizes with."""
    if not files.meshes or manifest.report.get("ranges"):
        return None
    sizes = ", ".join(dict.fromkeys(f"{m.path} is {size(m):.3g}" for m in files.meshes.values()))
    return (
        f"Note: {sizes} across. The bundle has no range to check those units against; "
        "`ortkv optimize --sample` records one."
    )


def size(mesh: Mesh) -> float:
    return float(np.ptp(np.reshape(mesh.data.bounds, (3, 2)), axis=1).max())


def advice(times: float) -> str:
    """On something that is `times` as large as expected."""
    factor = times if times > 1 else 1 / max(times, 1e-30)
    nearest = min(_UNITS, key=lambda known: abs(math.log(factor / known)))
    if abs(math.log(factor / nearest)) > 0.2:
        return " Check its units and origin."
    (given, wanted), scale = _UNITS[nearest], 1 / nearest
    if times < 1:
        given, wanted, scale = wanted, given, nearest
    return f" Check its units: for a mesh in {given} and not {wanted}, add scale={scale:.5g}."


def _compare(name: str, array: np.ndarray, known: Mapping[str, Any], whole: bool) -> Iterator[str]:
    """`whole` says that the input should cover what the sample's did, as anchors do."""
    known_low, known_high = np.array(known["low"]), np.array(known["high"])
    widths = known_high - known_low
    if array.shape[-1:] != widths.shape or not widths.any():
        return
    low, high = _bounds(array)
    if not np.isfinite([low, high]).all():
        return
    beyond, many = np.maximum(known_low - low, high - known_high), _has_points(array)
    reach = np.abs([low, high]).max(0) / np.maximum(np.abs([known_low, known_high]).max(0), 1e-30)
    if len(widths) <= 3:
        times = (high - low).max() / widths.max()
        outside = (beyond > _FAR * widths.max()).any() or times > _RESIZED
        largest = np.abs([low, high]).max() / np.abs([known_low, known_high]).max()
        shrunk = many and (times < 1 / _RESIZED if whole else largest < 1 / _SHRUNK)
    else:  # Any columns may be the coordinates, and other units change at least two of them.
        varied = widths > 0
        ratios = (high - low)[varied] / widths[varied]
        far = (beyond > UNLIKE / 2 * widths)[varied] | (ratios > UNLIKE)
        small = (ratios < 1 / UNLIKE if whole else reach[varied] < 1 / _SHRUNK) & (ratios > 0)
        outside, shrunk = far.sum() > 1, many and small.sum() > 1
        times = np.median(ratios[far if outside else small]) if outside or shrunk else 1
    if outside or shrunk:
        yield (
            f"{name!r} spans {_box(low, high)}, {'far outside' if outside else 'a tiny part of'} "
            f"the sample's {_box(known_low, known_high)}, and is {times:.3g} times its size."
            f"{advice(times)}"
        )


def _has_points(array: np.ndarray) -> bool:
    is_table = array.ndim > 1 and 2 <= array.shape[-1] <= _MOST_COLUMNS
    return is_table and array[..., 0].size >= _FEWEST_POINTS


def _bounds(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each column's finite values."""
    low, high = np.full(array.shape[-1], np.inf), np.full(array.shape[-1], -np.inf)
    table = np.atleast_2d(array)
    table = np.moveaxis(table, int(np.argmax(table.shape[:-1])), 0)
    step = max(BLOCK_BYTES // table[0].nbytes, 1)
    for start in range(0, len(table), step):
        columns = np.array(table[start : start + step].reshape(-1, len(low)).T, float, order="C")
        release(array)
        finite = np.isfinite(columns)
        low = np.minimum(low, columns.min(1, where=finite, initial=np.inf))
        high = np.maximum(high, columns.max(1, where=finite, initial=-np.inf))
    return low, high


def _box(low: np.ndarray, high: np.ndarray) -> str:
    return " x ".join(f"[{a:.3g}, {b:.3g}]" for a, b in zip(low, high, strict=True))
