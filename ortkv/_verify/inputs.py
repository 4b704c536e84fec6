"""A user's sample, made fit to check with."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortkv._batch_axis import add_batch_axis
from ortkv._errors import Error, listing, suggestion
from ortkv._runtime.ort.arrays import convert, numpy_dtype
from ortkv_format.loops import loop_of
from ortkv_format.manifest import Input, Manifest
from ortkv_format.pairs import Feeds, Pair, divide_sample, grouped


def conformed(sample: Mapping[str, Any], inputs: Sequence[Input]) -> Feeds:
    """A value for every input, with that input's type and axes."""
    entries, feeds = {entry.name: entry for entry in inputs}, {}
    for name, value in sample.items():
        if (entry := entries.get(name)) is None:
            raise Error(
                f"The sample has {name!r}, which is not an input.{suggestion(name, entries)} "
                f"The inputs are {listing(entries)}."
            )
        if value is None:  # ONNX Runtime takes that for an input left out.
            continue
        if entry.dtype is None:  # A sequence, a map or an optional value.
            feeds[name] = value
            continue
        array = add_batch_axis(np.asarray(value), entry, inputs)
        if entry.shape is not None and array.ndim != len(entry.shape):
            raise Error(
                f"The sample gives {name!r} the shape {list(array.shape)}, not {list(entry.shape)}."
            )
        feeds[name] = convert(name, array, numpy_dtype(entry.dtype))
    if missing := [e.name for e in inputs if e.name not in feeds and not e.optional]:
        raise Error(
            f"The sample lacks {listing(missing)}. Add each to it, or give it as NAME=FILE."
        )
    return feeds


def divided(manifest: Manifest, sample: Mapping[str, Any], anchors: int | None) -> Pair:
    """The original's feeds as those of `prime` and of `query`."""
    loop = loop_of(manifest)
    feeds = conformed(loop.without_past(sample) if loop else sample, manifest.inputs)
    if (boundary := manifest.boundary) is not None:
        source = boundary.input
        anchors = feeds[source].shape[boundary.axis or 0] if source else boundary.rows
    elif anchors is None:
        anchors = manifest.anchors
    return divide_sample(manifest.inputs, feeds, anchors)


def divided_sample(
    manifest: Manifest, sample: Mapping[str, Any], anchors: int | None, most: int | None = None
) -> Pair:
    """Feeds that both the bundle and the original take, with at `most` so many chunkable rows.

    Those are spread over the sample, whose first rows may be one corner of a mesh.
    """
    prime, query = divided(manifest, sample, anchors)
    shapes = {entry.name: entry.shape for entry in manifest.inputs}
    for name, _, axis in grouped(manifest.inputs, query):
        rows, fixed = query[name], shape[axis] if (shape := shapes[name]) else None
        if isinstance(fixed, int):  # The bundle takes any number of rows, and the original one.
            length = fixed - (prime[name].shape[axis] if name in prime else 0)
            if rows.size and length > 0:
                query[name] = _spread(rows, axis, length)
        elif manifest.chunking.exact and most and rows.shape[axis] > most:
            query[name] = _spread(rows, axis, most)
    return prime, query


def _spread(rows: np.ndarray, axis: int, count: int) -> np.ndarray:
    """`count` of the rows at even steps, or all of them over and over."""
    steps = np.arange(count) * max(rows.shape[axis], count) // count
    return rows.take(steps, axis, mode="wrap")
