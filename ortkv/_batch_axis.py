"""Gives a user's array the batch axis that a table or a saved point cloud usually lacks."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ortkv._errors import Error
from ortkv_format.manifest import ANY_RANK, Input, Length


def add_batch_axis(array: np.ndarray, entry: Input, inputs: Sequence[Input]) -> np.ndarray:
    """Insert the axes of length 1 that `array` lacks. An array that cannot fit is left as it is."""
    shape = accepted_shape(entry)
    if shape == [] and array.size == 1:
        return array.reshape(())
    if shape is None or array.ndim >= len(shape):
        return array
    fits: dict[tuple[int, ...], tuple[int, bool]] = {}
    for added in itertools.combinations(range(len(shape)), len(shape) - array.ndim):
        fitted = np.expand_dims(array, added).shape
        fixed = [(n, size) for n, size in zip(shape, fitted, strict=True) if isinstance(n, int)]
        if all(n == size for n, size in fixed):
            free = [axis for axis in added if shape[axis] != 1]
            score = (-len(free), free == [0] and _is_batch(entry, inputs))
            if entry.axis not in free or array.size == math.prod(n for n, _ in fixed):
                fits[fitted] = max(score, fits.get(fitted, score))
    best = [fitted for fitted, score in fits.items() if score == max(fits.values())]
    if len(best) > 1:
        raise Error(
            f"The input {entry.name!r} has the shape {shape} and was given {list(array.shape)}, "
            f"which could mean {' or '.join(str(list(fitted)) for fitted in best)}. "
            "Save it with all of its axes."
        )
    return array.reshape(best[0]) if best else array


def accepted_shape(entry: Input) -> list[Length] | None:
    """The lengths that a whole array for this input must have; None for any rank."""
    shape = entry.query_shape or entry.prime_shape or entry.shape
    if shape is None or shape == ANY_RANK:
        return None
    return [None if entry.is_joined and axis == entry.axis else n for axis, n in enumerate(shape)]


def _is_batch(entry: Input, inputs: Sequence[Input]) -> bool:
    """Whether the first axis is a batch, and not the rows of a model that puts its batch second."""
    shape = accepted_shape(entry) or []
    queried = [other for other in inputs if other.axis is not None]
    return not queried or any(
        other.axis != 0 and (accepted_shape(other) or [None])[0] in (shape[0], 1)
        for other in queried
    )
