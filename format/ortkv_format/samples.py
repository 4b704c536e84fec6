"""Invents pairs of feeds that fit a manifest's `inputs`, for the compiler and the self-check."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .manifest import ANY_RANK, Input
from .pairs import Pair, divide_sample, implied_anchor_rows, join_feeds, shapes_taken
from .shapes import evaluate, factors

_SIDES = ("prime_shape", "query_shape")
_FEW_VALUES = 16
_HUGE = 1e9
_SHRINK = 64


def invent_feeds(
    inputs: Sequence[Input],
    seed: int,
    like: Pair | None = None,
    *,
    lengths: Mapping[str, int] | None = None,
    smallest: int = 4,
    as_labelled: bool = False,
) -> Pair:
    """Feeds for `prime` and for `query`. Joined, they have every length that the original fixes.

    With `like`, a divided sample, the result has its shapes and its structure but other values.
    Without it, `lengths` sets some symbols, and the rest count up from about `smallest`.
    `as_labelled` makes lengths equal where the original gives them one label.
    """
    rng = np.random.default_rng(seed)
    if like is not None:
        return edited(inputs, like, lambda entry, array: _vary_array(entry, array, rng))
    inputs = [_with_named_rows(entry) for entry in inputs if not entry.optional]
    values = _choose_lengths(inputs, rng, dict(lengths or {}), smallest)
    if as_labelled:
        _equate_labelled(inputs, values, lengths or {})
    joined = _joined_length(inputs, values)
    if joined is not None:
        values |= dict.fromkeys(_symbols_of_joined_length(inputs), joined)
    pair: Pair = ({}, {})
    unchecked = int(rng.integers(smallest, smallest + 4))
    for entry in inputs:
        for side, feeds in zip(_SIDES, pair, strict=True):
            if getattr(entry, side) is not None:
                shape = _shape(entry, side, values, joined, unchecked)
                feeds[entry.name] = _invent_array(entry, shape, values, rng)
    _hide_new_rows(inputs, pair)
    return pair


def placeholder(entry: Input, shape: Sequence[int]) -> np.ndarray:
    """Values that nearly any graph accepts: 0 is a valid index, and 1 a divisor or a shown token.

    Numbers come as booleans, which convert to every element type. Text is "1".
    """
    if entry.dtype == "object":
        return np.full(shape, "1", object)
    return np.full(shape, entry.index_limit is None)


def edited(
    inputs: Sequence[Input], pair: Pair, edit: Callable[[Input, np.ndarray], np.ndarray]
) -> Pair:
    """`pair` with `edit` applied to each whole input, divided at the same boundary again."""
    feeds = join_feeds(inputs, *pair)
    primed = (
        pair[0][e.name].shape[e.axis or 0] for e in inputs if e.is_joined and e.name in pair[0]
    )
    tensors = (entry for entry in inputs if entry.name in feeds and entry.dtype)
    changed = {entry.name: edit(entry, np.asarray(feeds[entry.name])) for entry in tensors}
    return divide_sample(inputs, feeds | changed, next(primed, 0))


def shrunk(inputs: Sequence[Input], pair: Pair) -> Pair:
    """`pair` with much smaller real numbers. Masks, labels and flags stay."""

    def smaller(_: Input, array: np.ndarray) -> np.ndarray:
        is_data = array.dtype.kind == "f" and not _is_structure(array)
        return np.asarray(array / _SHRINK, array.dtype) if is_data else array

    return edited(inputs, pair, smaller)


def mask_columns(entry: Input, inputs: Sequence[Input]) -> int | None:
    """The second axis that spans a square mask's old and new rows; None for any other input."""
    shape = entry.query_shape or ()
    if entry.columns is not None or not entry.is_joined or entry.axis != len(shape) - 2:
        return entry.columns
    # A split input does not state its columns, and neither does format 1.
    return -1 if shape[-1] is None or shape[-1] in _symbols_of_joined_length(inputs) else None


def _with_named_rows(entry: Input) -> Input:
    """Split and grow inputs share their rows, even where the manifest does not check them."""
    named: dict[str, Any] = {}
    for side in _SIDES if entry.is_joined else ():
        shape, axis = list(getattr(entry, side)), entry.axis or 0
        if shape[axis] is None:
            shape[axis] = f"rows of {side}"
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


def _hide_new_rows(inputs: Sequence[Input], pair: Pair) -> None:
    """Make each square mask a causal one, or one that shows a query the anchors and itself."""
    for entry in inputs:
        if (across := mask_columns(entry, inputs)) is None:
            continue
        name, axis = entry.name, entry.axis or 0
        anchors = pair[0][name].shape[axis]
        for first_row, feeds in zip((0, anchors), pair, strict=True):
            array = feeds[name]
            indices: Any = np.indices(array.shape, sparse=True)
            rows, columns = first_row + indices[axis], indices[across]
            visible = (columns < anchors) | (columns == rows)
            visible = columns <= rows if entry.role == "grow" else visible
            mask = np.where(visible, 0, -np.inf) if array.dtype.kind == "f" else visible
            feeds[name] = np.broadcast_to(mask, array.shape).astype(array.dtype)


def _symbols(entry: Input, side: str) -> Iterator[str]:
    for length in getattr(entry, side) or ():
        yield from (f for f in factors(length) if isinstance(f, str) and f != "...")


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
    for axis, total in enumerate(entry.shape or ()):
        if not isinstance(total, int):
            continue
        lengths = [shape[axis] for shape in shapes_taken(entry) if shape != ANY_RANK]
        sizes = [total, total]
        if entry.is_joined and axis == entry.axis:
            old = implied_anchor_rows(entry, total, values, int(rng.integers(total // 8 + 1)))
            sizes = [old, total - old]
        for length, size in zip(lengths, sizes, strict=False):
            if isinstance(length, str):
                values.setdefault(length, size)


def _joined_length(inputs: Sequence[Input], values: Mapping[str, int]) -> int | None:
    for entry in (e for e in inputs if e.is_joined):
        old, new = (evaluate(shape[entry.axis or 0], values) for shape in shapes_taken(entry))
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
            fixed = entry.shape[axis] if entry.shape else None
            size = fixed if isinstance(fixed, int) and fixed else joined or unchecked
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
