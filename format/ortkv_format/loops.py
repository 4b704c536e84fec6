"""A model's own loop, in which outputs come back as inputs, as `present` does as `past`.

A bundle of such a model has neither. Its report describes the loop, for runs of the original.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .codec import parse
from .manifest import InputAxis, Manifest

REPORT_KEY = "loop"


@dataclass(frozen=True)
class Extent:
    """A number, or a multiple of another input's length."""

    factor: int
    of: InputAxis | None = None


@dataclass(frozen=True)
class Past:
    name: str
    present: str
    """The output that the next call takes."""
    dtype: str
    empty: tuple[Extent, ...]
    """Its shape in the first call. Any entries that it has then are zeros."""
    made_once: bool = False
    """The first call makes it for all the others, as it does an encoder's keys."""


@dataclass(frozen=True)
class Switch:
    """A boolean input that tells the first call from the later ones."""

    name: str
    rank: int
    later: bool


@dataclass(frozen=True)
class Loop:
    pasts: tuple[Past, ...]
    new_rows: dict[str, int]
    """The inputs that have a call's own rows, and along which axis."""
    all_rows: dict[str, int]
    """Those that have the past's rows before them, as a padding mask does."""
    switch: Switch | None = None
    window: int = 0
    """The most rows that any present is cut to. A comparison must go past them."""

    @property
    def inputs(self) -> set[str]:
        """Those that only the loop needs."""
        return {past.name for past in self.pasts} | ({self.switch.name} if self.switch else set())

    @property
    def outputs(self) -> set[str]:
        return {past.present for past in self.pasts}

    @property
    def so_far(self) -> dict[str, int]:
        """The inputs that a call gives again whole. A square mask has new rows of all columns."""
        return {name: axis for name, axis in self.all_rows.items() if name not in self.new_rows}

    @property
    def growing(self) -> dict[str, int]:
        return self.new_rows | self.so_far

    def first_state(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The loop's own inputs, for a first call with these others."""

        def length(extent: Extent) -> int:
            return extent.factor * (
                feeds[extent.of.input].shape[extent.of.axis] if extent.of else 1
            )

        empty = {p.name: np.zeros([*map(length, p.empty)], p.dtype) for p in self.pasts}
        return empty | self.switched(later=False)

    def switched(self, later: bool) -> dict[str, np.ndarray]:
        if (switch := self.switch) is None:
            return {}
        return {switch.name: np.full([1] * switch.rank, switch.later == later)}

    def without_past(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """The feeds of any call, as those of a whole sequence: its own rows only."""
        feeds = {name: value for name, value in sample.items() if name not in self.inputs}

        def has(name: str, axis: int) -> bool:
            return name in feeds and np.ndim(feeds[name]) > axis

        counts = (np.shape(feeds[n])[axis] for n, axis in self.new_rows.items() if has(n, axis))
        if rows := next(counts, 0):
            for name, axis in (pair for pair in self.all_rows.items() if has(*pair)):
                feeds[name] = np.asarray(feeds[name])[(slice(None),) * axis + (slice(-rows, None),)]
        return feeds


def widest_window(manifest: Manifest) -> int:
    """The bundle's or the original's, beyond which either drops rows. 0 if neither does."""
    loop = loop_of(manifest)
    return max(manifest.window or 0, loop.window if loop else 0)


def loop_of(manifest: Manifest) -> Loop | None:
    described = manifest.report.get(REPORT_KEY)
    return None if described is None else parse(Loop, described, f"report.{REPORT_KEY}")
