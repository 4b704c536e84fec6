"""One sequence that `Session.run` answered: its inputs, its outputs and its cache."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ortkv._runtime.ort.arrays import nbytes_of
from ortkv._runtime.ort.dlpack import empty_like
from ortkv._runtime.results import along
from ortkv._runtime.rewind import Rewinder

_SPARE_SHARE, _LEAST_SPARE = 4, 16


@dataclass(frozen=True)
class Rows:
    """An output with spare room. It has `span` entries along `axis` for each row of the inputs."""

    memory: Any
    axis: int
    span: int

    def first(self, rows: int) -> Any:
        return self.memory[along(self.axis, 0, rows * self.span)]

    def copied(self, rows: int, room: int) -> Rows:
        """Its first `rows`, in new memory that more than `room` fit."""
        shape = list(self.memory.shape)
        shape[self.axis] = (room + max(room // _SPARE_SHARE, _LEAST_SPARE)) * self.span
        other = replace(self, memory=empty_like(self.memory, shape))
        other.first(rows)[...] = self.first(rows)
        return other

    def with_rows(self, start: int, stop: int, new: Any) -> Rows:
        fits = stop * self.span <= self.memory.shape[self.axis]
        rows = self if fits else self.copied(start, stop)
        rows.memory[along(self.axis, start * self.span, stop * self.span)] = new
        return rows


@dataclass(eq=False)
class Transcript:
    key: Hashable
    """All that must be equal for its rows to hold in another call."""
    rewinder: Rewinder
    inputs: Mapping[str, np.ndarray]
    """Copies of those that grow."""
    outputs: dict[str, Rows] = field(default_factory=dict)
    leaks: bool | None = None
    """Its first row depends on later ones, as left padding does. None until that was tried."""

    @property
    def length(self) -> int:
        return self.rewinder.cache.length

    @property
    def nbytes(self) -> int:
        arrays = [*self.inputs.values(), *(rows.memory for rows in self.outputs.values())]
        return self.rewinder.nbytes + nbytes_of(arrays)

    def fork(self, rows: int, room: int) -> Transcript:
        """An independent one, that only the first `rows` of the outputs are valid in."""
        outputs = {name: each.copied(rows, room) for name, each in self.outputs.items()}
        return replace(self, rewinder=self.rewinder.fork(), outputs=outputs)


def common_rows(old: np.ndarray, new: np.ndarray, axis: int) -> int:
    """How many first rows are the same bit for bit. A NaN equals itself, and -0 differs from 0."""
    rows = min(old.shape[axis], new.shape[axis])
    old, new = (x[along(axis, 0, rows)].view(f"u{x.itemsize}") for x in (old, new))
    others = tuple(other for other in range(old.ndim) if other != axis % old.ndim)
    differs = (old != new).any(others)
    return int(differs.argmax()) if differs.any() else rows
