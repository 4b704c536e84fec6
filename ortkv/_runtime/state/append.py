"""The update `append`: tensors to which each step adds its rows."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ortkv._errors import Error, listing
from ortkv._runtime.ort.arrays import to_host
from ortkv._runtime.ort.binding import Binding
from ortkv._runtime.ort.device import Host
from ortkv._runtime.results import along
from ortkv._runtime.state.holder import Counts
from ortkv_format.manifest import CacheTensor

_SPARE_ROWS = 64
_ROW_MULTIPLE = 16  # Keeps every tensor of a block aligned.


@dataclass(frozen=True, eq=False)
class Append:
    """Tensors of one shape in one block with spare rows, so that a step appends in one copy."""

    names: tuple[str, ...]
    sources: tuple[str | None, ...]
    chosen: bool
    """Tokens may have been evicted, so `held` counts its rows in use, and not `length`."""
    device: Host
    dtype: np.dtype
    shape: tuple[int, ...]
    """The block's: the number of tensors, then a tensor's shape at full capacity."""
    axis: int
    block: Any

    @classmethod
    def hold(cls, tensors: Mapping[CacheTensor, Any], device: Host, counts: Counts) -> list[Self]:
        alike = defaultdict(list)
        for entry, value in tensors.items():
            assert entry.grows is not None
            array, chosen = to_host(value), entry.encoding.tokens == "chosen"
            key = array.dtype, array.shape, entry.grows.axis % array.ndim, chosen
            alike[key].append((entry.name, entry.grows.rows, array))
        holders = []
        for (dtype, shape, axis, chosen), members in alike.items():
            names, sources, arrays = zip(*members, strict=True)
            rows = counts.held if chosen else counts.length
            if shape[axis] != rows:
                raise Error(f"The cache has {shape[axis]} rows of {listing(names, 2)}, not {rows}.")
            full = (len(names), *shape[:axis], _capacity_for(rows), *shape[axis + 1 :])
            block = np.zeros(full, dtype)
            for tensor, array in zip(block, arrays, strict=True):
                tensor[along(axis, 0, rows)] = array
            placed = device.place(block)
            holders.append(cls(names, sources, chosen, device, dtype, full, axis + 1, placed))
        return holders

    def bind(self, binding: Binding) -> None:
        for name, window in zip(self.names, self.device.windows(self.block), strict=True):
            binding.hold(name, window, changes=True)

    def stage(self, rows: int) -> tuple[Any, list[Any]]:
        block = self._zeros(rows)
        return block, self.device.windows(block)

    def commit(self, counts: Counts, staged: Any, rows: int) -> Self:
        """Write into spare rows, or into a copy with at least twice the capacity."""
        holder, used, capacity = self, self._used(counts), self.shape[self.axis]
        if used + rows > capacity:
            holder = self._copy(used, max(2 * capacity, _capacity_for(used + rows)))
        self.device.write_rows(holder.block, self.axis, used, staged, rows)
        return holder

    def roll_back(self, counts: Counts) -> None:
        """The step's rows may not be finite, as spare ones must be."""
        used = self._used(counts)
        spare = self.shape[self.axis] - used
        self.device.write_rows(self.block, self.axis, used, self._zeros(spare), spare)

    def fork(self, counts: Counts) -> Self:
        return self._copy(self._used(counts), self.shape[self.axis])

    def tensors(self, counts: Counts) -> dict[str, Any]:
        """The rows in use, on the host. On the CPU these are views of the block."""
        used = to_host(self.block)[along(self.axis, 0, self._used(counts))]
        return dict(zip(self.names, used, strict=True))

    def nbytes(self, counts: Counts) -> int:
        return math.prod(self._shape_with(self._used(counts))) * self.dtype.itemsize

    def _used(self, counts: Counts) -> int:
        return counts.held if self.chosen else counts.length

    def _shape_with(self, rows: int) -> tuple[int, ...]:
        return (*self.shape[: self.axis], rows, *self.shape[self.axis + 1 :])

    def _zeros(self, rows: int) -> Any:
        return self.device.place(np.zeros(self._shape_with(rows), self.dtype))

    def _copy(self, rows: int, capacity: int) -> Self:
        block = self._zeros(capacity)
        self.device.write_rows(block, self.axis, 0, self.block, rows)
        return replace(self, shape=self._shape_with(capacity), block=block)


def _capacity_for(rows: int) -> int:
    return -(-(rows + _SPARE_ROWS) // _ROW_MULTIPLE) * _ROW_MULTIPLE
