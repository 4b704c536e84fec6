"""Runs the compressed graph once, to see each attention's queries and which keys they may read."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortkv._errors import RunError
from ortkv._runtime.feeds import Feeds, Inputs, evaluate
from ortkv._runtime.growth import Growth
from ortkv._runtime.ort.engine import Engine
from ortkv._runtime.store import State
from ortkv._runtime.worker import Key, Worker
from ortkv_format.manifest import Attention, Input, Manifest

_SAMPLE_ROWS = 256


def hides_by_bias(pair: Attention) -> bool:
    """Its padding is known only from the mask that a call computes."""
    return pair.ordered and pair.bias is not None and pair.key_bias is None


def observed_outputs(pairs: list[Attention]) -> tuple[str, ...]:
    names = [pair.queries for pair in pairs] + [pair.bias for pair in pairs if hides_by_bias(pair)]
    return tuple(dict.fromkeys(filter(None, names)))


def observe(
    engine: Engine, state: State, pairs: list[Attention], sample: Feeds | None
) -> dict[str, Any]:
    """Nothing joins the cache. With no sample, one invented row shows the masks."""
    manifest = engine.bundle.manifest
    inputs, growth = Inputs(manifest, "query"), Growth(manifest)
    known = state.store.symbols | dict.fromkeys(growth.length_symbols, state.length)
    if sample is None:
        entries = [entry for entry in inputs.entries.values() if not entry.optional]
        arrays = {entry.name: _invented(entry, known, state.length) for entry in entries}
    else:
        arrays = inputs.accept(sample)[0]
        inputs.bind(arrays, known)
        arrays = _thinned(manifest, inputs, arrays)
    if growth.inputs and state.length == 0:
        state = growth.first_state(state, inputs.bind(arrays, known))
    rows = next((arrays[n].shape[axis] for n, axis in growth.inputs.items() if n in arrays), 1)
    growth.check_columns(arrays, state.length + rows)
    key = Key(engine.graph("compressed"), frozenset(arrays), observed_outputs(pairs), True)
    worker = Worker(manifest, key, state.store)
    try:
        return worker.step(
            state, inputs.conform(arrays), rows, rows, None, guarded=sample is not None
        )
    except RunError as error:
        if sample is not None:
            raise
        raise RunError(
            f"{error} Compression ran it on an invented row, to find the padding. "
            "Pass real queries as `sample`."
        ) from error


def _invented(entry: Input, symbols: dict[str, int], length: int) -> np.ndarray:
    """0 is a valid index, and 1 shows a token in a mask. An unchecked length is its columns."""
    shape = [
        length + 1 if size is None else evaluate(size, symbols) or 1
        for size in entry.query_shape or ()
    ]
    return np.full(shape, entry.index_limit is None)


def _thinned(manifest: Manifest, inputs: Inputs, arrays: dict[str, Any]) -> dict[str, Any]:
    """Evenly spaced rows, where rows are independent."""
    thinned = dict(arrays)
    for name, array in arrays.items() if manifest.chunking.exact else ():
        entry = inputs.entries[name]
        if entry.group is not None and entry.axis is not None and entry.role != "grow":
            rows = array.shape[entry.axis]
            if rows > _SAMPLE_ROWS:
                host = array if isinstance(array, np.ndarray) else array.numpy()
                thinned[name] = host.take(
                    np.arange(_SAMPLE_ROWS) * rows // _SAMPLE_ROWS, entry.axis
                )
    return thinned
