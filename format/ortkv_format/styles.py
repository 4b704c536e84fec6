"""Other styles of invented feeds: for graphs that reject the plain ones, padded, resampled."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from .manifest import Input
from .pairs import Feeds, Pair
from .samples import edited, invent_feeds, mask_columns

Style = Callable[..., Pair]
"""Takes a seed, and optionally `lengths` and `as_labelled`, as `invent_feeds` does."""

_LARGE = 64  # Enough rows for a search of the nearest neighbours.


def invented_styles(
    inputs: Sequence[Input], positions: Collection[str] = (), smallest: int = 4
) -> list[Style]:
    """Ways to invent feeds, to try in turn. With a square mask, the second inverts the first's.

    The inputs named in `positions` count up, since all ones would hide a mix-up of rows.
    """
    masks = {entry.name for entry in inputs if mask_columns(entry, inputs) is not None}

    def restyled(style: str, entry: Input, array: np.ndarray) -> np.ndarray:
        if style == "inverted masks" and entry.name in masks:
            return (array == 0).astype(array.dtype)  # True for hidden, or a float 1 for visible.
        if style == "positive" and array.dtype.kind == "f" and np.isfinite(array).all():
            return np.abs(array) % 0.9 + 0.05  # Valid under a logarithm or a root, and as a label.
        if style == "zeros" and array.dtype.kind in "biu" and entry.index_limit is None:
            return np.zeros_like(array)
        if entry.name in positions and array.dtype.kind == "i" and may_be_flags(entry, array):
            return array * np.arange(array.shape[-1], dtype=array.dtype)
        return array

    def invent(style: str, seed: int, **sizes: Any) -> Pair:
        return edited(inputs, invent_feeds(inputs, seed, **sizes), partial(restyled, style))

    return [
        partial(invent, style, smallest=length, as_labelled=True)
        for length in (smallest, max(smallest, _LARGE))
        for style in ("plain", *["inverted masks"] * bool(masks), "positive", "zeros")
    ]


def with_padding(inputs: Sequence[Input], pair: Pair, leading: bool) -> Pair | None:
    """`pair` with a zero at one end of its last sequence, in each input that could be a mask."""
    masks = []

    def padded(entry: Input, array: np.ndarray) -> np.ndarray:
        is_flags = array.dtype.kind != "f" and may_be_flags(entry, array)
        if is_flags and array.size and array.shape[-1] > 2 and array.all():
            array = array.copy()
            array.flat[-array.shape[-1] if leading else -1] = 0
            masks.append(entry)
        return array

    pair = edited(inputs, pair, padded)
    return pair if masks else None


def resample(
    sample: Feeds, shapes: Mapping[str, Sequence[int]], rng: np.random.Generator, scale: float = 1
) -> Feeds:
    """Data like the sample's in other shapes, with no manifest. Integers keep to those seen."""
    feeds = {}
    for name, array in sample.items():
        shape = shapes[name]
        if array.size == 0:
            drawn = np.zeros(shape)
        elif array.dtype.kind == "f":
            finite = np.where(np.isfinite(array), array, 0).astype(np.float64)
            whole = np.array_equal(finite, finite.round()) and finite.std() > 0  # masks, labels
            noise = 0 if whole else 0.1 * (finite.std() or 1) * rng.standard_normal(shape)
            drawn = rng.choice(array.ravel(), shape) + noise
            drawn = drawn if whole else np.where(np.isfinite(drawn), drawn, 0) * scale
        elif scale < 0 and np.all(array == 1):  # a padding mask that hides nothing
            drawn = np.ones(shape)
            drawn.flat[-1:] = 0
        else:
            drawn = rng.choice(array.ravel(), shape)
        feeds[name] = np.array(drawn, dtype=array.dtype)
    return feeds


def may_be_flags(entry: Input, array: np.ndarray) -> bool:
    """Whether this could be a padding mask: one number a row, and not an index."""
    is_plain = entry.index_limit is None and mask_columns(entry, [entry]) is None
    return is_plain and array.dtype.kind in "biuf" and array.ndim in (1, 2)
