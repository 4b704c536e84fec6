"""The error of one output: the largest absolute difference over the largest absolute value."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

FLOAT_TOLERANCE = 1e-4
HALF_TOLERANCE = 1e-2
GROSS_ERROR = {"float16": 0.1, "bfloat16": 0.3, "int16": 0.1, "int8": 1.0, "int4": 2.0}
"""What fails a bundle that was converted to that precision."""
NOT_FINITE = "it is not finite where the original is"

_MASK_SIZES = (9e3, 1e8)
_CERTAIN_MASK_SIZE = {2: 6e4}
_MASK_GAP = 100


@dataclass(frozen=True)
class Difference:
    error: float
    tolerance: float
    problem: str = ""
    """What is wrong, where the error is infinite."""
    l2: float = 0.0
    """The relative L2 error, which a lossy bundle reports."""

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    @property
    def badness(self) -> tuple[bool, float]:
        return not self.passed, self.error


def compare(
    actual: Any,
    expected: Any,
    tolerance: float,
    *,
    keep: np.ndarray | None = None,
    noisy: list[Any] | None = None,
    lossy: bool = False,
) -> Difference:
    """Compare the entries where `keep` is true.

    `noisy` holds the original's results under last-bit noise. Entries that move there are allowed
    twice the original's own largest change. If `lossy`, the error of integers is the share of them
    that differ.
    """
    if not isinstance(expected, np.ndarray):
        return _compare_containers(actual, expected, tolerance, lossy)
    if problem := mismatched_type(actual, expected):
        return Difference(math.inf, tolerance, problem)
    noisy = [other for other in noisy or () if other.shape == expected.shape]
    if keep is not None:
        keep = np.broadcast_to(keep, expected.shape)
        actual, expected, noisy = actual[keep], expected[keep], [other[keep] for other in noisy]
    if expected.dtype.kind in "biuOUS":
        wrong = np.array(actual != expected)
        share = float(wrong.sum() / max(wrong.size, 1))
        for other in noisy:
            wrong &= other == expected
        if lossy:
            return Difference(float(wrong.sum() / max(wrong.size, 1)), tolerance, l2=share)
        problem = f"{wrong.sum()} of {wrong.size} entries differ" if wrong.any() else ""
        return Difference(math.inf if problem else 0.0, 0.0, problem)
    if lossy:  # 16 bits hide with the most negative value that they have, or with infinity.
        hidden = (expected < -_CERTAIN_MASK_SIZE[2]) & (actual < -_MASK_SIZES[0])
        actual = np.where(hidden & _is_special(expected), expected, actual)
    return _compare_floats(actual, expected, tolerance, noisy)


def mismatched_type(actual: Any, expected: np.ndarray) -> str:
    if not isinstance(actual, np.ndarray):
        return "it is missing" if actual is None else "it is not a tensor"
    if actual.shape != expected.shape:
        return f"its shape is {list(actual.shape)}, not {list(expected.shape)}"
    if actual.dtype != expected.dtype and expected.dtype.kind not in "OUS":
        return f"its type is {actual.dtype}, not {expected.dtype}"
    return ""


def _compare_containers(actual: Any, expected: Any, tolerance: float, lossy: bool) -> Difference:
    """Sequences, maps and optional values."""
    if isinstance(expected, dict) and isinstance(actual, dict) and actual.keys() == expected.keys():
        ours, theirs = (np.array([items[key] for key in expected]) for items in (actual, expected))
        return compare(ours, theirs, tolerance, lossy=lossy)
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        each = [
            compare(a, e, tolerance, lossy=lossy) for a, e in zip(actual, expected, strict=True)
        ]
        return _worst([*each, Difference(0.0, tolerance)])
    if actual is None and expected is None:
        return Difference(0.0, tolerance)
    return Difference(math.inf, tolerance, "it holds other items")


@np.errstate(all="ignore")
def _compare_floats(
    actual: np.ndarray, expected: np.ndarray, tolerance: float, noisy: list[np.ndarray]
) -> Difference:
    if expected.dtype.isbuiltin != 1:  # bfloat16 and float8
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    special = _is_special(expected)
    if not np.allclose(actual[special], expected[special], rtol=tolerance, atol=0, equal_nan=True):
        return Difference(math.inf, tolerance, "its non-finite or mask-sized entries differ")
    wanted = expected[~special].astype(np.float64)
    if not wanted.size:
        return Difference(0.0, tolerance)
    scale = float(np.abs(wanted).max()) or 1.0
    errors = np.abs(actual[~special] - wanted) / scale
    if not np.isfinite(errors).all():
        return Difference(math.inf, tolerance, NOT_FINITE)
    own = np.zeros_like(errors)
    for other in noisy:
        own = np.maximum(own, np.nan_to_num(np.abs(other[~special] - wanted) / scale, posinf=0))
    steady = Difference(float(errors[own == 0].max(initial=0)), tolerance)
    moving = Difference(float(errors[own > 0].max(initial=0)), max(tolerance, 2 * float(own.max())))
    l2 = float(np.linalg.norm(errors) / (np.linalg.norm(wanted / scale) or 1.0))
    return _worst([steady, moving, Difference(0.0, tolerance, l2=l2)])


def _worst(differences: list[Difference]) -> Difference:
    worst = max(differences, key=lambda difference: difference.badness)
    return replace(worst, l2=max(difference.l2 for difference in differences))


def _is_special(expected: np.ndarray) -> np.ndarray:
    """Non-finite and mask-sized entries, which would hide every other difference in the scale."""
    sizes = np.abs(expected.astype(np.float64))
    special = ~(sizes < _CERTAIN_MASK_SIZE.get(expected.itemsize, 1e30))
    for threshold in _MASK_SIZES:
        large = ~special & (sizes >= threshold)
        rest = sizes[~special & ~large]
        if large.any() and rest.size and sizes[large].min() > _MASK_GAP * rest.max():
            return special | large
    return special
