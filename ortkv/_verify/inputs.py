"""Inputs to check with: the user's sample, variations of it, and invented ones."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from ortkv._errors import Error, listing, suggestion
from ortkv._jobs.files.feeds import add_batch_axis, require_inputs
from ortkv._runtime.ort.arrays import convert, numpy_dtype
from ortkv._runtime.results import along
from ortkv_format.manifest import Manifest
from ortkv_format.samples import (
    Feeds,
    Input,
    divide_sample,
    invent_feeds,
    is_square_mask,
    join_feeds,
)

Pair = tuple[Feeds, Feeds]
Style = Callable[[int], Pair]
"""Makes feeds from a seed."""

_LARGE = 64  # Enough rows for a search of the nearest neighbours.


def divided_sample(manifest: Manifest, sample: Mapping[str, Any], anchors: int | None) -> Pair:
    entries = {entry.name: entry for entry in manifest.inputs}
    feeds = {}
    for name, value in sample.items():
        if name not in entries:
            raise Error(
                f"The sample has {name!r}, which is not an input.{suggestion(name, entries)} "
                f"The inputs are {listing(entries)}."
            )
        feeds[name] = _conformed(np.asarray(value), entries[name], manifest.inputs)
    require_inputs(feeds, [*map(asdict, manifest.inputs)], "The sample")
    if (boundary := manifest.boundary) is not None:
        anchors = feeds[boundary.input].shape[boundary.axis] if boundary.input else boundary.rows
    elif anchors is None:
        anchors = manifest.anchors
    prime, query = divide_sample(manifest.inputs, feeds, anchors)
    for name, rows in query.items():
        query[name] = _at_original_length(rows, entries[name], prime.get(name))
    return prime, query


def with_fewer_queries(manifest: Manifest, pair: Pair, most: int) -> Pair:
    """A sample may hold a whole mesh. Where rows are independent, some of them will do."""
    queries = dict(pair[1])
    for entry in manifest.inputs if manifest.chunking.exact else ():
        name, axis, shape = entry.name, entry.axis, entry.shape
        is_free = entry.group is not None and not (shape and type(shape[axis]) is int)
        if is_free and name in queries:
            queries[name] = queries[name][along(axis, 0, most)]
    return pair[0], queries


def invented_styles(inputs: Sequence[Input], **sizes: Any) -> Iterator[Style]:
    """Ways to invent feeds, to be tried in turn until the original accepts one."""
    changes = [_unchanged, _positive, _zeros_for_ones]
    if any(is_square_mask(entry, inputs) for entry in inputs):
        changes.insert(1, _other_mask_convention)
    sizes = {"as_labelled": True, **sizes}
    for smallest in (sizes.get("smallest", 4), max(sizes.get("smallest", 0), _LARGE)):
        for change in changes:
            yield _style(inputs, change, sizes | {"smallest": smallest})


def with_padding(inputs: Sequence[Input], pair: Pair, leading: bool) -> Pair | None:
    """`pair` with zeros at one end of its last sequence, in each input that looks like a mask."""
    feeds, changed = join_feeds(inputs, *pair), False
    for entry in inputs:
        array = feeds.get(entry.name)
        if array is not None and _is_flags(entry, array) and array.shape[-1] > 2 and array.all():
            padded = feeds[entry.name] = array.copy()
            last = padded.reshape(-1, array.shape[-1])[-1]
            last[slice(None, 1) if leading else slice(-1, None)] = 0
            changed = True
    return divide_sample(inputs, feeds, anchor_rows(inputs, pair)) if changed else None


def real_rows(inputs: Sequence[Input], feeds: Feeds) -> np.ndarray | None:
    """`[batch, rows]`, false for padding: a zero in a split or grow input of zeros and ones."""
    real = None
    for entry in (e for e in inputs if e.is_joined):
        array = feeds.get(entry.name)
        if array is None or not _is_flags(entry, array, floats=True) or array.all():
            continue
        if np.isin(array, (0, 1)).all() and array.any():
            rows = np.moveaxis(array != 0, entry.axis, -1)
            rows = rows.reshape(-1, rows.shape[-1])
            real = rows if real is None else real & rows
    return real


def anchor_rows(inputs: Sequence[Input], pair: Pair) -> int:
    joined = (e for e in inputs if e.is_joined and e.name in pair[0])
    return next((pair[0][e.name].shape[e.axis] for e in joined), 0)


def _conformed(array: np.ndarray, entry: Input, inputs: Sequence[Input]) -> np.ndarray:
    if entry.dtype is None:
        raise Error(f"The input {entry.name!r} is not a tensor, which a sample cannot hold.")
    array = add_batch_axis(array, asdict(entry), [*map(asdict, inputs)])
    if entry.shape is not None and array.ndim != len(entry.shape):
        raise Error(
            f"The sample's {entry.name!r} has the shape {list(array.shape)}. "
            f"Expected {list(entry.shape)}."
        )
    return convert(entry.name, array, numpy_dtype(entry.dtype))


def _at_original_length(rows: np.ndarray, entry: Input, before: np.ndarray | None) -> np.ndarray:
    """The bundle takes any number of rows where the original may take only one number."""
    axis = entry.axis or 0
    if entry.group is None or not entry.shape or not isinstance(entry.shape[axis], int):
        return rows
    length = entry.shape[axis] - (0 if before is None else before.shape[axis])
    return np.take(rows, range(length), axis, mode="wrap") if rows.size and length > 0 else rows


def _is_flags(entry: Input, array: np.ndarray, floats: bool = False) -> bool:
    kinds = "biuf" if floats else "biu"
    return (
        array.dtype.kind in kinds
        and array.ndim in (1, 2)
        and not is_square_mask(entry, [entry])
        and entry.index_limit is None
    )


def _style(
    inputs: Sequence[Input], change: Callable[..., np.ndarray], sizes: dict[str, Any]
) -> Style:
    def make(seed: int) -> Pair:
        pair = invent_feeds(inputs, seed, **sizes)
        feeds, anchors = join_feeds(inputs, *pair), anchor_rows(inputs, pair)
        given = [entry for entry in inputs if entry.name in feeds]
        feeds = {entry.name: _counting_up(feeds[entry.name], entry) for entry in given}
        changed = {e.name: np.asarray(change(feeds[e.name], e, inputs)) for e in given}
        return divide_sample(inputs, changed, anchors)

    return make


def _counting_up(array: np.ndarray, entry: Input) -> np.ndarray:
    """Positions that are all 1 would hide a mix-up of rows. Only a name tells them from a mask."""
    if "pos" not in entry.name.lower() or array.dtype.kind != "i" or not _is_flags(entry, array):
        return array
    return array * np.arange(array.shape[-1], dtype=array.dtype)


def _unchanged(array: np.ndarray, entry: Input, inputs: Sequence[Input]) -> np.ndarray:
    return array


def _positive(array: np.ndarray, entry: Input, inputs: Sequence[Input]) -> np.ndarray:
    """Valid under a logarithm or a root, and as a class label."""
    is_data = array.dtype.kind == "f" and np.isfinite(array).all()
    return np.abs(array) % 0.9 + 0.05 if is_data else array


def _zeros_for_ones(array: np.ndarray, entry: Input, inputs: Sequence[Input]) -> np.ndarray:
    is_ones = array.dtype.kind in "biu" and entry.index_limit is None
    return np.zeros_like(array) if is_ones else array


def _other_mask_convention(array: np.ndarray, entry: Input, inputs: Sequence[Input]) -> np.ndarray:
    """True for hidden, or a float 1 for visible."""
    return (array == 0).astype(array.dtype) if is_square_mask(entry, inputs) else array
