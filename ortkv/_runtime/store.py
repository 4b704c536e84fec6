"""A cache's memory: fixed tensors, and slabs of growing ones with rows to spare."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ortkv._errors import Error, listing
from ortkv._runtime.feeds import Symbols
from ortkv._runtime.ort.arrays import nbytes_of, to_host
from ortkv._runtime.ort.device import Host
from ortkv_format.manifest import Manifest

_SPARE_ROWS = 64
_ROW_MULTIPLE = 16  # Keeps every tensor of a slab aligned.


@dataclass(frozen=True)
class Slab:
    """Growing tensors of one shape in one block, so that a step appends to all in one copy."""

    names: tuple[str, ...]
    sources: tuple[str | None, ...]
    """The output that holds each tensor's new rows; None for a tensor of positions."""
    evicts: bool
    """Its rows in use are counted by `held`, and not by `length`."""
    dtype: np.dtype
    shape: tuple[int, ...]
    """The block's: the number of tensors, then a tensor's shape at full capacity."""
    axis: int
    block: Any

    @property
    def capacity(self) -> int:
        return self.shape[self.axis]

    def shape_with(self, rows: int) -> tuple[int, ...]:
        return (*self.shape[: self.axis], rows, *self.shape[self.axis + 1 :])

    def zeros(self, device: Host, rows: int) -> Any:
        """A block like this one. Spare rows must be finite, so it cannot be left uninitialised."""
        return device.place(np.zeros(self.shape_with(rows), self.dtype))

    def copied(self, device: Host, rows: int, capacity: int) -> Slab:
        block = self.zeros(device, capacity)
        device.write_rows(block, self.axis, 0, self.block, rows)
        return replace(self, shape=self.shape_with(capacity), block=block)


@dataclass
class Store:
    """What bindings point at. Whatever moves a tensor makes a new store, with no bindings."""

    graph: str
    device: Host
    fixed: dict[str, Any]
    slabs: tuple[Slab, ...]
    symbols: Symbols
    idle: list[Any] = field(default_factory=list, init=False)
    """Bindings that no thread is using."""
    calls: dict[Any, Any] = field(default_factory=dict, init=False)
    """Combinations of input shapes that were already checked against `symbols`."""


class State(NamedTuple):
    """All that a step changes, so that it commits in one assignment."""

    store: Store
    length: int = 0
    held: int = 0

    def rows(self, slab: Slab) -> int:
        return self.held if slab.evicts else self.length

    @property
    def nbytes(self) -> int:
        slabs = self.store.slabs
        growing = sum(math.prod(s.shape_with(self.rows(s))) * s.dtype.itemsize for s in slabs)
        return growing + sum(map(nbytes_of, self.store.fixed.values()))

    def tensors(self) -> dict[str, Any]:
        """The rows in use, on the host. On the CPU these are views of the store's memory."""
        tensors = {name: to_host(value) for name, value in self.store.fixed.items()}
        for slab in self.store.slabs:
            used = to_host(slab.block)[(*[slice(None)] * slab.axis, slice(self.rows(slab)))]
            tensors.update(zip(slab.names, used, strict=True))
        return tensors

    def with_room(self, rows: int) -> State:
        """This state if `rows` more fit, or else a copy with at least twice the capacity."""
        store = self.store
        if all(self.rows(slab) + rows <= slab.capacity for slab in store.slabs):
            return self
        slabs = []
        for slab in store.slabs:
            used = self.rows(slab)
            if used + rows > slab.capacity:
                capacity = max(2 * slab.capacity, _capacity_for(used + rows))
                slab = slab.copied(store.device, used, capacity)
            slabs.append(slab)
        return self._replace(store=replace(store, slabs=tuple(slabs)))

    def forked(self) -> State:
        store = self.store
        if not store.slabs:
            return self
        slabs = tuple(s.copied(store.device, self.rows(s), s.capacity) for s in store.slabs)
        return self._replace(store=replace(store, slabs=slabs))


def build_state(
    manifest: Manifest,
    graph: str,
    device: Host,
    tensors: Mapping[str, Any],
    symbols: Symbols,
    length: int = 0,
) -> State:
    """Take over the fixed tensors, and copy the growing ones into slabs."""
    growing: dict[str, tuple[int, str | None]] = {
        entry.name: (entry.grows.axis, entry.grows.rows) for entry in manifest.cache if entry.grows
    }
    evicting: set[str | None] = set()
    for attention in manifest.attention if graph != "query" else ():
        if attention.keys in growing:
            evicting |= {attention.keys, attention.values, attention.positions}
            if attention.positions:
                growing[attention.positions] = 2, None
    alike: dict[tuple[Any, ...], dict[str, np.ndarray]] = {}
    for name, (axis, _) in growing.items():
        array = to_host(tensors[name])
        key = array.dtype, array.shape, axis % array.ndim, name in evicting
        alike.setdefault(key, {})[name] = array
    held = max((shape[axis] for _, shape, axis, evicts in alike if evicts), default=length)
    slabs = []
    for (dtype, shape, axis, evicts), arrays in alike.items():
        rows = held if evicts else length
        if shape[axis] != rows:
            raise Error(f"The cache has {shape[axis]} rows of {listing(arrays, 2)}, not {rows}.")
        block = np.zeros(
            (len(arrays), *shape[:axis], _capacity_for(rows), *shape[axis + 1 :]), dtype
        )
        for tensor, array in zip(block, arrays.values(), strict=True):
            tensor[(*[slice(None)] * axis, slice(rows))] = array
        sources = tuple(growing[name][1] for name in arrays)
        slabs.append(
            Slab(tuple(arrays), sources, evicts, dtype, block.shape, axis + 1, device.place(block))
        )
    fixed = {name: value for name, value in tensors.items() if name not in growing}
    for name, value in fixed.items():
        if isinstance(value, np.ndarray):
            fixed[name] = device.place(np.require(value, requirements=("C", "A")))
    return State(Store(graph, device, fixed, tuple(slabs), symbols), length, held)


def _capacity_for(rows: int) -> int:
    return -(-(rows + _SPARE_ROWS) // _ROW_MULTIPLE) * _ROW_MULTIPLE
