"""Between the original graph's feeds and a pair: what `prime` takes, and what `query` takes.

A `split` or `grow` input has rows in both halves of a pair, under its own name.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from .manifest import Input, Passes, Shape
from .shapes import evaluate

Feeds = dict[str, np.ndarray]
Pair = tuple[Feeds, Feeds]


def divide_sample(
    inputs: Sequence[Input], sample: Mapping[str, np.ndarray], anchor_rows: int | None = None
) -> Pair:
    """Divide the original graph's feeds into those of `prime` and of `query`.

    Without `anchor_rows` the boundary is what the shapes imply, or else two thirds of the rows.
    """
    prime: Feeds = {}
    query: Feeds = {}
    for entry in (entry for entry in inputs if entry.name in sample):
        name = entry.name
        array = np.asarray(sample[name]) if entry.dtype else sample[name]
        if not entry.is_joined:
            (prime if entry.role == "anchor" else query)[name] = array
            continue
        axis = entry.axis or 0
        if anchor_rows is None:
            anchor_rows = implied_anchor_rows(entry, array.shape[axis], symbols_of(inputs, sample))
        prime[name], query[name] = np.split(array, [anchor_rows], axis)
    return prime, query


def join_feeds(inputs: Sequence[Input], prime: Feeds, query: Feeds) -> Feeds:
    """The original graph's feeds: anchor rows followed by query rows, where an input has both."""
    both = [e for e in inputs if e.is_joined and e.name in prime and e.name in query]
    joined = {e.name: np.concatenate([prime[e.name], query[e.name]], e.axis) for e in both}
    return prime | query | joined


def implied_anchor_rows(entry: Input, total: int, symbols: Mapping[str, int], less: int = 0) -> int:
    """The anchors among `total` rows. If the shapes leave that open: two thirds, minus `less`."""
    old, new = (evaluate(shape[entry.axis or 0], symbols) for shape in shapes_taken(entry))
    if old is not None:
        return old
    return max(total - max(total // 3, 1), min(total, 1)) - less if new is None else total - new


def shapes_taken(entry: Input) -> list[Shape]:
    """The input's shape in `prime` and then in `query`, where that graph takes it."""
    return [shape for shape in (entry.prime_shape, entry.query_shape) if shape is not None]


def symbols_of(inputs: Sequence[Input], feeds: Mapping[str, np.ndarray]) -> dict[str, int]:
    """The symbols that `feeds` give a value to, apart from split and growing rows."""
    return {
        length: size
        for entry in inputs
        if entry.name in feeds and entry.dtype
        for shape in shapes_taken(entry)
        for axis, (length, size) in enumerate(zip(shape, np.shape(feeds[entry.name]), strict=False))
        if isinstance(length, str) and not (entry.is_joined and axis == entry.axis)
    }


def grouped(inputs: Sequence[Input], feeds: Feeds) -> list[tuple[str, int, int]]:
    """The name, group and row axis of each of `feeds` that can be cut into chunks."""
    given = [entry for entry in inputs if entry.name in feeds]
    return [(e.name, e.group, e.axis or 0) for e in given if e.group is not None]


def group_rows(inputs: Sequence[Input], feeds: Feeds) -> dict[int, int]:
    """How many rows `feeds` have in each group."""
    return {group: feeds[name].shape[axis] for name, group, axis in grouped(inputs, feeds)}


def pass_rows(passes: Passes, feeds: Feeds) -> list[int]:
    """How many rows `feeds` have in each group of the passes; 0 if they leave an input out."""
    return [
        min(feeds[name].shape[axis] if name in feeds else 0 for name, axis in group.axes.items())
        for group in passes.groups
    ]


def is_sequence(inputs: Sequence[Input]) -> bool:
    """Whether some input grows, so that the bundle is called in steps."""
    return any(entry.role == "grow" for entry in inputs)


def sequence_length(inputs: Sequence[Input], feeds: Feeds) -> int:
    return next(feeds[e.name].shape[e.axis or 0] for e in inputs if e.role == "grow")


def sequence_anchors(inputs: Sequence[Input], feeds: Feeds) -> Feeds:
    """The first half of a pair without its growing inputs, whose rows all come in steps."""
    return {e.name: feeds[e.name] for e in inputs if e.role != "grow" and e.name in feeds}


def step_feeds(inputs: Sequence[Input], feeds: Feeds, start: int, end: int) -> Feeds:
    """The feeds of the step that adds rows `start` to `end` of a whole sequence.

    Those count the first growing input's rows. Any of another rate keeps pace with it.
    """
    total, step = sequence_length(inputs, feeds), {}
    for entry in (e for e in inputs if e.role != "anchor" and e.name in feeds):
        array = feeds[entry.name]
        for axis, length in enumerate(entry.query_shape or () if entry.dtype else ()):
            # Where `columns` is not stated, an unchecked length of the whole sequence shows it.
            spans_all = entry.columns is None and length is None and array.shape[axis] == total
            if entry.role == "grow" and axis == (entry.axis or 0) % array.ndim:
                rows = range(*(n * array.shape[axis] // total for n in (start, end)))
                array = array.take(rows, axis)
            elif axis == entry.columns or spans_all:
                array = array.take(range(end), axis)
        step[entry.name] = array
    return step


def stream_lengths(inputs: Sequence[Input], rows: Mapping[str, int]) -> dict[str, int]:
    """Values of the symbols at which each growing input has so many `rows` in all."""
    lengths: dict[str, int] = {}
    for entry in (entry for entry in inputs if entry.role == "grow"):
        old, new = (str(shape[entry.axis or 0]) for shape in shapes_taken(entry))
        lengths |= {old: rows[entry.name] // 2, new: rows[entry.name] - rows[entry.name] // 2}
    return lengths
