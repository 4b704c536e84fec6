"""A run's queries, cut the same way whichever process answers them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ortkv._runtime.results import along


@dataclass(frozen=True)
class Chunked:
    arrays: Mapping[str, np.ndarray]
    axes: Mapping[str, int]
    """The row axis of each input that is cut. The others go whole with every chunk."""
    starts: range

    @property
    def size(self) -> int:
        return self.starts.step

    def feeds(self, start: int) -> dict[str, np.ndarray]:
        feeds = dict(self.arrays)
        for name, axis in self.axes.items():
            # A group that has run out gives its first row again; the result is dropped.
            rows = (start, start + self.size) if start < feeds[name].shape[axis] else (0, 1)
            feeds[name] = feeds[name][along(axis, *rows)]
        return feeds
