"""Lists of point numbers of any lengths, and the areas and centroids of polygons."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

_AT_A_TIME = 8192


@dataclass(frozen=True)
class Lists:
    """List `i` is `entries[offsets[i] : offsets[i + 1]]`."""

    offsets: np.ndarray
    entries: np.ndarray

    @classmethod
    def of(cls, cell_array: Any) -> Self:
        from vtkmodules.util.numpy_support import vtk_to_numpy

        arrays = cell_array.GetOffsetsArray(), cell_array.GetConnectivityArray()
        return cls(*(vtk_to_numpy(array).astype(np.int64) for array in arrays))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def take(self, chosen: np.ndarray) -> "Lists":
        lengths = self.offsets[chosen + 1] - self.offsets[chosen]
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        shift = np.repeat(self.offsets[chosen] - offsets[:-1], lengths)
        return Lists(offsets, self.entries[shift + np.arange(offsets[-1])])

    def alike(self, chosen: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some of the chosen lists at a time, all of one length, and their `[length, lists]`."""
        lengths = self.offsets[chosen + 1] - self.offsets[chosen]
        for length in np.flatnonzero(np.bincount(lengths)[1:]) + 1:
            equal = chosen[lengths == length]
            for start in range(0, len(equal), _AT_A_TIME):
                some = equal[start : start + _AT_A_TIME]
                yield some, self.entries[self.offsets[some] + np.arange(length)[:, None]]


def measure(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Area times normal, and centroid, of the polygons `[corners, polygons, 3]`."""
    middle = corners.mean(0)
    if len(corners) == 3:
        return np.cross(corners[1] - corners[0], corners[2] - corners[0]) / 2, middle
    spokes = corners - middle
    following = np.roll(spokes, -1, 0)
    fan = np.cross(spokes, following) / 2
    vectors = fan.sum(0)
    signed = dot(fan, vectors)[..., None]  # Negative where the polygon is concave.
    return vectors, middle + ratio((signed * (spokes + following)).sum(0), 3 * signed.sum(0))


def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i", a, b)


def length(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(dot(vectors, vectors))


def unit(vectors: np.ndarray) -> np.ndarray:
    return ratio(vectors, length(vectors)[..., None])


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Zero where `below` is."""
    return above / np.where(below == 0, np.inf, below)


def sums(groups: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """The sum of the rows of `values` in each of `count` groups."""
    if values.ndim == 1:
        return np.bincount(groups, values, count)
    return np.stack([np.bincount(groups, column, count) for column in values.T], 1)
