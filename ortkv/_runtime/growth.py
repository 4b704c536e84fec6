"""How a growing cache starts, and how a step's rows join it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortkv._errors import ShapeError
from ortkv._runtime.feeds import Symbols, evaluate, symbols_in
from ortkv._runtime.store import State, build_state
from ortkv_format.manifest import Manifest


class Growth:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        entries = [entry for entry in manifest.inputs if entry.role == "grow"]
        self.inputs = {entry.name: entry.axis or 0 for entry in entries}
        self._squares = [(e.name, e.columns) for e in entries if e.columns is not None]
        so_far = [(entry.prime_shape or (), entry.axis or 0) for entry in entries]
        so_far += [(entry.shape or (), entry.grows.axis) for entry in manifest.cache if entry.grows]
        lengths = {s[axis] for s, axis in so_far if -len(s) <= axis < len(s)}
        asked = symbols_in(length for e in manifest.inputs for length in e.query_shape or ())
        self.length_symbols = {symbol for symbol in asked if symbol in lengths}
        """Symbols in a step's shapes that stand for the rows so far."""
        self._persistent = symbols_in(length for s, _ in so_far for length in s) - lengths

    def check_columns(self, arrays: dict[str, Any], total: int) -> None:
        """A square mask's new rows span all the rows. A narrower one might broadcast silently."""
        for name, axis in self._squares:
            if name in arrays and arrays[name].shape[axis] != total:
                raise ShapeError(
                    f"Input {name!r} has shape {list(arrays[name].shape)}, but axis {axis} must "
                    f"have {total} columns: one for each row so far and each new row."
                )

    def first_state(self, empty: State, symbols: Symbols) -> State:
        """An empty cache reshaped for its first step, which settles the batch size."""
        store, manifest = empty.store, self._manifest
        tensors: dict[str, Any] = dict(store.fixed)
        for slab in store.slabs:
            tensors |= dict.fromkeys(slab.names, np.zeros(slab.shape_with(0)[1:], slab.dtype))
        for entry in manifest.cache:
            if entry.grows and entry.shape is not None:
                guess = tensors[entry.name]
                lengths = zip(entry.shape, guess.shape, strict=True)
                shape = [evaluate(length, symbols) or default for length, default in lengths]
                shape[entry.grows.axis] = 0
                tensors[entry.name] = np.zeros(shape, guess.dtype)
        for attention in manifest.attention:
            if attention.ordered and attention.positions in tensors.keys() - store.fixed.keys():
                shape = tensors[attention.keys].shape[:3]
                tensors[attention.positions or ""] = np.zeros(shape, np.int64)
        kept = store.symbols | {s: symbols[s] for s in self._persistent if s in symbols}
        return build_state(manifest, store.graph, store.device, tensors, kept)


def extended(state: State, staged: list[Any], rows: int) -> State:
    """Write `staged` into spare rows. Only the returned state counts them as in use."""
    state = state.with_room(rows)
    store = state.store
    for slab, block in zip(store.slabs, staged, strict=True):
        store.device.write_rows(slab.block, slab.axis, state.rows(slab), block, rows)
    return State(store, state.length + rows, state.held + rows)


def clear_spare_rows(state: State) -> None:
    """After an interrupted step. Its rows may not be finite, as spare ones must be."""
    device = state.store.device
    for slab in state.store.slabs:
        used = state.rows(slab)
        spare = slab.capacity - used
        device.write_rows(slab.block, slab.axis, used, slab.zeros(device, spare), spare)
