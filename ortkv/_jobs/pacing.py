"""Cuts whole inputs into the steps of a stream."""

from collections.abc import Mapping

import numpy as np

from ortkv._errors import ShapeError
from ortkv._runtime.results import along
from ortkv_format.manifest import Manifest


class Pacing:
    """Places are rows of the `first` growing input, which has `total`. The others keep pace."""

    def __init__(self, manifest: Manifest, feeds: Mapping[str, np.ndarray]) -> None:
        self._manifest, self._feeds = manifest, feeds
        self._axes = {e.name: e.axis or 0 for e in manifest.inputs if e.role == "grow"}
        self.rows = {name: feeds[name].shape[axis] for name, axis in self._axes.items()}
        self.first, self.total = next(iter(self.rows.items()))

    def feeds(self, start: int, end: int) -> dict[str, np.ndarray]:
        """Views. Rounding up gives the first step a row of each input."""
        step = {}
        for name, rows in self.rows.items():
            low, high = (-(-place * rows // self.total) for place in (start, end))
            step[name] = self._feeds[name][along(self._axes[name], low, high)]
        return step

    def head(self, rows: Mapping[str, int]) -> dict[str, np.ndarray]:
        return {name: self._feeds[name][along(self._axes[name], 0, n)] for name, n in rows.items()}

    def check_length(self, is_whole: bool = True) -> None:
        """Rows that continue a stream need not be as many as a whole one has."""
        stream = self._manifest.stream
        shortest = stream.shortest if stream and stream.shortest and is_whole else {}
        for name, rows in self.rows.items():
            if rows < (least := max(shortest.get(name, 1), 1)):
                raise ShapeError(
                    f"Input {name!r} has {rows} rows on axis {self._axes[name]}, but the model "
                    f"needs at least {least}."
                )
