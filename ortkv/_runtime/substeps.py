"""A long step as several short ones, so that its masks and scores are not rows by rows.

A bundle grows only if earlier rows never depend on later ones, or under guards that say so.
Short steps therefore give the rows of the long one.
"""

import itertools
from collections.abc import Mapping
from typing import Any

from ortkv._runtime.feeds import Symbols
from ortkv._runtime.ort.dlpack import empty_like
from ortkv._runtime.results import along
from ortkv_format.manifest import ANY_RANK, Input, Manifest
from ortkv_format.shapes import evaluate, symbols_in

HOST_ROWS, DEVICE_ROWS = 512, 2048


class Unsplittable(Exception):
    """An output has a column for each row, as an attention map has. The step must run whole."""


def can_split(manifest: Manifest, given: Mapping[str, Any]) -> bool:
    """Only the row axes of the growing inputs may follow the rows, new or old.

    A square mask is out: cutting it would drop what it says of later rows, which a guard reads.
    """
    entries = [entry for entry in manifest.inputs if entry.name in given]
    if any(e.query_shape in (None, ANY_RANK) or e.columns is not None for e in entries):
        return False
    growing = [entry for entry in entries if entry.role == "grow"]
    new = [(entry.query_shape or ())[entry.axis or 0] for entry in growing]
    old = [entry.prime_shape[entry.axis or 0] for entry in growing if entry.prime_shape]
    others = [length for entry in entries for length in _other_lengths(entry)]
    return (
        all(isinstance(length, str) for length in new)
        and None not in others
        and not symbols_in(others) & symbols_in([*new, *old])
        and all(
            o.layout.periods and o.layout.axis is not None for o in manifest.outputs if o.layout
        )
    )


def spans(rows: int, size: int) -> list[tuple[int, int]]:
    """The short one comes first, since compression watches the queries of the last."""
    return list(itertools.pairwise([0, *reversed(range(rows, 0, -size))]))


class Joiner:
    """Writes each short step's outputs into those of the long one."""

    def __init__(self, manifest: Manifest, symbols: Symbols, rows: int) -> None:
        self.values: dict[str, Any] = {}
        self._rows = rows
        self._layouts = {
            output.parts[-1].name: (layout.axis or 0, evaluate(layout.periods, symbols))
            for output in manifest.outputs
            if (layout := output.layout) and output.parts[-1].graph == "query"
        }
        self.names = list(self._layouts)
        """The outputs with rows. Any other is of the whole sequence, so the last step's counts."""

    def add(self, values: Mapping[str, Any], start: int, stop: int) -> None:
        for name, (axis, periods) in self._layouts.items():
            value = values[name]
            axis %= value.ndim
            if not periods or value.shape[axis] % (periods * (stop - start)):
                raise Unsplittable
            before, after = tuple(value.shape[:axis]), tuple(value.shape[axis + 1 :])
            span = value.shape[axis] // (periods * (stop - start))
            shape = (*before, periods * self._rows * span, *after)
            if start == 0:
                self.values[name] = empty_like(value, list(shape))
            if tuple(self.values[name].shape) != shape:
                raise Unsplittable
            runs = self.values[name].reshape(*before, periods, self._rows * span, *after)
            new = value.reshape(*before, periods, (stop - start) * span, *after)
            runs[along(axis + 1, start * span, stop * span)] = new


def _other_lengths(entry: Input) -> list[Any]:
    lengths = list(entry.query_shape or ())
    if entry.role == "grow":
        del lengths[entry.axis or 0]
    return lengths
