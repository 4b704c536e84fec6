"""What the updates `append` and `write` share: tensors with spare rows."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from ortkv._errors import Error, listing
from ortkv._runtime.ort.arrays import dtype_of, shape_of
from ortkv._runtime.ort.binding import Binding
from ortkv._runtime.ort.device import Host
from ortkv._runtime.state.holder import Counts, Selection
from ortkv_format.manifest import CacheTensor

_SPARE_ROWS = 64
_ROW_MULTIPLE = 16  # Keeps every tensor of a block aligned.


@dataclass(eq=False)
class Growing:
    """Tensors of one shape, in one of the device's blocks."""

    names: tuple[str, ...]
    sources: tuple[str | None, ...]
    chosen: bool
    """Tokens may have been evicted, so `held` counts its rows in use, and not `length`."""
    device: Host
    dtype: np.dtype
    shape: tuple[int, ...]
    """A tensor's, at full capacity."""
    axis: int
    block: Any
    reach: int
    """The rows from here on are zero. Spare ones before it may not be finite, as they must be."""

    @classmethod
    def hold(
        cls, tensors: Mapping[CacheTensor, Any], device: Host, counts: Counts, room: int
    ) -> list[Self]:
        alike = defaultdict(list)
        for entry, value in tensors.items():
            assert entry.grows is not None
            shape, chosen = shape_of(value), entry.encoding.tokens == "chosen"
            key = dtype_of(value), shape, entry.grows.axis % len(shape), chosen
            alike[key].append((entry.name, entry.grows.rows, value))
        holders = []
        for (dtype, shape, axis, chosen), members in alike.items():
            names, sources, values = zip(*members, strict=True)
            rows = counts.held if chosen else counts.length
            if shape[axis] != rows:
                raise Error(f"The cache has {shape[axis]} rows of {listing(names, 2)}, not {rows}.")
            given = cls(names, sources, chosen, device, dtype, shape, axis, values, rows)
            holders.append(given._copy(rows, capacity_for(rows + room)))
        return holders

    def bind(self, binding: Binding) -> None:
        for name, tensor in zip(self.names, self.block, strict=True):
            binding.hold(name, tensor, changes=True)

    def with_room(self, counts: Counts, rows: int) -> Self:
        """Itself, or a copy with at least twice the capacity."""
        used, capacity = self._used(counts), self.shape[self.axis]
        if used + rows <= capacity:
            return self
        return self._copy(used, max(2 * capacity, capacity_for(used + rows)))

    def clear(self, counts: Counts, spared: int) -> None:
        start = self._used(counts) + spared
        if start < self.reach:
            zeros = self.device.resized(self.block, self.axis, 0, self.reach - start)
            self.device.write_rows(self.block, self.axis, start, zeros)
        self.reach = start

    def fork(self, counts: Counts, room: int) -> Self:
        used = self._used(counts)
        return self._copy(used, capacity_for(used + room) if room else self.shape[self.axis])

    def earliest(self, counts: Counts) -> int:
        return 0

    def select(self, counts: Counts, selection: Selection, device: Host) -> list[Self]:
        """A batch that keeps its size stays in its block, and only rows that differ are copied."""
        groups = defaultdict(list)  # Tensors of one shape may have the batch on different axes.
        for member in zip(self.names, self.sources, self.block, strict=True):
            groups[selection.places.get(member[0])].append(member)
        if groups.keys() == {None}:
            return [self]
        used, holders = self._used(counts), []
        if len(groups) == 1 and len(selection.indices) == selection.size:
            start = max(selection.unchanged - (counts.length - used), 0)
            if start < used:
                rows = device.rows(self.block, self.axis, start, used)
                moved = selection.of_block(selection.places[self.names[0]], rows, device)
                write = partial(device.write_rows, self.block, self.axis, start, moved)
                selection.writes.append(write)
            return [self]
        for place, members in groups.items():
            names, sources, tensors = zip(*members, strict=True)
            rows = device.rows(tensors, self.axis, 0, used)
            block = selection.of_block(place, rows, device) if place else rows
            tight = replace(self, names=names, sources=sources, block=block)
            tight.shape = shape_of(block[0])
            holders.append(tight._copy(used, self.shape[self.axis]))
        return holders

    def tensors(self, counts: Counts, newest: int | None) -> dict[str, Any]:
        """The rows in use. On the host these are views of the block."""
        used = self._used(counts)
        rows = self.device.rows(self.block, self.axis, 0 if newest is None else used - newest, used)
        return dict(zip(self.names, rows, strict=True))

    def nbytes(self, counts: Counts) -> int:
        return self._bytes_of(self._used(counts))

    def _bytes_of(self, rows: int) -> int:
        return len(self.names) * math.prod(self._shape_with(rows)) * self.dtype.itemsize

    def _used(self, counts: Counts) -> int:
        return counts.held if self.chosen else counts.length

    def _shape_with(self, rows: int) -> tuple[int, ...]:
        return (*self.shape[: self.axis], rows, *self.shape[self.axis + 1 :])

    def _copy(self, rows: int, capacity: int) -> Self:
        block = self.device.resized(self.block, self.axis, rows, capacity)
        return replace(self, shape=self._shape_with(capacity), block=block, reach=rows)


def capacity_for(rows: int) -> int:
    return -(-(rows + _SPARE_ROWS) // _ROW_MULTIPLE) * _ROW_MULTIPLE
