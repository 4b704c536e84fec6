"""What inputs that grow ask of a step's shapes, and of the first step's cache."""

from typing import Any

import numpy as np

from ortkv._errors import ShapeError
from ortkv._runtime.feeds import Symbols
from ortkv._runtime.ort.arrays import dtype_of, shape_of, to_host
from ortkv._runtime.state.store import State, build_state
from ortkv_format.encodings import stored_tensors
from ortkv_format.manifest import Manifest
from ortkv_format.shapes import evaluate, symbols_in


class Growth:
    def __init__(self, manifest: Manifest) -> None:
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

    def first_state(self, empty: State, symbols: Symbols, rows: int) -> State:
        """An empty cache reshaped for its first step, which settles the batch size."""
        store, tensors = empty.store, empty.tensors()
        kept = store.symbols | {s: symbols[s] for s in self._persistent if s in symbols}
        for entry in stored_tensors(store.manifest, store.encodings):
            if entry.grows and entry.shape is not None:
                guess = tensors[entry.name]
                lengths = zip(entry.shape, shape_of(guess), strict=True)
                shape = [evaluate(length, symbols) or default for length, default in lengths]
                shape[entry.grows.axis] = 0
                tensors[entry.name] = np.zeros(shape, dtype_of(guess))
            if entry.next and entry.shape is not None:
                first = to_host(tensors[entry.name])
                lengths = zip(entry.shape, first.shape, strict=True)
                shape = [evaluate(n, kept) or 1 if given == 1 else given for n, given in lengths]
                tensors[entry.name] = np.array(np.broadcast_to(first, shape), order="C")
        return build_state(store.manifest, store.encodings, store.device, tensors, kept, room=rows)
