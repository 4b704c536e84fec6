"""Runs the compressed graph once, to see each attention's queries and which keys they may read."""

from typing import Any

import numpy as np

from ortkv._compression.sample import Sample
from ortkv._errors import RunError
from ortkv._runtime.feeds import Inputs
from ortkv._runtime.ort.dlpack import on_host
from ortkv._runtime.plan import Plan
from ortkv._runtime.state.store import State
from ortkv_format.manifest import Attention, Input
from ortkv_format.samples import placeholder
from ortkv_format.shapes import evaluate

_SAMPLE_ROWS = 256


def hides_by_bias(pair: Attention) -> bool:
    """Its padding is known only from the mask that a call computes."""
    return pair.ordered and pair.bias is not None and pair.key_bias is None


def observed_outputs(pairs: list[Attention]) -> tuple[str, ...]:
    names = [pair.queries for pair in pairs] + [pair.bias for pair in pairs if hides_by_bias(pair)]
    return tuple(dict.fromkeys(filter(None, names)))


def observe(
    plan: Plan, state: State, pairs: list[Attention], sample: Sample | None
) -> dict[str, Any]:
    """Nothing joins the cache. With no sample, one invented row shows the masks."""
    names = observed_outputs(pairs)
    if sample is not None and sample.seen.keys() >= set(names):
        return sample.seen
    inputs, known = plan.inputs, plan.calls.known_symbols(state)
    if sample is None:
        entries = [entry for entry in inputs.entries.values() if not entry.optional]
        arrays = {entry.name: _invented(entry, known, state.counts.length) for entry in entries}
    else:
        arrays = inputs.accept(sample.feeds)[0]
        inputs.bind(arrays, known)
        if state.store.manifest.chunking.exact:
            arrays = _thinned(inputs, arrays)
        sample.seen = plan.steps.peek(state, arrays, names, guarded=True)
        return sample.seen
    try:
        return plan.steps.peek(state, arrays, names, guarded=False)
    except RunError as error:
        raise RunError(
            f"{error} Compression ran it on an invented row, to find the padding. "
            "Pass real queries as `sample`."
        ) from error


def _invented(entry: Input, symbols: dict[str, int], length: int) -> np.ndarray:
    """One new row. An unchecked length is a mask's columns."""
    shape = [
        length + 1 if size is None else evaluate(size, symbols) or 1
        for size in entry.query_shape or ()
    ]
    return placeholder(entry, shape)


def _thinned(inputs: Inputs, arrays: dict[str, Any]) -> dict[str, Any]:
    """Evenly spaced rows of each group."""
    thinned = dict(arrays)
    for name, array in arrays.items():
        entry = inputs.entries[name]
        if entry.group is not None and entry.axis is not None and entry.role != "grow":
            rows = array.shape[entry.axis]
            if rows > _SAMPLE_ROWS:
                chosen = np.arange(_SAMPLE_ROWS) * rows // _SAMPLE_ROWS
                thinned[name] = on_host(array).take(chosen, entry.axis)
    return thinned
