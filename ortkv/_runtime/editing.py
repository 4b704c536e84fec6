"""Checks a request to truncate a cache or to select from its batch, and finds the state after."""

import operator
from typing import Any

import numpy as np

from ortkv._errors import Error, printable
from ortkv._runtime.ort.arrays import shape_of
from ortkv._runtime.ort.dlpack import adopt, on_host
from ortkv._runtime.state.growing import Growing
from ortkv._runtime.state.holder import Counts, Place, Selection, Spans
from ortkv._runtime.state.store import State
from ortkv_format.manifest import CacheHeader, Editing, Manifest
from ortkv_format.shapes import evaluate, symbols_in

_MOST_COMPARED = 512  # entries. What they share is a number for each pair.


def rows_to_keep(state: State, length: Any) -> int:
    have = state.counts.length
    if not any(entry.role == "grow" for entry in state.store.manifest.inputs):
        raise Error("This bundle's cache does not grow, so it has no rows to forget.")
    if isinstance(length, bool) or not hasattr(length, "__index__") or not 0 <= length <= have:
        raise Error(f"truncate() takes the number of rows that stay, 0 to {have}, not {length!r}.")
    return operator.index(length)


def truncated(state: State, length: int, ended: bool) -> State:
    if ended or state.stop_before(length) != length:
        raise Error(
            f"This cache cannot go back from {state.counts.length} rows to {length}: "
            f"{'its stream was flushed' if ended else _obstacle(state, length)}. It is unchanged. "
            "Keep a fork() from that point, or step a new cache through the rows that stay."
        )
    return state.truncated(length)


def _obstacle(state: State, length: int) -> str:
    stops = [mark.length for mark in state.counts.marks if mark.length >= state.earliest]
    if state.counts.carried and length not in stops:
        kept = f"what it was at {', '.join(map(str, stops))} rows" if stops else "no earlier one"
        return f"each step replaces its state, as in a recurrence, and it has kept {kept}"
    if length < state.earliest:
        return f"its window has moved on, and reaches back to a length of {state.earliest}"
    start, stop = next((a, b) for a, b in state.counts.sealed if a < length < b)
    if state.store.graph != "query" and start == 0:
        return f"it was compressed at {stop} rows, and can go back only that far"
    return (
        f"rows {start} to {stop} were computed together, and in this model only a guard keeps "
        "earlier rows from depending on later ones. A cache that was compressed, was loaded or "
        "has outlived its session cannot run them again"
    )


def sealed_in(header: CacheHeader, manifest: Manifest) -> Spans:
    """A file that does not say may have been compressed at its last row, or made in one step."""
    if header.sealed is None:
        return () if manifest.is_causal and not header.compression else ((0, header.length),)
    return tuple((start, stop) for start, stop in header.sealed)


def selected(state: State, given: Any) -> tuple[State, Selection]:
    """The state is valid once the selection's `writes` are done. Until then nothing changes."""
    symbols, editing = state.store.symbols, _proven(state.store.manifest)
    if editing.batch is None or not has_batch(state):
        raise Error("This cache has no batch yet. Its first step sets that.")
    size = symbols[editing.batch]
    indices = _indices(given, size)
    unchanged, alike = _shared_rows(state.counts, indices, size)
    selection = Selection(indices, size, _places(state, editing), unchanged, [])
    return state.selected(selection, symbols | {editing.batch: len(indices)}, alike), selection


def cannot_select(manifest: Manifest) -> str | None:
    if manifest.editing is None:
        return "the bundle is from an older ortkv, which did not look for it. Compile it again"
    return None if manifest.editing.batch else printable(manifest.editing.reason or "")


def has_batch(state: State) -> bool:
    return _proven(state.store.manifest).batch in state.store.symbols


def anchors_have_batch(manifest: Manifest) -> bool:
    shapes = (e.prime_shape or () for e in manifest.inputs if e.role in ("anchor", "split"))
    return _proven(manifest).batch in symbols_in(length for shape in shapes for length in shape)


def _proven(manifest: Manifest) -> Editing:
    if (reason := cannot_select(manifest)) is not None or manifest.editing is None:
        raise Error(f"The batch of this cache is not proven, so select() cannot edit it: {reason}.")
    return manifest.editing


def _indices(given: Any, size: int) -> np.ndarray:
    indices = np.array(on_host(adopt("indices", given)[0]))
    if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
        raise Error(f"select() takes a list of one or more integers, not {given!r:.80}.")
    if (outside := indices[(indices < 0) | (indices >= size)]).size:
        raise Error(f"The batch has entries 0 to {size - 1}, and no entry {outside[0]}.")
    return indices.astype(np.int64)


def _shared_rows(counts: Counts, indices: np.ndarray, size: int) -> tuple[int, np.ndarray | None]:
    """`Selection.unchanged`, and `Counts.alike` after it. Beams share all but their last rows."""
    if max(size, len(indices)) > _MOST_COMPARED:
        return -1, None
    alike = np.full((size, size), -1) if counts.alike is None else counts.alike.copy()
    np.fill_diagonal(alike, counts.length)
    unchanged = int(alike[indices, np.arange(size)].min()) if len(indices) == size else -1
    return unchanged, alike[indices][:, indices]


def _places(state: State, editing: Editing) -> dict[str, Place]:
    manifest, symbols = state.store.manifest, state.store.symbols
    places = {n: (at.axis, evaluate(at.periods, symbols) or 1) for n, at in editing.axes.items()}
    for pair in manifest.attention:
        for name in (pair.positions, pair.log_counts):
            if name and pair.keys in places:
                places[name] = places[pair.keys]
    if state.counts.length:
        return places
    # The first step shapes the tensors that grow, and repeats a first value of length 1.
    for holder in state.store.holders:
        for name in holder.names if isinstance(holder, Growing) else ():
            places.pop(name, None)
    for entry in (e for e in manifest.cache if e.next and e.shape and e.name in places):
        axis = places[entry.name][0]
        is_repeated = evaluate((entry.shape or ())[axis], symbols) is not None
        if is_repeated and shape_of(state.counts.carried[entry.name])[axis] == 1:
            del places[entry.name]
    return places
