"""Invents feeds that fit a manifest's `inputs`, for the compiler's probes and the self-check.

Feeds come in pairs: what `prime` takes and what `query` takes. A `split` or `grow` input has rows
in both, under its own name. `join_feeds` turns a pair into feeds for the original graph.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .manifest import ANY_RANK, Input
from .shapes import evaluate, factors

Feeds = dict[str, np.ndarray]

_SIDES = ("prime_shape", "query_shape")
_FEW_VALUES = 16
_HUGE = 1e9


def invent_feeds(
    inputs: Sequence[Input],
    seed: int,
    like: tuple[Feeds, Feeds] | None = None,
    *,
    lengths: Mapping[str, int] | None = None,
    smallest: int = 4,
    as_labelled: bool = False,
) -> tuple[Feeds, Feeds]:
    """Feeds for `prime` and for `query`. Joined, they have every length that the original fixes.

    With `like`, a divided sample, the result has its shapes and its structure but other values.
    Without it, `lengths` sets some symbols, and the rest count up from about `smallest`.
    `as_labelled` makes lengths equal where the original gives them one label.
    """
    rng = np.random.default_rng(seed)
    if like is not None:
        return _vary_feeds(inputs, like, rng)
    inputs = [_with_named_rows(entry) for entry in inputs if not entry.optional]
    values = _choose_lengths(inputs, rng, dict(lengths or {}), smallest)
    if as_labelled:
        _equate_labelled(inputs, values, lengths or {})
    joined = _joined_length(inputs, values)
    if joined is not None:
        values |= dict.fromkeys(_symbols_of_joined_length(inputs), joined)
    pair: tuple[Feeds, Feeds] = ({}, {})
    unchecked = int(rng.integers(smallest, smallest + 4))
    for entry in inputs:
        for side, feeds in zip(_SIDES, pair, strict=True):
            if getattr(entry, side) is not None:
                shape = _shape(entry, side, values, joined, unchecked)
                feeds[entry.name] = _invent_array(entry, shape, values, rng)
    _hide_new_rows(inputs, pair)
    return pair


def divide_sample(
    inputs: Sequence[Input], sample: Mapping[str, np.ndarray], anchor_rows: int | None = None
) -> tuple[Feeds, Feeds]:
    """Divide the original graph's feeds into those of `prime` and of `query`.

    Without `anchor_rows` the boundary is what the shapes imply, or else two thirds of the rows.
    """
    prime: Feeds = {}
    query: Feeds = {}
    given = [entry for entry in inputs if entry.name in sample]
    for entry in given:
        name, array = entry.name, np.asarray(sample[entry.name])
        if not entry.is_joined:
            (prime if entry.role == "anchor" else query)[name] = array
            continue
        if anchor_rows is None:
            anchor_rows = _implied_anchor_rows(given, sample)
        prime[name], query[name] = np.split(array, [anchor_rows], axis=entry.axis)
    return prime, query


def join_feeds(inputs: Sequence[Input], prime_feeds: Feeds, query_feeds: Feeds) -> Feeds:
    """The original graph's feeds: anchor rows followed by query rows, where an input has both."""
    feeds = {**prime_feeds, **query_feeds}
    for entry in inputs:
        name = entry.name
        if entry.is_joined and name in prime_feeds and name in query_feeds:
            feeds[name] = np.concatenate([prime_feeds[name], query_feeds[name]], entry.axis)
    return feeds


def placeholder(entry: Input, shape: Sequence[int]) -> np.ndarray:
    """Values that nearly any graph accepts: 0 is a valid index, and 1 a divisor or a shown token.

    Numbers come as booleans, which convert to every element type. Text is "1".
    """
    if entry.dtype == "object":
        return np.full(shape, "1", object)
    return np.full(shape, entry.index_limit is None)


def is_square_mask(entry: Input, inputs: Sequence[Input]) -> bool:
    """Whether the last two axes of a split or grow input both span its old and new rows."""
    if not entry.is_joined or entry.axis != len(entry.query_shape) - 2:
        return False
    columns = entry.query_shape[-1]
    return columns is None or columns in _symbols_of_joined_length(inputs)


def _with_named_rows(entry: Input) -> Input:
    """Split and grow inputs share their rows, even where the manifest does not check them."""
    named: dict[str, Any] = {}
    for side in _SIDES if entry.is_joined else ():
        shape = list(getattr(entry, side))
        if shape[entry.axis] is None:
            shape[entry.axis] = f"rows of {side}"
        named[side] = tuple(shape)
    return replace(entry, **named)


def _labelled(inputs: Sequence[Input]) -> Iterator[tuple[str, str, bool]]:
    """Each label of the original, a symbol in its place, and whether it is on a joined axis."""
    for entry, side in itertools.product(inputs, _SIDES):
        pairs = zip(entry.shape or (), getattr(entry, side) or (), strict=False)
        for axis, (label, symbol) in enumerate(pairs):
            if isinstance(label, str) and isinstance(symbol, str):
                yield label, symbol, entry.is_joined and axis == entry.axis


def _symbols_of_joined_length(inputs: Sequence[Input]) -> list[str]:
    rows = [(label, symbol) for label, symbol, joined in _labelled(inputs) if joined]
    labels, symbols = {label for label, _ in rows}, {symbol for _, symbol in rows}
    return [s for label, s, _ in _labelled(inputs) if label in labels and s not in symbols]


def _equate_labelled(
    inputs: Sequence[Input], values: dict[str, int], given: Mapping[str, int]
) -> None:
    pairs = [(label, symbol) for label, symbol, joined in _labelled(inputs) if not joined]
    for label, symbol in pairs:
        fellows = [other for other_label, other in pairs if other_label == label]
        chosen = [other for other in fellows if other in given] or fellows
        values[symbol] = given.get(symbol, min(values[other] for other in chosen))


def _hide_new_rows(inputs: Sequence[Input], pair: tuple[Feeds, Feeds]) -> None:
    """Make each square mask a causal one, or one that shows a query the anchors and itself."""
    for entry in (entry for entry in inputs if is_square_mask(entry, inputs)):
        name, anchors = entry.name, pair[0][entry.name].shape[-2]
        for first_row, feeds in zip((0, anchors), pair, strict=True):
            array = feeds[name]
            rows, columns = np.indices(array.shape[-2:])
            rows += first_row
            visible = (columns < anchors) | (columns == rows)
            visible = columns <= rows if entry.role == "grow" else visible
            mask = np.where(visible, 0, -np.inf) if array.dtype.kind == "f" else visible
            feeds[name] = np.broadcast_to(mask, array.shape).astype(array.dtype)


def _symbols(entry: Input, side: str) -> Iterator[str]:
    for length in getattr(entry, side) or ():
        yield from (f for f in factors(length) if isinstance(f, str) and f != "...")


def _original_length(entry: Input, axis: int) -> int | None:
    shape = entry.shape
    return shape[axis] if shape and isinstance(shape[axis], int) else None


def _two_thirds(total: int) -> int:
    return max(total - max(total // 3, 1), min(total, 1))


def _choose_lengths(
    inputs: Sequence[Input], rng: np.random.Generator, values: dict[str, int], smallest: int
) -> dict[str, int]:
    for entry in inputs:
        _bind_fixed_lengths(entry, values, rng)
    primed, queried = ([s for e in inputs for s in _symbols(e, side)] for side in _SIDES)
    free = [symbol for symbol in dict.fromkeys(primed + queried) if symbol not in values]
    batches = [symbol for symbol in free if symbol in primed and symbol in queried]
    values.update(zip(batches, rng.permutation([2, 3]).tolist(), strict=False))
    # Lengths that differ from each other and from the fixed ones expose any mix-up between them.
    fixed = {n for e in inputs for n in e.shape or () if isinstance(n, int)}
    taken = fixed | set(values.values())
    count = len(free) + 3
    pool = [n for n in range(smallest, smallest + count + len(taken)) if n not in taken][:count]
    rest = [symbol for symbol in free if symbol not in values]
    values.update(zip(rest, rng.permutation(pool).tolist(), strict=False))
    return values


def _bind_fixed_lengths(entry: Input, values: dict[str, int], rng: np.random.Generator) -> None:
    """The bundle may free a length that the original fixes; the original must still run."""
    for axis in range(len(entry.shape or ())):
        total = _original_length(entry, axis)
        if total is None:
            continue
        lengths = [
            getattr(entry, side)[axis]
            for side in _SIDES
            if getattr(entry, side) not in (None, ANY_RANK)
        ]
        if entry.is_joined and axis == entry.axis:
            old, new = (evaluate(length, values) for length in lengths)
            if old is None:
                shift = int(rng.integers(0, total // 8 + 1))
                old = _two_thirds(total) - shift if new is None else total - new
            sizes = [old, total - old]
        else:
            sizes = [total] * len(lengths)
        for length, size in zip(lengths, sizes, strict=True):
            if isinstance(length, str):
                values.setdefault(length, size)


def _joined_length(inputs: Sequence[Input], values: Mapping[str, int]) -> int | None:
    for entry in (e for e in inputs if e.is_joined):
        old, new = (evaluate(getattr(entry, side)[entry.axis], values) for side in _SIDES)
        if old is not None and new is not None:
            return old + new
    return None


def _shape(
    entry: Input, side: str, values: Mapping[str, int], joined: int | None, unchecked: int
) -> list[int]:
    if getattr(entry, side) == ANY_RANK:
        return [unchecked, unchecked]
    shape = []
    for axis, length in enumerate(getattr(entry, side)):
        size = evaluate(length, values)
        if size is None:
            size = _original_length(entry, axis) or joined or unchecked
        shape.append(size)
    return shape


def _invent_array(
    entry: Input, shape: list[int], values: Mapping[str, int], rng: np.random.Generator
) -> np.ndarray:
    if entry.dtype is None:
        raise ValueError(f"input {entry.name!r} is not a tensor, so no value can be invented")
    dtype = np.dtype(entry.dtype)
    if dtype.kind in "OUS":
        return np.asarray(rng.choice(["a", "b", "c"], shape)).astype(object)
    if dtype.kind not in "biu":
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    limit = evaluate(entry.index_limit, values)
    if limit is None or dtype.kind == "b":
        return np.ones(shape, dtype)
    return np.asarray(rng.integers(0, min(max(limit, 1), np.iinfo(dtype.name).max), shape), dtype)


def _implied_anchor_rows(inputs: Sequence[Input], sample: Mapping[str, np.ndarray]) -> int:
    values: dict[str, int] = {}
    for entry in inputs:
        if not entry.is_joined:
            shape = entry.prime_shape or entry.query_shape or ()
            sizes = zip(shape, np.shape(sample[entry.name]), strict=False)
            values.update((length, size) for length, size in sizes if isinstance(length, str))
    entry = next(e for e in inputs if e.is_joined)
    total = np.shape(sample[entry.name])[entry.axis]
    old, new = (evaluate(getattr(entry, side)[entry.axis], values) for side in _SIDES)
    if old is not None:
        return old
    return _two_thirds(total) if new is None else total - new


def _vary_feeds(
    inputs: Sequence[Input], like: tuple[Feeds, Feeds], rng: np.random.Generator
) -> tuple[Feeds, Feeds]:
    joined = join_feeds(inputs, *like)
    anchor_rows = None
    for entry in inputs:
        name = entry.name
        if name not in joined:
            continue
        joined[name] = _vary_array(entry, np.asarray(joined[name]), rng)
        if entry.is_joined:
            anchor_rows = like[0][name].shape[entry.axis] if name in like[0] else 0
    return divide_sample(inputs, joined, anchor_rows)


def _vary_array(entry: Input, array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if array.dtype.kind == "f" and not _is_structure(array):
        # Columns are often features or coordinates, each with a range of its own.
        has_rows = array.ndim > 1 and array.size // array.shape[-1] > 2
        axes = tuple(range(array.ndim - 1)) if has_rows else None
        low, high = (bound(array, axis=axes).astype(np.float64) for bound in (np.min, np.max))
        return np.asarray(low + (high - low) * rng.random(array.shape)).astype(array.dtype)
    axis = entry.axis
    if entry.index_limit is not None and axis is not None and entry.role != "anchor":
        rows = np.moveaxis(array, axis, 0)
        is_sorted = bool(np.all(rows[1:] >= rows[:-1]))  # Positions and segments, not tokens.
        if not is_sorted and _has_no_padding(rows):
            return np.take(array, rng.permutation(len(rows)), axis)
    return array.copy()


def _has_no_padding(rows: np.ndarray) -> bool:
    return not (np.any(rows[0] == rows[1]) or np.any(rows[-1] == rows[-2]))


def _is_structure(array: np.ndarray) -> bool:
    """Masks, labels and flags, where other values would not be a valid input."""
    if array.size == 0 or not np.isfinite(array).all():
        return True
    if float(np.abs(array).max()) >= min(_HUGE, float(np.finfo(array.dtype).max)):
        return True
    if np.array_equal(array, np.round(array)):
        return True
    distinct = len(np.unique(array))
    return distinct <= _FEW_VALUES and 2 * distinct <= array.size
